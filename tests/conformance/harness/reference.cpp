#include "reference.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "suite.h"

namespace conformance {
namespace {

struct Format {
  const char* name;
  int bits;
  bool isSigned;
  int fractionBits;  // 0 for integers

  Bits signBit() const { return Bits{1} << (bits - 1); }
  Bits mask() const { return signBit() | (signBit() - 1); }
  Bits one() const { return Bits{1} << fractionBits; }
  Bits topExponent() const { return signBit() - one(); }
  int minExponent() const { return 2 - (1 << (bits - fractionBits - 2)); }
};

constexpr std::array<Format, ncclNumTypes> kFormats = {{{"int8", 8, true, 0},
                                                        {"uint8", 8, false, 0},
                                                        {"int32", 32, true, 0},
                                                        {"uint32", 32, false, 0},
                                                        {"int64", 64, true, 0},
                                                        {"uint64", 64, false, 0},
                                                        {"float16", 16, true, 10},
                                                        {"float32", 32, true, 23},
                                                        {"float64", 64, true, 52},
                                                        {"bfloat16", 16, true, 7},
                                                        {"float8e4m3", 8, true, 3},
                                                        {"float8e5m2", 8, true, 2}}};

// E4M3 spends its top exponent on finite values, and keeps one NaN of each sign.
bool hasInfinity(ncclDataType_t type) { return type != ncclFloat8e4m3; }

int64_t signExtend(const Format& format, Bits bits) {
  return static_cast<int64_t>(bits << (64 - format.bits)) >> (64 - format.bits);
}

Bits combineIntegers(const Format& format, Op op, Bits a, Bits b) {
  const bool less = format.isSigned ? signExtend(format, a) < signExtend(format, b) : a < b;
  if (op == Op::Prod) return a * b;
  if (op == Op::Max) return less ? b : a;
  if (op == Op::Min) return less ? a : b;
  if (op == Op::And) return a & b;
  if (op == Op::Or) return a | b;
  if (op == Op::Xor) return a ^ b;
  return a + b;
}

Bits reduceIntegers(const Format& format, Op op, const std::vector<Bits>& values, const std::vector<Bits>& scalars) {
  Bits total = 0;
  for (size_t rank = 0; rank < values.size(); ++rank) {
    const Bits term = isPreMul(op) ? values[rank] * scalars[rank] : values[rank];
    total = (rank == 0 ? term : combineIntegers(format, op, total, term)) & format.mask();
  }
  return total;
}

Bits averageIntegers(const Format& format, const std::vector<Bits>& values) {
  __extension__ using Wide = __int128;
  Wide sum = 0;
  for (const Bits value : values)
    sum += format.isSigned ? Wide{signExtend(format, value)} : Wide{value & format.mask()};
  return static_cast<Bits>(sum / std::ssize(values)) & format.mask();
}

template <typename Real>
Real combineReals(Op op, Real a, Real b) {
  if (op == Op::Prod) return a * b;
  if (op != Op::Max && op != Op::Min) return a + b;
  if (std::isnan(a)) return b;
  if (std::isnan(b)) return a;
  const bool less = a < b || (a == b && std::signbit(a));
  return less == (op == Op::Min) ? a : b;
}

// Reduces neighbours in as few groups of at most 16 as it can, of sizes as even as they can be.
template <typename Real>
std::vector<Real> reduceGroups(Op op, const std::vector<Real>& terms) {
  std::vector<Real> totals((terms.size() + 15) / 16);
  for (size_t group = 0; group < totals.size(); ++group) {
    const size_t first = group * terms.size() / totals.size();
    totals[group] = terms[first];
    for (size_t term = first + 1; term < (group + 1) * terms.size() / totals.size(); ++term) {
      totals[group] = combineReals(op, totals[group], terms[term]);
    }
  }
  return totals;
}

template <typename Real>
Bits reduceReals(ncclDataType_t type, Op op, const std::vector<Bits>& values, const std::vector<Bits>& scalars,
                 const std::vector<int>& members) {
  std::vector<Real> partials;
  std::vector<int> hosts;  // In the order of their lowest ranks.
  for (size_t rank = 0; rank < values.size(); ++rank) {
    auto term = static_cast<Real>(decode(type, values[rank]));
    if (isPreMul(op)) term *= static_cast<Real>(decode(type, scalars[rank]));
    const int name = configuration().hostOfRank(members.empty() ? static_cast<int>(rank) : members[rank]);
    const size_t host = std::ranges::find(hosts, name) - hosts.begin();
    if (host == partials.size()) {
      hosts.push_back(name);
      partials.push_back(term);
    } else {
      partials.at(host) = combineReals(op, partials.at(host), term);
    }
  }
  if (type == ncclBfloat16 && partials.size() > 1) {
    for (Real& partial : partials) partial = static_cast<Real>(decode(type, encode(type, partial)));
  }
  while (partials.size() > 1) partials = reduceGroups(op, partials);
  return encode(type, op == Op::Avg ? partials[0] / static_cast<Real>(values.size()) : partials[0]);
}

}  // namespace

std::vector<ncclDataType_t> allTypes() {
  std::vector<ncclDataType_t> types(ncclNumTypes);
  for (size_t type = 0; type < types.size(); ++type) types[type] = static_cast<ncclDataType_t>(type);
  return types;
}

std::vector<Op> opsFor(ncclDataType_t type) {
  if (isFloat(type)) return {Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg, Op::PreMulHost, Op::PreMulDevice};
  return {Op::Sum, Op::Prod, Op::Max, Op::Min, Op::Avg, Op::PreMulHost, Op::PreMulDevice, Op::And, Op::Or, Op::Xor};
}

const char* nameOf(ncclDataType_t type) { return kFormats.at(type).name; }

const char* nameOf(Op op) {
  constexpr std::array kNames = {
      "sum", "prod", "max", "min", "avg", "premulsum(host scalar)", "premulsum(device scalar)", "and", "or", "xor"};
  return kNames.at(static_cast<size_t>(op));
}

size_t widthOf(ncclDataType_t type) { return kFormats[type].bits / 8; }
bool isFloat(ncclDataType_t type) { return kFormats[type].fractionBits > 0; }

Bits largestFinite(ncclDataType_t type) {
  const Format& format = kFormats[type];
  return hasInfinity(type) ? format.topExponent() - 1 : format.signBit() - 2;
}

bool isNan(ncclDataType_t type, Bits bits) {
  return isFloat(type) && (bits & (kFormats[type].signBit() - 1)) > largestFinite(type) + (hasInfinity(type) ? 1 : 0);
}

double decode(ncclDataType_t type, Bits bits) {
  if (type == ncclFloat64) return std::bit_cast<double>(bits);
  if (type == ncclFloat32) return std::bit_cast<float>(static_cast<uint32_t>(bits));
  if (isNan(type, bits)) return NAN;
  const Format& format = kFormats[type];
  const Bits magnitude = bits & (format.signBit() - 1);
  const int binade = std::max(static_cast<int>(magnitude >> format.fractionBits) - 1, 0);
  const auto units = static_cast<double>(magnitude - binade * format.one());
  const double value = magnitude > largestFinite(type)
                           ? HUGE_VAL
                           : std::ldexp(units, format.minExponent() + binade - format.fractionBits);
  return (bits & format.signBit()) != 0 ? -value : value;
}

Bits encode(ncclDataType_t type, double value) {
  if (type == ncclFloat64) return std::bit_cast<Bits>(value);
  if (type == ncclFloat32) return std::bit_cast<uint32_t>(static_cast<float>(value));
  const Format& format = kFormats[type];
  if (std::isnan(value)) return format.signBit() - 1;
  const Bits sign = std::signbit(value) ? format.signBit() : 0;
  if (std::isinf(value)) return sign | (hasInfinity(type) ? format.topExponent() : largestFinite(type));
  const int exponent = std::max(std::ilogb(value), format.minExponent());
  const auto units = static_cast<Bits>(std::nearbyint(std::ldexp(std::fabs(value), format.fractionBits - exponent)));
  const Bits magnitude = (exponent - format.minExponent()) * format.one() + units;
  const bool saturates = format.bits == 8;
  return sign | std::min(magnitude, saturates ? largestFinite(type) : format.topExponent());
}

Bits reduce(ncclDataType_t type, Op op, const std::vector<Bits>& values, const std::vector<Bits>& scalars,
            const std::vector<int>& members) {
  if (!isFloat(type) && op == Op::Avg) return averageIntegers(kFormats[type], values);
  if (!isFloat(type)) return reduceIntegers(kFormats[type], op, values, scalars);
  return type == ncclFloat64 ? reduceReals<double>(type, op, values, scalars, members)
                             : reduceReals<float>(type, op, values, scalars, members);
}

uint64_t mix(uint64_t first, uint64_t second) {
  uint64_t bits = (first + 1) * 0x9e3779b97f4a7c15 + second;
  for (int round = 0; round < 2; ++round) bits = (bits ^ (bits >> 32)) * 0xd6e8feb86659fd93;
  return bits ^ (bits >> 32);
}

Bits ordinaryValue(ncclDataType_t type, uint64_t random) {
  const Format& format = kFormats[type];
  if (!isFloat(type)) return random & format.mask();
  const Bits biasedExponent = static_cast<Bits>(-format.minExponent() - 2) + (random >> 56) % 7;  // 2^-3 to 2^3
  return ((random >> 55 & 1) * format.signBit()) | (biasedExponent * format.one()) | (random & (format.one() - 1));
}

Bits awkwardValue(ncclDataType_t type, uint64_t random) {
  const Format& format = kFormats[type];
  const Bits top = isFloat(type) ? largestFinite(type) : format.signBit() - 2;
  const Bits any = mix(random, 0);
  const std::array<Bits, 8> magnitudes = {0, 1, any & (format.one() - 1), top, top + 1, format.signBit() - 1, any, any};
  return (magnitudes[random % magnitudes.size()] ^ ((random >> 8 & 1) * format.signBit())) & format.mask();
}

}  // namespace conformance
