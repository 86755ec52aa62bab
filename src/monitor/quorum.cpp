#include "monitor/quorum.h"

#include "base/timeouts.h"

namespace tutti {

std::vector<int> findOtherSide(const RankControl& control, const RankSet& excluded) {
  std::vector<int> ranks;
  for (int rank = 0; rank < control.rankCount(); ++rank) {
    if (excluded[rank] && control.isRemote(rank)) ranks.push_back(rank);
  }
  const Clock::time_point askedAt = Clock::now();
  const auto owesAnswer = [&](int rank) {
    return !isGone(control.ranks[rank].presence) && control.ranks[rank].mirroredAt.load() < askedAt;
  };
  control.own().wantsStatus = std::ranges::any_of(ranks, owesAnswer);
  control.publish();
  control.await([&] { return std::ranges::none_of(ranks, owesAnswer); },
                askedAt + timeouts::quorumAnswer(control.rankCount()));
  control.own().wantsStatus = false;

  const auto isOutOfReach = [&](int rank) {
    const RankRecord& record = control.ranks[rank];
    return record.presence == Presence::Lost || owesAnswer(rank) ||
           (record.shrankPartition && record.presence != Presence::Died);
  };
  if (std::ranges::none_of(ranks, isOutOfReach)) return {};
  // There is a partition, so a rank that only refused a connection may have left for the other side's communicator.
  std::erase_if(ranks, [&](int rank) { return !isOutOfReach(rank) && !control.ranks[rank].leftUnannounced; });
  return ranks;
}

void checkMajority(const std::vector<int>& members, const std::vector<int>& otherSide) {
  if (members.size() > otherSide.size() || (members.size() == otherSide.size() && members[0] < otherSide[0])) return;
  fail(Status::RemoteError,
       "this side of a network partition has no majority: it has {}, but {} may be alive and carry on as the job. "
       "If they are known to have ended, call tuttiCommAllowMinority or set TUTTI_ALLOW_MINORITY=1",
       nameRanks(members), nameRanks(otherSide));
}

}  // namespace tutti
