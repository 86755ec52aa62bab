// Turns a register of elements into registers of the type that they accumulate in, and back. Reductions work lane by
// lane, so widen() puts the lanes in whatever order is cheapest and narrow() undoes it. Both need StandardFloatMode, in
// which they agree with numeric/formats.h except in the bits of a NaN.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "numeric/formats.h"
#include "simd/vector.h"

namespace tutti::simd::TUTTI_SIMD_SET {

using Floats = Vector<float>;
using Words = Vector<std::uint32_t>;
using SignedWords = Vector<std::int32_t>;
using Halves = Vector<std::uint16_t>;
using SignedHalves = Vector<std::int16_t>;

// Two registers, or two pairs, that compute as one.
template <class Part>
struct Pair {
  Part first, second;

  [[gnu::always_inline]] Pair operator+(const Pair& other) const {
    return {first + other.first, second + other.second};
  }
  [[gnu::always_inline]] Pair operator*(const Pair& other) const {
    return {first * other.first, second * other.second};
  }
  [[gnu::always_inline]] Pair operator*(Floats factor) const { return {first * factor, second * factor}; }
  [[gnu::always_inline]] Pair operator/(float divisor) const { return {first / divisor, second / divisor}; }
};

// Whatever the order of the rest, this is the element that came first in memory.
template <class Wide>
[[gnu::always_inline]] inline auto firstLane(const Wide& wide) {
  if constexpr (sizeof(Wide) == kVectorBytes) {
    return wide[0];
  } else {
    return firstLane(wide.first);
  }
}

// Narrows to F without help from the processor, leaving each encoding in the low bits of its lane.
template <class F>
[[gnu::always_inline]] inline Words encode(Floats value) {
  using Fields = FloatFields<F>;
  constexpr auto kInfinity = static_cast<std::int32_t>(kFloat32Infinity);
  constexpr auto kMinNormal = static_cast<std::int32_t>(Fields::kMinNormal);
  constexpr auto kLimit = static_cast<std::int32_t>((F::kOverflow << Fields::kDroppedBits) + Fields::kRebias);
  const SignedWords magnitude = as<SignedWords>(value) & 0x7fffffff;
  const SignedWords clamped = lesser(magnitude, splat(kLimit));
  const SignedWords binade = greater(clamped & kInfinity, splat(kMinNormal));
  // The last place of this power of two is F's last place, so the adder does the rounding.
  const SignedWords anchor = binade + (Fields::kDroppedBits << kFloat32MantissaBits);
  const SignedWords steps = as<SignedWords>(as<Floats>(clamped) + as<Floats>(anchor)) - anchor;
  auto code = as<Words>(steps + ((binade - kMinNormal) >> Fields::kDroppedBits));
  if constexpr (F::kInfinity != F::kOverflow) code = magnitude == kInfinity ? splat(F::kInfinity) : code;
  code = magnitude > kInfinity ? splat(Fields::kNan) : code;
  return code | (as<Words>(value) >> Fields::kSignShift & Fields::kSign);
}

// The inverse. Bits above the encoding are ignored.
template <class F>
[[gnu::always_inline]] inline Floats decode(Words code) {
  using Fields = FloatFields<F>;
  if constexpr (Fields::kRebias == 0) return as<Floats>(code << Fields::kSignShift);
  constexpr std::int32_t kLeastSpecial = Fields::kHasInfinity ? F::kInfinity : Fields::kNan;
  const auto magnitude = as<SignedWords>(code & Fields::kNan);
  const Words shifted = as<Words>(magnitude) << Fields::kDroppedBits;
  const Floats subnormal = as<Floats>(shifted + Fields::kMinNormal) - as<Floats>(splat(Fields::kMinNormal));
  const Words finite = magnitude < (1 << F::kMantissaBits) ? as<Words>(subnormal) : shifted + Fields::kRebias;
  const Words special = as<Words>(magnitude >= kLeastSpecial) & kFloat32Infinity;
  return as<Floats>(finite | special | (code & Fields::kSign) << Fields::kSignShift);
}

// widenHalves() and narrowHalves() convert fp16. joinHalves() packs 16-bit results in narrowHalves()'s lane order.
#if defined(TUTTI_SIMD_SSE2)

[[gnu::always_inline]] inline Halves joinHalves(Words first, Words second) { return as<Halves>(first | second << 16); }

[[gnu::always_inline]] inline Pair<Floats> widenHalves(Halves halves) {
  return {decode<Float16>(as<Words>(halves)), decode<Float16>(as<Words>(halves) >> 16)};
}

[[gnu::always_inline]] inline Halves narrowHalves(const Pair<Floats>& wide) {
  return joinHalves(encode<Float16>(wide.first), encode<Float16>(wide.second));
}

#else

using HalfRegister = Vector<std::uint64_t, kVectorBytes / 2>;

#if defined(TUTTI_SIMD_AVX512)
// The forms without a mask trip GCC 12's -Wuninitialized inside its own header.
[[gnu::always_inline]] inline Floats fromHalves(HalfRegister h) {
  return _mm512_maskz_cvtph_ps(0xffff, as<__m256i>(h));
}
[[gnu::always_inline]] inline HalfRegister toHalves(Floats f) {
  return as<HalfRegister>(_mm512_maskz_cvtps_ph(0xffff, f, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(TUTTI_SIMD_AVX2)
[[gnu::always_inline]] inline Floats fromHalves(HalfRegister h) { return _mm256_cvtph_ps(as<__m128i>(h)); }
[[gnu::always_inline]] inline HalfRegister toHalves(Floats f) {
  return as<HalfRegister>(_mm256_cvtps_ph(f, _MM_FROUND_TO_NEAREST_INT));
}
#else
[[gnu::always_inline]] inline Floats fromHalves(HalfRegister h) { return vcvt_f32_f16(as<float16x4_t>(h)); }
[[gnu::always_inline]] inline HalfRegister toHalves(Floats f) { return as<HalfRegister>(vcvt_f16_f32(f)); }
#endif

[[gnu::always_inline]] inline Halves joinHalves(Words first, Words second) {
  return pickLanes<0, 2>(as<Halves>(first), as<Halves>(second), std::make_index_sequence<kVectorBytes / 2>());
}

[[gnu::always_inline]] inline Pair<Floats> widenHalves(Halves halves) {
  return {fromHalves(halfOf<0>(halves)), fromHalves(halfOf<1>(halves))};
}

[[gnu::always_inline]] inline Halves narrowHalves(const Pair<Floats>& wide) {
  return as<Halves>(concatenate(toHalves(wide.first), toHalves(wide.second)));
}

#endif

// The low (0) or high (1) half of each lane, from `even` and `odd` in turn.
template <std::size_t Half, std::size_t... Index>
[[gnu::always_inline]] inline Halves interleaveHalves(Words even, Words odd, std::index_sequence<Index...> /*lanes*/) {
#if defined(TUTTI_SIMD_AVX2)
  return as<Halves>(_mm256_blend_epi16(as<__m256i>(even >> 16 * Half), as<__m256i>(odd << 16 * (1 - Half)), 0xaa));
#elif defined(TUTTI_SIMD_SSE2)
  return as<Halves>(Half == 0 ? (even & 0xffff) | odd << 16 : even >> 16 | (odd & 0xffff0000));
#else
  constexpr std::size_t kLanes = sizeof...(Index);
  return __builtin_shufflevector(as<Halves>(even), as<Halves>(odd), (Index / 2 * 2 + Half + Index % 2 * kLanes)...);
#endif
}

// Integers, float and double accumulate as they are.
template <class Element>
struct Codec {
  using Wide = Vector<Element>;
  [[gnu::always_inline]] static Wide widen(Packed packed) { return as<Wide>(packed); }
  [[gnu::always_inline]] static Packed narrow(Wide wide) { return as<Packed>(wide); }
};

template <>
struct Codec<Float16> {
  using Wide = Pair<Floats>;
  [[gnu::always_inline]] static Wide widen(Packed packed) { return widenHalves(as<Halves>(packed)); }
  [[gnu::always_inline]] static Packed narrow(const Wide& wide) { return as<Packed>(narrowHalves(wide)); }
};

template <>
struct Codec<Bfloat16> {
  using Wide = Pair<Floats>;

  [[gnu::always_inline]] static Wide widen(Packed packed) {
    return {as<Floats>(as<Words>(packed) << 16), as<Floats>(as<Words>(packed) & 0xffff0000)};
  }

  // A NaN needs no care: it is the processor's default one or an input's, so its low half is zero and never rounds up.
  // The processors' own conversions are no use, as x86's flush subnormals.
  [[gnu::always_inline]] static Packed narrow(const Wide& wide) {
    const auto even = as<Words>(wide.first);
    const auto odd = as<Words>(wide.second);
    const Halves kept = interleaveHalves<1>(even, odd, std::make_index_sequence<kVectorBytes / 2>());
    const Halves dropped = interleaveHalves<0>(even, odd, std::make_index_sequence<kVectorBytes / 2>());
    return as<Packed>((dropped | (kept & 1)) > 0x8000 ? kept + 1 : kept);
  }
};

// Both fp8 formats widen by way of fp16, but narrow directly: two roundings would differ from one.
template <class F>
requires(NarrowFloat<F> && sizeof(F) == 1) struct Codec<F> {
  using Wide = Pair<Pair<Floats>>;

  [[gnu::always_inline]] static Wide widen(Packed packed) {
    return {widenTopBytes(as<Halves>(packed) << 8), widenTopBytes(as<Halves>(packed) & 0xff00)};
  }

  [[gnu::always_inline]] static Packed narrow(const Wide& wide) {
    return as<Packed>(joinHalves(encode<F>(wide.first.first) | encode<F>(wide.second.first) << 8,
                                 encode<F>(wide.first.second) | encode<F>(wide.second.second) << 8));
  }

 private:
  [[gnu::always_inline]] static Pair<Floats> widenTopBytes(Halves top) {
    if constexpr (F::kExponentBits == Float16::kExponentBits) {
      return widenHalves(top);
    } else {
      // With a zero as the fifth exponent bit this is the value over 256. Only a NaN carries into that bit.
      const Halves scaled = as<Halves>(as<SignedHalves>(top) >> 1) & 0xbfff;
      return widenHalves(scaled | ((scaled + 0x80) & 0x4000)) * splat(256.0F);
    }
  }
};

}  // namespace tutti::simd::TUTTI_SIMD_SET
