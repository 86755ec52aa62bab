#include "cluster/wide_reduce.h"

#include <algorithm>
#include <array>

#include "numeric/formats.h"
#include "numeric/mean.h"
#include "plan/layout.h"
#include "plan/tree_plan.h"
#include "simd/combine.h"
#include "simd/float_mode.h"

namespace tutti::cluster {
namespace {

constexpr std::size_t kBlockElements = 2048;

// The conversions shift each lane by its own count, which x86 can do only from AVX2.
#ifdef __x86_64__
template <class Loop>
[[gnu::target("avx2"), gnu::flatten]] void runWithAvx2(Loop loop) {
  loop();
}

template <class Loop>
void runVectorised(Loop loop) {
  __builtin_cpu_supports("avx2") ? runWithAvx2(loop) : loop();
}
#else
template <class Loop>
void runVectorised(Loop loop) {
  loop();
}
#endif

void combineFloats(ReduceOp op, std::span<const float* const> sources, float* total, std::size_t count,
                   const ScalarBits* factors, int divisor) {
  const std::array from = {reinterpret_cast<const std::byte*>(sources.front()),
                           reinterpret_cast<const std::byte*>(sources.back())};
  auto* const to = reinterpret_cast<std::byte*>(total);
  simd::combinerFor(DataType::Float32, op)(
      {from.data(), &to, factors, count * sizeof(float), static_cast<int>(sources.size()), 1, false, divisor});
}

template <NarrowFloat Format>
class WideFold {
 public:
  explicit WideFold(const Folding& folding) : folding_(folding) {}

  void run() {
    for (first_ = 0; first_ < folding_.elements; first_ += kBlockElements) {
      count_ = std::min(kBlockElements, folding_.elements - first_);
      const Operand& to = folding_.destination;
      if (to.wide) {
        accumulate(reinterpret_cast<float*>(to.address) + first_);
        continue;
      }
      accumulate(total_.data());
      runVectorised([from = total_.data(), out = reinterpret_cast<Format*>(to.address) + first_, count = count_] {
        for (std::size_t index = 0; index < count; ++index) out[index] = narrow<Format>(from[index]);
      });
    }
  }

 private:
  // Two sources at a time. Multiplying the total so far by 1 leaves it as it is.
  void accumulate(float* total) {
    const ReduceOp op = folding_.op;
    const std::size_t last = folding_.sources.size() - 1;
    std::array<const float*, 2> pair = {widened(0, total), nullptr};
    std::array<ScalarBits, 2> factors = {factorOf(0), 0};
    if (last == 0) combineFloats(op, std::span(pair).first(1), total, count_, factors.data(), folding_.divisor);
    for (std::size_t source = 1; source <= last; ++source) {
      pair[1] = widened(source, term_.data());
      factors[1] = factorOf(source);
      combineFloats(op == ReduceOp::Avg && source < last ? ReduceOp::Sum : op, pair, total, count_, factors.data(),
                    folding_.divisor);
      pair[0] = total;
      factors[0] = std::bit_cast<std::uint32_t>(1.0F);
    }
  }

  ScalarBits factorOf(std::size_t source) const {
    if (folding_.op != ReduceOp::PreMulSum) return 0;
    return std::bit_cast<std::uint32_t>(widen(Format{static_cast<decltype(Format::bits)>(folding_.factors[source])}));
  }

  const float* widened(std::size_t source, float* service) const {
    const Operand& from = folding_.sources[source];
    if (from.wide) return reinterpret_cast<const float*>(from.address) + first_;
    runVectorised([in = reinterpret_cast<const Format*>(from.address) + first_, service, count = count_] {
      for (std::size_t index = 0; index < count; ++index) service[index] = widen(in[index]);
    });
    return service;
  }

  const Folding& folding_;
  std::size_t first_ = 0;
  std::size_t count_ = 0;
  std::array<float, kBlockElements> total_;
  std::array<float, kBlockElements> term_;
};

// One step of an integer average: a wide destination gets the sum, and any other the mean.
template <class Integer>
class MeanFold {
 public:
  explicit MeanFold(const Folding& folding) : folding_(folding) {}

