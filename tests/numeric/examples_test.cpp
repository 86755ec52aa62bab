// The rules of docs/numerics.md as literal results, so that the combiners and the reference cannot share a mistake.
#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <vector>

#include "reference.h"
#include "scenario.h"

namespace tutti::test {
namespace {

using enum DataType;
using enum ReduceOp;

constexpr DataType kFloatTypes[] = {Float16, Float32, Float64, Bfloat16, Float8E4M3, Float8E5M2};

// `values` has one value a rank. The buffers are long enough for both blocks and a tail.
testing::AssertionResult reducesTo(DataType type, ReduceOp op, const std::vector<double>& values, double expected,
                                   const std::vector<double>& factors = {}) {
  constexpr std::size_t kCount = 259;
  Scenario scenario{type, op, {}};
  for (const double value : values) scenario.sources.emplace_back(kCount, toElement(type, value));
  for (const double factor : factors) scenario.factors.push_back(toElement(type, factor));
  return gives(scenario, Elements(kCount, toElement(type, expected)));
}

TEST(Examples, NarrowFloatsRoundOnce) {
  for (std::size_t holder = 0; holder < 5; ++holder) {
    std::vector<double> values(5, 1);
    values[holder] = 256;
    EXPECT_TRUE(reducesTo(Bfloat16, Sum, values, 260));
  }
  EXPECT_TRUE(reducesTo(Float16, Sum, {65504, 65504, -65504}, 65504));
  EXPECT_TRUE(reducesTo(Float8E4M3, Sum, {448, 448, -448}, 448));
}

TEST(Examples, RanksAddInOrderInTheirOwnPrecision) {
  EXPECT_TRUE(reducesTo(Float32, Sum, {0x1p24, 1, 1}, 0x1p24));
  EXPECT_TRUE(reducesTo(Float32, Sum, {1, 1, 0x1p24}, 0x1p24 + 2));
  EXPECT_TRUE(reducesTo(Float64, Sum, {0x1p53, 1, 1}, 0x1p53));
  EXPECT_TRUE(reducesTo(Bfloat16, Sum, {0x1p24, 1, -0x1p24}, 0));
}

TEST(Examples, NegativeZerosSumToNegativeZero) {
  for (const DataType type : kFloatTypes) EXPECT_TRUE(reducesTo(type, Sum, {-0.0, -0.0, -0.0}, -0.0));
}

TEST(Examples, TheAverageOfEqualValuesIsThatValue) {
  for (std::size_t ranks = 1; ranks <= 50; ++ranks) {
    for (const DataType type : kFloatTypes) EXPECT_TRUE(reducesTo(type, Avg, std::vector<double>(ranks, 1), 1));
    EXPECT_TRUE(reducesTo(Float16, Avg, std::vector<double>(ranks, 65504), 65504));
  }
}

TEST(Examples, Overflow) {
  EXPECT_TRUE(reducesTo(Float16, Sum, {65504, 16}, HUGE_VAL));
  EXPECT_TRUE(reducesTo(Float8E4M3, Sum, {-448, -448}, -448));
  EXPECT_TRUE(reducesTo(Float8E5M2, Sum, {57344, 57344}, 57344));
  EXPECT_TRUE(reducesTo(Float8E5M2, Sum, {HUGE_VAL, 1}, HUGE_VAL));
}

TEST(Examples, NanLosesAndZerosAreOrdered) {
  for (const DataType type : kFloatTypes) {
    for (const ReduceOp op : {Min, Max}) {
      EXPECT_TRUE(reducesTo(type, op, {NAN, -3, NAN}, -3));
      EXPECT_TRUE(reducesTo(type, op, {NAN, NAN}, NAN));
      EXPECT_TRUE(reducesTo(type, op, {0.0, -0.0}, op == Min ? -0.0 : 0.0));
      EXPECT_TRUE(reducesTo(type, op, {-0.0, 0.0}, op == Min ? -0.0 : 0.0));
    }
  }
}

// Fused, the product's last bit would survive: the result would be 2^-24.
TEST(Examples, PreMulSumRoundsEachProduct) {
  EXPECT_TRUE(reducesTo(Float32, PreMulSum, {1 + 0x1p-11, 1 + 0x1p-12}, 0, {-1, 1 + 0x1p-12}));
}

TEST(Examples, IntegerSumsAndProductsWrap) {
  EXPECT_TRUE(reducesTo(Int8, Sum, {100, 100}, -56));
  EXPECT_TRUE(reducesTo(Int32, Prod, {65536, 32768}, -0x1p31));
}

TEST(Examples, AnIntegerAverageIsTheExactMeanTruncated) {
  EXPECT_TRUE(reducesTo(Int8, Avg, {100, 100}, 100));
  EXPECT_TRUE(reducesTo(Int8, Avg, {-128, -127}, -127));
  EXPECT_TRUE(reducesTo(Uint8, Avg, {200, 201}, 200));
  EXPECT_TRUE(reducesTo(Int32, Avg, {-3, -4}, -3));
  EXPECT_TRUE(reducesTo(Int32, Avg, {-1, 0}, 0));
  EXPECT_TRUE(reducesTo(Uint32, Avg, {4e9, 3e9}, 3.5e9));
  EXPECT_TRUE(reducesTo(Int64, Avg, {-0x1p63, -0x1p63, -0x1p62, -0x1p62}, -0x1.8p62));
}

}  // namespace
}  // namespace tutti::test
