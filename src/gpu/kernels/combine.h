// The GPU's one data primitive: reduce some sources in order, and write the result to some destinations.
// It gives the same bits as the CPU's. Memory is the limit, so the operation is chosen at run time to keep the code
// small and quick to load.
#pragma once

#include <algorithm>

#include "gpu/kernels/vendor.h"
#include "gpu/kernels/work.h"

namespace tutti::gpu::device {

struct Operands {
  const std::byte* const* sources;
  std::byte* const* destinations;
  const ScalarBits* factors;
  std::size_t bytes;
  int sourceCount;
  int destinationCount;
};

// The threads that share one piece of work.
struct Team {
  unsigned member;
  unsigned size;
};

TUTTI_DEVICE Team blockTeam() { return {static_cast<unsigned>(threadIndex()), static_cast<unsigned>(threadCount())}; }

// The blocks of a row, starting from `firstBlock`.
TUTTI_DEVICE Team rowTeam(int firstBlock = 0) {
  const int block = (blockIndex() + blockCount() - firstBlock % blockCount()) % blockCount();
  return {static_cast<unsigned>(block * threadCount() + threadIndex()),
          static_cast<unsigned>(blockCount() * threadCount())};
}

inline constexpr int kLoadsInFlight = 4;

template <class T, int Lanes>
struct Pack {
  T lanes[Lanes];  // NOLINT(modernize-avoid-c-arrays)
};

template <class T>
struct Arithmetic {
  static constexpr bool kNarrowFloat = !std::is_arithmetic_v<T>;
  using Wide = std::conditional_t<kNarrowFloat, float, std::conditional_t<sizeof(T) == 1, int, T>>;

  TUTTI_DEVICE static Wide widen(T value) {
    if constexpr (kNarrowFloat) {
      return toFloat(value);
    } else {
      return value;  // NOLINT(bugprone-signed-char-misuse): a number, not a character
    }
  }

  TUTTI_DEVICE static T narrow(Wide value) {
    if constexpr (kNarrowFloat) {
      return fromFloat<T>(value);
    } else {
      return static_cast<T>(value);
    }
  }

  template <ReduceOp Op>
  TUTTI_DEVICE static Wide apply(Wide left, Wide right) {
    if constexpr (std::is_integral_v<T>) {
      using Wrapping = std::make_unsigned_t<Wide>;
      if (Op == ReduceOp::Sum) return static_cast<Wide>(static_cast<Wrapping>(left) + static_cast<Wrapping>(right));
      if (Op == ReduceOp::Prod) return static_cast<Wide>(static_cast<Wrapping>(left) * static_cast<Wrapping>(right));
      if (Op == ReduceOp::Max) return left < right ? right : left;
      if (Op == ReduceOp::Min) return right < left ? right : left;
      return Op == ReduceOp::BitAnd ? left & right : Op == ReduceOp::BitOr ? left | right : left ^ right;
    } else {
      if (Op == ReduceOp::Sum) return left + right;
      if (Op == ReduceOp::Prod) return left * right;
      return Op == ReduceOp::Max ? greater(left, right) : lesser(left, right);
    }
  }

  // An integer sum wraps in its own type before it is divided.
  TUTTI_DEVICE static Wide average(Wide sum, int count) {
    return (std::is_integral_v<T> ? widen(narrow(sum)) : sum) / static_cast<Wide>(count);
  }
};

template <class T, int Lanes>
class Accumulator {
 public:
  TUTTI_DEVICE void add(const Pack<T, Lanes>& loaded, ReduceOp op, const ScalarBits* factors, int source) {
    Wides next;
    TUTTI_UNROLL for (int lane = 0; lane < Lanes; ++lane) next.lanes[lane] = Math::widen(loaded.lanes[lane]);
    if (op == ReduceOp::PreMulSum) {
      const ScalarBits bits = factors[source];
      T factor;
      memcpy(&factor, &bits, sizeof factor);
      TUTTI_UNROLL for (auto& value : next.lanes) value =
          Math::template apply<ReduceOp::Prod>(value, Math::widen(factor));
    }
    if (source == 0) {
      total_ = next;
    } else if (op == ReduceOp::Sum || op == ReduceOp::Avg || op == ReduceOp::PreMulSum) {
      fold<ReduceOp::Sum>(next);
    } else if (op == ReduceOp::Prod) {
      fold<ReduceOp::Prod>(next);
    } else if (op == ReduceOp::Max) {
      fold<ReduceOp::Max>(next);
    } else if (op == ReduceOp::Min || !std::is_integral_v<T>) {
      fold<ReduceOp::Min>(next);
    } else if (op == ReduceOp::BitAnd) {
      fold<ReduceOp::BitAnd>(next);
    } else if (op == ReduceOp::BitOr) {
      fold<ReduceOp::BitOr>(next);
    } else {
      fold<ReduceOp::BitXor>(next);
    }
  }

