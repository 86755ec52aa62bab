// When a rank that waits asks where the ranks on other hosts are.
#include "monitor/gossip.h"

#include <gtest/gtest.h>

#include "monitor/waits.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;

constexpr StallPolicy kUsualPolicy{.report = 30s, .timeout = {}};

// Rank 0's records of a job with a host for each rank.
RankControl controlAfterWaiting(int ranks, Duration waited) {
  RankControl control(
      std::make_shared<SharedMemory>(SharedMemory::createFile("gossip test", measure<ControlBlock>(ranks))), 0, ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    control.peerInfos[rank].host = rank;
    control.ranks[rank].presence = Presence::Present;
  }
  control.own().waitingSince = Clock::now() - waited;
  return control;
}

bool requestsStatus(int ranks, Duration waited, StallPolicy policy = kUsualPolicy) {
  const RankControl control = controlAfterWaiting(ranks, waited);
  return !Gossip(control, policy).takeOutgoing().empty();
}

TEST(Gossip, IsNotAskedForDuringTheOrdinaryWaitsOfALargeJob) {
  EXPECT_TRUE(requestsStatus(4, 150ms));
  EXPECT_FALSE(requestsStatus(1024, 2s));
  EXPECT_TRUE(requestsStatus(1024, 11s));
}

TEST(Gossip, IsAskedForInTimeForAReportOrATimeout) {
  EXPECT_TRUE(requestsStatus(1024, 2s, {.report = 3s, .timeout = {}}));
  EXPECT_TRUE(requestsStatus(1024, 2s, {.report = {}, .timeout = 3s}));
  EXPECT_FALSE(requestsStatus(1024, 2s, {.report = {}, .timeout = {}}));
}

TEST(Gossip, GivesTheRanksOfALargeJobLongerToAnswerBeforeTheyCountAsStopped) {
  const RankControl control = controlAfterWaiting(1024, 20s);
  const Clock::time_point before = Clock::now();
  Gossip(control, kUsualPolicy).takeOutgoing();
  EXPECT_FALSE(isStopped(control.ranks[1], before + 2s));
  EXPECT_TRUE(isStopped(control.ranks[1], Clock::now() + 4s));
}

}  // namespace
}  // namespace tutti