  void run() {
    const simd::baseline::StandardFloatMode mode;
    const Operand& to = folding_.destination;
    for (first_ = 0; first_ < folding_.elements; first_ += total_.size()) {
      count_ = std::min(total_.size(), folding_.elements - first_);
      Sum* total = to.wide ? reinterpret_cast<Sum*>(to.address) + first_ : total_.data();
      std::fill_n(total, count_, Sum{});
      for (const Operand& source : folding_.sources) add(source, total);
      if (to.wide) continue;
      runVectorised(
          [total, out = reinterpret_cast<Bits*>(to.address) + first_, count = count_, mean = Mean(folding_.divisor)] {
            for (std::size_t index = 0; index < count; ++index) out[index] = static_cast<Bits>(mean.of(total[index]));
          });
    }
  }

 private:
  using Mean = IntegerMean<Integer>;
  using Sum = typename Mean::Sum;
  using Bits = std::make_unsigned_t<Integer>;
  static_assert(sizeof(Sum) == wideBytes(sizeof(Bits) == 1   ? DataType::Uint8
                                         : sizeof(Bits) == 4 ? DataType::Uint32
                                                             : DataType::Uint64));
  static_assert(kMaxRanks <= 16384, "IntegerMean is exact up to this count");

  void add(const Operand& source, Sum* total) const {
    if (source.wide) {
      runVectorised([in = reinterpret_cast<const Sum*>(source.address) + first_, total, count = count_] {
        for (std::size_t index = 0; index < count; ++index) total[index] = total[index] + in[index];
      });
    } else {
      runVectorised([in = reinterpret_cast<const Bits*>(source.address) + first_, total, count = count_] {
        for (std::size_t index = 0; index < count; ++index) total[index] = total[index] + Mean::term(in[index]);
      });
    }
  }

  const Folding& folding_;
  std::size_t first_ = 0;
  std::size_t count_ = 0;
  std::array<Sum, kBlockElements * sizeof(float) / sizeof(Sum)> total_;
};

void foldWide(const Folding& folding) {
  switch (folding.type) {
    case DataType::Int8:
      return MeanFold<std::int8_t>(folding).run();
    case DataType::Uint8:
      return MeanFold<std::uint8_t>(folding).run();
    case DataType::Int32:
      return MeanFold<std::int32_t>(folding).run();
    case DataType::Uint32:
      return MeanFold<std::uint32_t>(folding).run();
    case DataType::Int64:
      return MeanFold<std::int64_t>(folding).run();
    case DataType::Uint64:
      return MeanFold<std::uint64_t>(folding).run();
    case DataType::Float16:
      return WideFold<Float16>(folding).run();
    case DataType::Bfloat16:
      return WideFold<Bfloat16>(folding).run();
    case DataType::Float8E4M3:
      return WideFold<Float8E4M3>(folding).run();
    default:
      return WideFold<Float8E5M2>(folding).run();
  }
}

}  // namespace

void fold(const Folding& folding) {
  const auto isWide = [](const Operand& operand) { return operand.wide; };
  if (folding.elements == 0) return;
  if (folding.destination.wide || std::any_of(folding.sources.begin(), folding.sources.end(), isWide))
    return foldWide(folding);
  if (folding.op == ReduceOp::Copy && folding.sources[0].address == folding.destination.address) return;
  std::array<const std::byte*, kMaxRanksOnOneHost> sources;
  std::transform(folding.sources.begin(), folding.sources.end(), sources.begin(),
                 [](const Operand& source) { return source.address; });
  simd::combinerFor(folding.type, folding.op)({sources.data(), &folding.destination.address, folding.factors,
                                               folding.elements * elementBytes(folding.type),
                                               static_cast<int>(folding.sources.size()), 1, false, folding.divisor});
}

}  // namespace tutti::cluster
