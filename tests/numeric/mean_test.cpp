// The division of an integer average, for every rank count that a communicator can have.
#include "numeric/mean.h"

#include <gtest/gtest.h>

#include <limits>
#include <random>

namespace tutti::test {
namespace {

constexpr int kMostTerms = 16384;

template <class Integer>
class IntegerMeans : public testing::Test {};

using Integers = testing::Types<std::int8_t, std::uint8_t, std::int32_t, std::uint32_t, std::int64_t, std::uint64_t>;
TYPED_TEST_SUITE(IntegerMeans, Integers, );

// All terms but the last are equal. A last one beside them gives the remainders that come nearest to rounding wrongly.
TYPED_TEST(IntegerMeans, AreExactForEveryCount) {
  using Integer = TypeParam;
  using Mean = IntegerMean<Integer>;
  using Bits = std::make_unsigned_t<Integer>;
  __extension__ using Wide = __int128;
  constexpr auto kLeast = static_cast<Bits>(std::numeric_limits<Integer>::min());
  constexpr auto kMost = static_cast<Bits>(std::numeric_limits<Integer>::max());
  std::mt19937_64 random(1);
  const auto any = [&] { return static_cast<Bits>(random()); };
  for (const Bits usual : {Bits{0}, Bits{1}, static_cast<Bits>(-1), kLeast, kMost, Bits(kMost - 1), any(), any()}) {
    typename Mean::Sum sum{};
    for (int count = 1; count <= kMostTerms; ++count, sum = sum + Mean::term(usual)) {
      for (const Bits last : {usual, Bits(usual - 1), Bits(usual + 1), any()}) {
        const Wide exact = Wide{static_cast<Integer>(usual)} * (count - 1) + static_cast<Integer>(last);
        ASSERT_EQ(Mean(count).of(sum + Mean::term(last)), static_cast<Bits>(exact / count))
            << count - 1 << " times " << +usual << ", and " << +last;
      }
    }
  }
}

}  // namespace
}  // namespace tutti::test
