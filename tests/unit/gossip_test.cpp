// When a rank that waits asks where the ranks on other hosts are.
#include "monitor/gossip.h"

#include <gtest/gtest.h>

#include "monitor/waits.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;

constexpr StallPolicy kUsualPolicy{.report = 30s, .timeout = {}};

// Rank 0's records of a job with a host for each rank.
Commons commonsAfterWaiting(int ranks, Duration waited) {
  Commons commons(std::make_shared<SharedMemory>(SharedMemory::createFile("news test", measure<Records>(ranks))), 0,
                  ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    commons.places[rank].host = rank;
    commons.ranks[rank].presence = Presence::Present;
  }
  commons.own().waitingSince = Clock::now() - waited;
  return commons;
}

bool inquires(int ranks, Duration waited, StallPolicy policy = kUsualPolicy) {
  const Commons commons = commonsAfterWaiting(ranks, waited);
  return !News(commons, policy).gather().empty();
}

TEST(News, IsNotAskedForDuringTheOrdinaryWaitsOfALargeJob) {
  EXPECT_TRUE(inquires(4, 150ms));
  EXPECT_FALSE(inquires(1024, 2s));
  EXPECT_TRUE(inquires(1024, 11s));
}

TEST(News, IsAskedForInTimeForAReportOrATimeout) {
  EXPECT_TRUE(inquires(1024, 2s, {.report = 3s, .timeout = {}}));
  EXPECT_TRUE(inquires(1024, 2s, {.report = {}, .timeout = 3s}));
  EXPECT_FALSE(inquires(1024, 2s, {.report = {}, .timeout = {}}));
}

TEST(News, GivesTheRanksOfALargeJobLongerToAnswerBeforeTheyCountAsStopped) {
  const Commons commons = commonsAfterWaiting(1024, 20s);
  const Clock::time_point before = Clock::now();
  News(commons, kUsualPolicy).gather();
  EXPECT_FALSE(isStopped(commons.ranks[1], before + 2s));
  EXPECT_TRUE(isStopped(commons.ranks[1], Clock::now() + 4s));
}

}  // namespace
}  // namespace tutti