  TUTTI_DEVICE Pack<T, Lanes> result(ReduceOp op, int sourceCount) {
    if (op == ReduceOp::Avg) {
      TUTTI_UNROLL for (auto& value : total_.lanes) value = Math::average(value, sourceCount);
    }
    Pack<T, Lanes> narrowed;
    TUTTI_UNROLL for (int lane = 0; lane < Lanes; ++lane) narrowed.lanes[lane] = Math::narrow(total_.lanes[lane]);
    return narrowed;
  }

 private:
  using Math = Arithmetic<T>;
  using Wides = Pack<typename Math::Wide, Lanes>;

  template <ReduceOp Op>
  TUTTI_DEVICE void fold(const Wides& next) {
    TUTTI_UNROLL for (int lane = 0; lane < Lanes; ++lane) {
      total_.lanes[lane] = Math::template apply<Op>(total_.lanes[lane], next.lanes[lane]);
    }
  }

  Wides total_{};
};

template <class T, int Lanes>
TUTTI_DEVICE void reduceAt(const Operands& operands, ReduceOp op, std::size_t offset) {
  Accumulator<T, Lanes> accumulator;
  TUTTI_KEEP_ROLLED for (int first = 0; first < operands.sourceCount; first += kLoadsInFlight) {
    Pack<Pack<T, Lanes>, kLoadsInFlight> loaded{};
    TUTTI_UNROLL for (int load = 0; load < kLoadsInFlight; ++load) {
      if (first + load < operands.sourceCount) {
        loaded.lanes[load] = loadPayload<Pack<T, Lanes>>(operands.sources[first + load] + offset);
      }
    }
    TUTTI_UNROLL for (int load = 0; load < kLoadsInFlight; ++load) {
      if (first + load < operands.sourceCount) accumulator.add(loaded.lanes[load], op, operands.factors, first + load);
    }
  }
  const Pack<T, Lanes> result = accumulator.result(op, operands.sourceCount);
  TUTTI_KEEP_ROLLED for (int to = 0; to < operands.destinationCount; ++to)
      storePayload(operands.destinations[to] + offset, result);
}

// The bytes in which all operands can be moved `unit` at a time. They are none unless the operands are misaligned
// alike.
struct Body {
  std::size_t first;
  std::size_t end;

