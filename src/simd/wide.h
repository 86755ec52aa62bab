// The loops of the wide combiners (see combine.h).
//
// Partial results pass between ranks whose processors may differ, and are cut at any element. So unlike the totals of
// codecs.h they are stored in the order of their elements, and an element is converted within one lane.
#pragma once

#include "numeric/mean.h"
#include "simd/codecs.h"
#include "simd/combine.h"
#include "simd/float_mode.h"
#include "simd/reductions.h"

namespace tutti::simd::TUTTI_SIMD_SET {

// The partial result of an integer average is an IntegerMean's sum.
template <class Element>
struct WideCodec {
  using Mean = IntegerMean<Element, Register>;
  using Lanes = typename Mean::Words;
  using Total = typename Mean::Sum;

  [[gnu::always_inline]] static Total widen(Lanes bits) { return Mean::term(bits); }
  [[gnu::always_inline]] static Lanes narrow(const Total& total, int divisor) { return Mean(divisor).of(total); }
};

// That of a narrow float is a float. The results have the bits of widen() and narrow() in numeric/formats.h.
template <NarrowFloat F>
struct WideCodec<F> {
  using Lanes = Words;
  using Total = Floats;

  [[gnu::always_inline]] static Floats widen(Words bits) { return decode<F>(bits); }
  [[gnu::always_inline]] static Words narrow(Floats total, int /*divisor*/) {
    const auto bits = as<Words>(total);
    const auto isNan = as<SignedWords>(bits & 0x7fffffff) > std::int32_t{kFloat32Infinity};
    if constexpr (std::is_same_v<F, Bfloat16>) {
      return isNan ? splat(FloatFields<F>::kNan) : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    } else {
      return isNan ? splat(FloatFields<F>::kNan) : encode<F>(total);
    }
  }
};

// In memory the two halves of a SplitSum lie together, and in registers apart. Other totals need no reordering.
template <bool ToMemory, class Total, std::size_t... Lane>
[[gnu::always_inline]] inline Total reorder(const Total& total, std::index_sequence<Lane...> lanes) {
  constexpr std::size_t kLanes = sizeof...(Lane);
  if constexpr (sizeof(Total) == kVectorBytes) {
    return total;
  } else if constexpr (ToMemory) {
    return {__builtin_shufflevector(total.high, total.low, (Lane / 2 + Lane % 2 * kLanes)...),
            __builtin_shufflevector(total.high, total.low, (kLanes / 2 + Lane / 2 + Lane % 2 * kLanes)...)};
  } else {
    return {pickLanes<0, 2>(total.high, total.low, lanes), pickLanes<1, 2>(total.high, total.low, lanes)};
  }
}

template <class Element, ReduceOp Op>
class WideLoop {
 public:
  static void run(const WideOperands& operands) noexcept {
    const StandardFloatMode mode;
    const WideOperands local = operands;  // So that the compiler knows that the stores leave it alone.
    std::size_t at = 0;
    for (; at + 4 * kLanes <= local.elements; at += 4 * kLanes) step(local, at, kLanes, std::make_index_sequence<4>());
    for (; at < local.elements; at += kLanes) {
      step(local, at, lesser(local.elements - at, kLanes), std::make_index_sequence<1>());
    }
  }

 private:
  using Format = WideCodec<Element>;
  using Lanes = typename Format::Lanes;
  using Total = typename Format::Total;
  static constexpr std::size_t kLanes = kVectorBytes / sizeof(Lanes{}[0]);
  static constexpr std::make_index_sequence<kLanes> kEachLane{};
  using Elements = Vector<std::make_unsigned_t<BitsOf<Element>>, kLanes * sizeof(Element)>;

  // These move the `count` elements from `at` on, where a T holds kLanes of them.
  template <class T>
  [[gnu::always_inline]] static T read(const std::byte* buffer, std::size_t at, std::size_t count) {
    if (count == kLanes) return load<T>(buffer + at * (sizeof(T) / kLanes));
    T value{};
    __builtin_memcpy(&value, buffer + at * (sizeof(T) / kLanes), count * (sizeof(T) / kLanes));
    return value;
  }
  template <class T>
  [[gnu::always_inline]] static void write(std::byte* buffer, std::size_t at, std::size_t count, T value) {
    if (count == kLanes) return store(buffer + at * (sizeof(T) / kLanes), value);
    __builtin_memcpy(buffer + at * (sizeof(T) / kLanes), &value, count * (sizeof(T) / kLanes));
  }

  [[gnu::always_inline]] static Total term(const WideOperands& operands, int index, std::size_t at, std::size_t count) {
    const WideBuffer source = operands.sources[index];
    Total value = source.wide ? reorder<false>(read<Total>(source.address, at, count), kEachLane)
                              : Format::widen(resizeLanes<Lanes>(read<Elements>(source.address, at, count)));
    if constexpr (Op == ReduceOp::PreMulSum) {
      value *= Format::widen(splat(static_cast<std::uint32_t>(operands.factors[index])));
    }
    return value;
  }

  // `count` elements in each of some registers.
  template <std::size_t... V>
  [[gnu::always_inline]] static void step(const WideOperands& operands, std::size_t at, std::size_t count,
                                          std::index_sequence<V...> /*registers*/) {
    Total totals[] = {term(operands, 0, at + V * kLanes, count)...};
    for (int s = 1; s < operands.sourceCount; ++s) {
      if constexpr (Op == ReduceOp::Prod) {
        ((totals[V] = totals[V] * term(operands, s, at + V * kLanes, count)), ...);
      } else {
        ((totals[V] = totals[V] + term(operands, s, at + V * kLanes, count)), ...);
      }
    }
    if constexpr (NarrowFloat<Element> && Op == ReduceOp::Avg)
      ((totals[V] /= static_cast<float>(operands.divisor)), ...);
    std::byte* const to = operands.destination.address;
    if (operands.destination.wide) return (write(to, at + V * kLanes, count, reorder<true>(totals[V], kEachLane)), ...);
    (write(to, at + V * kLanes, count, resizeLanes<Elements>(Format::narrow(totals[V], operands.divisor))), ...);
  }
};

}  // namespace tutti::simd::TUTTI_SIMD_SET
