// The scalar conversions against the oracle.
#include "numeric/formats.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <bit>
#include <cstdint>
#include <limits>

#include "oracle.h"

namespace tutti::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr std::uint32_t kFloatSign = 0x80000000;

// Known values, which also show that the conversions are constant expressions.
static_assert(widen(Float16{0x7bff}) == 65504.0F && widen(Float16{1}) == 0x1p-24F);
static_assert(widen(Bfloat16{0xbf80}) == -1.0F);
static_assert(widen(Float8E4M3{0x7e}) == 448.0F && widen(Float8E4M3{1}) == 0x1p-9F);
static_assert(widen(Float8E5M2{0x7b}) == 57344.0F && widen(Float8E5M2{1}) == 0x1p-16F);
static_assert(narrow<Float16>(65519.0F).bits == 0x7bff && narrow<Float16>(65520.0F).bits == 0x7c00);
static_assert(narrow<Bfloat16>(257.0F).bits == 0x4380 && narrow<Bfloat16>(259.0F).bits == 0x4382);
static_assert(narrow<Float8E4M3>(-kInfinity).bits == 0xfe);
static_assert(narrow<Float8E5M2>(1e30F).bits == 0x7b && narrow<Float8E5M2>(kInfinity).bits == 0x7c);

template <class F>
[[gnu::always_inline]] inline std::uint32_t countWrong(std::uint32_t first, std::uint32_t count, std::uint32_t code) {
  std::uint32_t wrong = 0;
  for (std::uint32_t i = 0; i < count; ++i) wrong += narrow<F>(std::bit_cast<float>(first + i)).bits != code ? 1 : 0;
  return wrong;
}

#if defined(__x86_64__)
template <class F>
[[gnu::target("avx2")]] std::uint32_t countWrongWithAvx2(std::uint32_t first, std::uint32_t count, std::uint32_t code) {
  return countWrong<F>(first, count, code);
}
#endif

// How many of `count` consecutive floats do not narrow to `code`.
template <class F>
std::uint32_t countWrongQuickly(std::uint32_t first, std::uint32_t count, std::uint32_t code) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return countWrongWithAvx2<F>(first, count, code);
#endif
  return countWrong<F>(first, count, code);
}

template <class F>
class Formats : public testing::Test {
 protected:
  static constexpr Oracle kOracle = oracleFor(F{});

  // Checks up to `reach` floats from each end of every rounding range, with both signs.
  static void checkNarrowing(std::uint32_t reach) {
    auto ranges = kOracle.roundingRanges();
    const std::uint32_t nan = kOracle.sign() - 1;
    ranges.push_back({ranges.back().last + 1, kFloatSign - 1, nan});
    for (const auto& [first, last, code] : ranges) {
      const std::uint32_t size = last - first + 1;
      const std::uint32_t head = std::min(size, reach);
      const std::uint32_t tail = std::min(size - head, reach);
      for (const std::uint32_t sign : {0U, kFloatSign}) {
        const std::uint32_t expected = sign != 0 && code != nan ? code | kOracle.sign() : code;
        ASSERT_EQ(countWrongQuickly<F>(sign | first, head, expected) +
                      countWrongQuickly<F>(sign + last + 1 - tail, tail, expected),
                  0U)
            << std::hex << "floats " << (sign | first) << " to " << (sign | last) << " should give " << expected;
      }
    }
  }
};

using NarrowFloats = testing::Types<Float16, Bfloat16, Float8E4M3, Float8E5M2>;
TYPED_TEST_SUITE(Formats, NarrowFloats);

TYPED_TEST(Formats, WidensEveryEncoding) {
  for (std::uint32_t code = 0; code < 2 * this->kOracle.sign(); ++code) {
    ASSERT_PRED2(sameValue, widen(fromCode<TypeParam>(code)), this->kOracle.valueOf(code)) << std::hex << code;
  }
}

TYPED_TEST(Formats, NarrowsEveryEncodingBack) {
  for (std::uint32_t code = 0; code < 2 * this->kOracle.sign(); ++code) {
    const double value = this->kOracle.valueOf(code);
    ASSERT_PRED2(sameValue, this->kOracle.valueOf(narrow<TypeParam>(static_cast<float>(value)).bits), value);
  }
}

TYPED_TEST(Formats, NarrowsAroundEveryRoundingBoundary) { this->checkNarrowing(8); }

TYPED_TEST(Formats, NarrowsEveryFloat) {
#if defined(TUTTI_TEST_EVERY_FLOAT)
  this->checkNarrowing(kFloatSign);
#else
  GTEST_SKIP() << "2^32 conversions are quick enough only in a Release build without sanitizers";
#endif
}

}  // namespace
}  // namespace tutti::test
