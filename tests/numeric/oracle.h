// The narrow float formats worked out from their definitions in double arithmetic, sharing nothing with formats.h.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "numeric/formats.h"

namespace tutti::test {

// The floats with bits first to last, all positive, round to `code`.
struct RoundingRange {
  std::uint32_t first, last, code;
};

struct Oracle {
  int width;
  int mantissaBits;
  int bias;
  std::uint32_t largest;  // The encoding of the largest finite value.
  bool hasInfinity;
  bool saturates;

  [[nodiscard]] std::uint32_t sign() const { return 1U << (width - 1); }

  // As if the exponent had no limit.
  [[nodiscard]] double unbounded(std::uint32_t code) const {
    const int exponent = static_cast<int>(code >> mantissaBits);
    const double fraction = std::ldexp(code % (1U << mantissaBits), -mantissaBits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias) : std::ldexp(1 + fraction, exponent - bias);
  }

  [[nodiscard]] double valueOf(std::uint32_t code) const {
    if (code >= sign()) return -valueOf(code - sign());
    if (code <= largest) return unbounded(code);
    return hasInfinity && code == largest + 1 ? HUGE_VAL : std::numeric_limits<double>::quiet_NaN();
  }

  // Covers zero to infinity, in order and without gaps.
  [[nodiscard]] std::vector<RoundingRange> roundingRanges() const {
    constexpr auto kInfinity = std::bit_cast<std::uint32_t>(std::numeric_limits<float>::infinity());
    std::vector<RoundingRange> ranges;
    std::uint32_t first = 0;
    for (std::uint32_t code = 0; code <= largest; ++code) {
      // A midpoint has one bit more than the format, so a float holds it exactly.
      const auto tie = std::bit_cast<std::uint32_t>(static_cast<float>((unbounded(code) + unbounded(code + 1)) / 2));
      const std::uint32_t last = code % 2 == 0 ? tie : tie - 1;
      ranges.push_back({first, last, code});
      first = last + 1;
    }
    ranges.push_back({first, kInfinity - 1, saturates ? largest : largest + 1});
    ranges.push_back({kInfinity, kInfinity, hasInfinity ? largest + 1 : largest});
    return ranges;
  }

  // The bits of the positive floats at and next to every place where rounding changes, and of each exact value.
  [[nodiscard]] std::vector<std::uint32_t> boundaries() const {
    std::vector<std::uint32_t> all;
    for (const RoundingRange& range : roundingRanges()) {
      all.insert(all.end(), {range.first, range.last});
      if (range.first != range.last) all.insert(all.end(), {range.first + 1, range.last - 1});
      all.push_back(std::bit_cast<std::uint32_t>(static_cast<float>(valueOf(range.code))));
    }
    return all;
  }
};

constexpr Oracle oracleFor(Float16 /*format*/) { return {16, 10, 15, 0x7bff, true, false}; }
constexpr Oracle oracleFor(Bfloat16 /*format*/) { return {16, 7, 127, 0x7f7f, true, false}; }
constexpr Oracle oracleFor(Float8E4M3 /*format*/) { return {8, 3, 7, 0x7e, false, true}; }
constexpr Oracle oracleFor(Float8E5M2 /*format*/) { return {8, 2, 15, 0x7b, true, true}; }

template <class F>
constexpr F fromCode(std::uint32_t code) {
  return F{static_cast<decltype(F::bits)>(code)};
}

// Equal with the same sign, or both NaN.
inline bool sameValue(double a, double b) {
  return (std::isnan(a) && std::isnan(b)) || (a == b && std::signbit(a) == std::signbit(b));
}

}  // namespace tutti::test
