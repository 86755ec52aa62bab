// The floats narrower than 32 bits, and their conversions. No conversion depends on the floating-point mode.
#pragma once

#include <bit>
#include <cstdint>

namespace tutti {

// Each format names the encodings, without the sign, that narrow() gives to a finite value out of range (kOverflow)
// and to an infinity (kInfinity). Encodings above kInfinity are NaNs.

struct Float16 {
  static constexpr int kExponentBits = 5;
  static constexpr int kMantissaBits = 10;
  static constexpr std::uint32_t kOverflow = 0x7c00;
  static constexpr std::uint32_t kInfinity = 0x7c00;
  std::uint16_t bits;
};

struct Bfloat16 {
  static constexpr int kExponentBits = 8;
  static constexpr int kMantissaBits = 7;
  static constexpr std::uint32_t kOverflow = 0x7f80;
  static constexpr std::uint32_t kInfinity = 0x7f80;
  std::uint16_t bits;
};

// It has no infinity, so one becomes 448, the largest value.
struct Float8E4M3 {
  static constexpr int kExponentBits = 4;
  static constexpr int kMantissaBits = 3;
  static constexpr std::uint32_t kOverflow = 0x7e;
  static constexpr std::uint32_t kInfinity = 0x7e;
  std::uint8_t bits;
};

struct Float8E5M2 {
  static constexpr int kExponentBits = 5;
  static constexpr int kMantissaBits = 2;
  static constexpr std::uint32_t kOverflow = 0x7b;
  static constexpr std::uint32_t kInfinity = 0x7c;
  std::uint8_t bits;
};

template <class F>
concept NarrowFloat = F::kExponentBits + F::kMantissaBits + 1 == 8 * sizeof(F);

inline constexpr std::uint32_t kFloat32Infinity = 0x7f800000;
inline constexpr int kFloat32MantissaBits = 23;

// How a format's fields lie against float's.
template <NarrowFloat F>
struct FloatFields {
  static constexpr int kSignShift = 32 - 8 * sizeof(F);
  static constexpr std::uint32_t kSign = 0x80000000U >> kSignShift;
  static constexpr std::uint32_t kNan = kSign - 1;
  static constexpr bool kHasInfinity = F::kInfinity % (1U << F::kMantissaBits) == 0;
  static constexpr int kDroppedBits = kFloat32MantissaBits - F::kMantissaBits;
  // The difference between the exponent biases, placed in float's exponent field.
  static constexpr std::uint32_t kRebias = (128U - (1U << (F::kExponentBits - 1))) << kFloat32MantissaBits;
  // The smallest normal value, as the bits of a float.
  static constexpr std::uint32_t kMinNormal = kRebias + (1U << kFloat32MantissaBits);
};

// Exact.
template <NarrowFloat F>
constexpr float widen(F value) {
  using Fields = FloatFields<F>;
  const std::uint32_t bits = value.bits;
  if constexpr (Fields::kRebias == 0) {
    return std::bit_cast<float>(bits << Fields::kSignShift);
  } else {
    constexpr std::uint32_t kSubnormalCount = 1U << F::kMantissaBits;
    constexpr float kSubnormalStep = std::bit_cast<float>(Fields::kMinNormal) / kSubnormalCount;
    const std::uint32_t magnitude = bits & ~Fields::kSign;
    std::uint32_t wide = (magnitude << Fields::kDroppedBits) + Fields::kRebias;
    if (magnitude < kSubnormalCount) {
      wide = std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * kSubnormalStep);
    }
    if (magnitude >= (Fields::kHasInfinity ? F::kInfinity : Fields::kNan)) wide |= kFloat32Infinity;
    return std::bit_cast<float>(wide | (bits & Fields::kSign) << Fields::kSignShift);
  }
}

// Rounds to nearest, ties to even, and keeps subnormals. Every NaN becomes the positive one with all bits set.
template <NarrowFloat F>
constexpr F narrow(float value) {
  using Fields = FloatFields<F>;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;

  // The encoding is `scaled` rounded at `shift`; a carry out of the mantissa lands in the exponent, where it belongs.
  std::uint32_t scaled = magnitude - Fields::kRebias;
  std::uint32_t shift = Fields::kDroppedBits;
  if constexpr (Fields::kRebias != 0) {
    if (magnitude < Fields::kMinNormal) {
      constexpr std::uint32_t kLeadingOne = 1U << kFloat32MantissaBits;
      scaled = (magnitude & (kLeadingOne - 1)) | kLeadingOne;
      shift += (Fields::kMinNormal >> kFloat32MantissaBits) - (magnitude >> kFloat32MantissaBits);
      if (shift > 31) shift = 31;
    }
  }
  const std::uint32_t belowHalf = (1U << (shift - 1)) - 1;
  std::uint32_t code = (scaled + belowHalf + (scaled >> shift & 1)) >> shift;

  if (code > F::kOverflow) code = F::kOverflow;
  if (magnitude == kFloat32Infinity) code = F::kInfinity;
  code |= bits >> Fields::kSignShift & Fields::kSign;
  if (magnitude > kFloat32Infinity) code = Fields::kNan;
  return F{static_cast<decltype(F::bits)>(code)};
}

}  // namespace tutti
