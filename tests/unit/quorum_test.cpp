// Which side of a network partition may go on.
#include "monitor/quorum.h"

#include <gtest/gtest.h>

#include "state/rank_control.h"

namespace tutti {
namespace {

// One letter for each rank, as one side sees it: m is a member, d has died, l has left, u is unreachable, v only
// refused a connection, and w left after it had won the partition.
bool mayGoOn(std::string_view view) {
  const int ranks = static_cast<int>(view.size());
  const RankControl control(
      std::make_shared<SharedMemory>(SharedMemory::createFile("quorum test", measure<ControlBlock>(ranks))), 0, ranks);
  RankSet excluded;
  std::vector<int> members;
  for (int rank = 0; rank < ranks; ++rank) {
    const char state = view[rank];
    control.peerInfos[rank].host = state == 'm' ? 0 : 1;
    control.ranks[rank].presence = state == 'm'   ? Presence::Present
                                   : state == 'd' ? Presence::Died
                                   : state == 'u' ? Presence::Lost
                                                  : Presence::Left;
    control.ranks[rank].leftUnannounced = state == 'v';
    control.ranks[rank].shrankPartition = state == 'w';
    excluded[rank] = state != 'm';
    if (state == 'm') members.push_back(rank);
  }
  try {
    checkMajority(members, findOtherSide(control, excluded));
  } catch (const Error&) {
    return false;
  }
  return true;
}

TEST(Quorum, IsAMajorityOrHalfWithTheLowestRank) {
  EXPECT_TRUE(mayGoOn("umm"));
  EXPECT_FALSE(mayGoOn("muu"));
  EXPECT_TRUE(mayGoOn("muum"));
  EXPECT_FALSE(mayGoOn("ummu"));
}

TEST(Quorum, LeavesOutRanksThatAreKnownToBeGone) {
  EXPECT_TRUE(mayGoOn("dddm"));
  EXPECT_TRUE(mayGoOn("dlvm"));
  EXPECT_TRUE(mayGoOn("ddlmu"));
  EXPECT_FALSE(mayGoOn("mvu"));
  EXPECT_FALSE(mayGoOn("wm"));
}

// Each rank is on either side, and alive, or dead and known to be so by its own side or by both.
TEST(Quorum, IsNeverHeldByBothSides) {
  constexpr std::array<std::string_view, 5> kViews = {"mu", "um", "du", "ud", "dd"};
  for (std::size_t placement = 0; placement < std::size_t{5} * 5 * 5 * 5 * 5; ++placement) {
    std::array<std::string, 2> sides;
    for (std::size_t rest = placement; sides[0].size() < 5; rest /= kViews.size()) {
      for (const std::size_t side : {0, 1}) sides[side] += kViews[rest % kViews.size()][side];
    }
    if (sides[0].find('m') == std::string::npos || sides[1].find('m') == std::string::npos) continue;
    EXPECT_FALSE(mayGoOn(sides[0]) && mayGoOn(sides[1])) << sides[0] << " and " << sides[1];
  }
}

TEST(Presence, NeverComesBackOnceGone) {
  RankRecord record{};
  record.setPresence(Presence::Present);
  record.setPresence(Presence::Died);
  record.setPresence(Presence::Present);
  record.setPresence(Presence::Left);
  EXPECT_EQ(record.presence, Presence::Died);
}

}  // namespace
}  // namespace tutti