  // The offset of the n-th byte outside.
  TUTTI_DEVICE std::size_t outside(std::size_t index) const { return index < first ? index : index + (end - first); }
};

TUTTI_DEVICE std::uintptr_t misalignments(const Operands& operands) {
  const auto reference = reinterpret_cast<std::uintptr_t>(operands.sources[0]);
  std::uintptr_t differences = 0;
  TUTTI_KEEP_ROLLED for (int from = 1; from < operands.sourceCount; ++from) {
    differences |= reinterpret_cast<std::uintptr_t>(operands.sources[from]) ^ reference;
  }
  TUTTI_KEEP_ROLLED for (int to = 0; to < operands.destinationCount; ++to) {
    differences |= reinterpret_cast<std::uintptr_t>(operands.destinations[to]) ^ reference;
  }
  return differences;
}

TUTTI_DEVICE Body bodyOf(const Operands& operands, std::size_t unit) {
  if (misalignments(operands) % unit != 0) return {0, 0};
  const std::size_t first =
      std::min(operands.bytes, (0 - reinterpret_cast<std::uintptr_t>(operands.sources[0])) % unit);
  return {first, first + (operands.bytes - first) / unit * unit};
}

template <class T>
TUTTI_DEVICE_CALLED void reduceAs(const Operands operands, ReduceOp op, Team team) {
  const Body body = bodyOf(operands, kVectorBytes);
  TUTTI_KEEP_ROLLED for (std::size_t at = body.first + team.member * kVectorBytes; at < body.end;
                         at += team.size * kVectorBytes) {
    reduceAt<T, kVectorBytes / sizeof(T)>(operands, op, at);
  }
  const std::size_t left = operands.bytes - (body.end - body.first);
  TUTTI_KEEP_ROLLED for (std::size_t at = team.member * sizeof(T); at < left; at += team.size * sizeof(T)) {
    reduceAt<T, 1>(operands, op, body.outside(at));
  }
}

template <class Unit>
TUTTI_DEVICE void copyBody(const Operands& operands, Body body, Team team) {
  const std::byte* source = operands.sources[0];
  const std::size_t stride = team.size * sizeof(Unit);
  TUTTI_KEEP_ROLLED for (std::size_t at = body.first + team.member * sizeof(Unit); at < body.end;
                         at += kLoadsInFlight * stride) {
    Pack<Unit, kLoadsInFlight> loaded{};
    TUTTI_UNROLL for (int load = 0; load < kLoadsInFlight; ++load) {
      if (at + load * stride < body.end) loaded.lanes[load] = loadPayload<Unit>(source + at + load * stride);
    }
    TUTTI_KEEP_ROLLED for (int to = 0; to < operands.destinationCount; ++to) {
      std::byte* destination = operands.destinations[to];
      if (destination == source) continue;
      TUTTI_UNROLL for (int load = 0; load < kLoadsInFlight; ++load) {
        if (at + load * stride < body.end) storePayload(destination + at + load * stride, loaded.lanes[load]);
      }
    }
  }
}

TUTTI_DEVICE_CALLED void copyBytes(const Operands operands, Team team) {
  if (operands.destinationCount == 1 && operands.destinations[0] == operands.sources[0]) return;
  Body body = bodyOf(operands, kVectorBytes);
  if (body.first != body.end) {
    copyBody<Pack<std::uint32_t, kVectorBytes / sizeof(std::uint32_t)>>(operands, body, team);
  } else {
    body = bodyOf(operands, sizeof(std::uint32_t));
    copyBody<std::uint32_t>(operands, body, team);
  }
  TUTTI_KEEP_ROLLED for (int side = 0; side < 2; ++side) {
    copyBody<std::uint8_t>(operands, side == 0 ? Body{0, body.first} : Body{body.end, operands.bytes}, team);
  }
}

// 0xFF is a NaN in every floating-point type.
TUTTI_DEVICE_CALLED void spoil(std::byte* start, std::size_t bytes, Team team) {
  const Body body = bodyOf({&start, nullptr, nullptr, bytes, 1, 0}, sizeof(std::uint64_t));
  TUTTI_KEEP_ROLLED for (std::size_t at = body.first + team.member * sizeof(std::uint64_t); at < body.end;
                         at += team.size * sizeof(std::uint64_t)) {
    storePayload(start + at, ~std::uint64_t{0});
  }
  TUTTI_KEEP_ROLLED for (std::size_t at = team.member; at < bytes - (body.end - body.first); at += team.size) {
    storePayload(start + body.outside(at), std::uint8_t{0xff});
  }
}

TUTTI_DEVICE void spoil(const Spoilage& spoilage, Team team) {
  spoil(spoilage.starts[0], spoilage.bytes[0], team);
  spoil(spoilage.starts[1], spoilage.bytes[1], team);
}

TUTTI_DEVICE void combine(const Operands& operands, DataType type, ReduceOp op, Team team) {
  if (op == ReduceOp::Copy) return copyBytes(operands, team);
  switch (type) {
    case DataType::Int8:
      return reduceAs<std::int8_t>(operands, op, team);
    case DataType::Uint8:
      return reduceAs<std::uint8_t>(operands, op, team);
    case DataType::Int32:
      return reduceAs<std::int32_t>(operands, op, team);
    case DataType::Uint32:
      return reduceAs<std::uint32_t>(operands, op, team);
    case DataType::Int64:
      return reduceAs<std::int64_t>(operands, op, team);
    case DataType::Uint64:
      return reduceAs<std::uint64_t>(operands, op, team);
    case DataType::Float16:
      return reduceAs<Float16>(operands, op, team);
    case DataType::Float32:
      return reduceAs<float>(operands, op, team);
    case DataType::Float64:
      return reduceAs<double>(operands, op, team);
    case DataType::Bfloat16:
      return reduceAs<Bfloat16>(operands, op, team);
    case DataType::Float8E4M3:
      return reduceAs<Float8E4M3>(operands, op, team);
    case DataType::Float8E5M2:
      return reduceAs<Float8E5M2>(operands, op, team);
  }
}

TUTTI_DEVICE ScalarBits readFactor(const Factor& factor, DataType type) {
  if (factor.address == nullptr) return factor.bits;
  const volatile std::byte* bytes = factor.address;
  ScalarBits bits = 0;
  for (std::size_t index = 0; index < elementBytes(type); ++index)
    bits |= static_cast<ScalarBits>(bytes[index]) << (8 * index);
  return bits;
}

// A block's tables of operands.
struct Addresses {
  std::array<const std::byte*, kMaxGpuRanks> sources;
  std::array<std::byte*, kMaxGpuRanks> destinations;
  std::array<ScalarBits, kMaxGpuRanks> factors;

  TUTTI_DEVICE Operands operands(std::size_t bytes, int sourceCount, int destinationCount) const {
    return {sources.data(), destinations.data(), factors.data(), bytes, sourceCount, destinationCount};
  }
};

}  // namespace tutti::gpu::device
