#include "cpu/non_temporal_tuner.h"

#include <gtest/gtest.h>

#include <array>

namespace tutti::cpu {
namespace {

// Gives the share of the writes that were streamed.
double writeAt(NonTemporalTuner& choice, int writes, float cachedCost, float streamedCost) {
  int streamed = 0;
  for (int write = 0; write < writes; ++write) {
    streamed += choice.isNonTemporal() ? 1 : 0;
    choice.wantsCost(1) ? choice.noteCost(choice.isNonTemporal() ? streamedCost : cachedCost) : choice.noteWrite();
  }
  return static_cast<double>(streamed) / writes;
}

TEST(NonTemporalTuner, FollowsAPeerThatMovesAwayAndBack) {
  NonTemporalTuner choice(1.5);
  EXPECT_LT(writeAt(choice, 10'000, 1, 1.2), 0.02);
  EXPECT_GT(writeAt(choice, 200, 4, 1.2), 0.8);
  EXPECT_GT(writeAt(choice, 10'000, 4, 1.2), 0.98);
  writeAt(choice, 1'100, 1, 1.2);
  EXPECT_LT(writeAt(choice, 10'000, 1, 1.2), 0.02);
}

// A place that was last streamed to is slow to write through the cache, whoever reads it.
TEST(NonTemporalTuner, TimesOnlyPlacesThatTheTrialHasWrittenBefore) {
  constexpr std::uint32_t kCells = 8;
  std::array<bool, std::size_t{kCells} * kLinkDepth> isInMemory{};
  isInMemory.fill(true);
  NonTemporalTuner choice(1.5);
  int streamed = 0;
  for (std::size_t write = 0; write < 20'000; ++write) {
    const bool wasInMemory = std::exchange(isInMemory[write % isInMemory.size()], choice.isNonTemporal());
    streamed += choice.isNonTemporal() ? 1 : 0;
    const float cost = !choice.isNonTemporal() && wasInMemory ? 4 : 1;
    choice.wantsCost(kCells) ? choice.noteCost(cost) : choice.noteWrite();
  }
  EXPECT_LT(streamed, 1'000);
}

TEST(NonTemporalTuner, SoonDoubtsATrialThatMetPageFaults) {
  NonTemporalTuner choice(1.5);
  writeAt(choice, 16, 4, 50);
  EXPECT_GT(writeAt(choice, 100, 4, 1), 0.5);
}

}  // namespace
}  // namespace tutti::cpu
