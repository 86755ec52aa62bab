#include "monitor/quorum.h"

#include "monitor/waits.h"

namespace tutti {

void checkQuorum(const ControlBlock& block, const RankSet& excluded) {
  const Clock::time_point now = Clock::now();
  // A program with a timeout of its own can shrink before Tutti has given a silent link up.
  const auto isSilent = [&](int rank) {
    const RankRecord& record = block.ranks[rank];
    return block.isRemote(rank) && (record.presence == Presence::Lost || isStopped(record, now));
  };
  // A rank that only refused a connection may have left for a communicator of the other side.
  const auto vanished = [&](int rank) { return block.isRemote(rank) && block.ranks[rank].leftUnannounced; };
  std::vector<int> members;
  std::vector<int> outOfReach;
  for (int rank = 0; rank < block.rankCount(); ++rank) {
    if (!excluded[rank]) members.push_back(rank);
    if (excluded[rank] && (isSilent(rank) || vanished(rank))) outOfReach.push_back(rank);
  }
  if (std::ranges::none_of(outOfReach, isSilent)) return;
  if (members.size() > outOfReach.size() || (members.size() == outOfReach.size() && members[0] < outOfReach[0])) return;
  fail(Status::RemoteError,
       "this side of a network partition has no majority: it has {}, but {} may be alive and carry on as the job. If "
       "they "
       "are known to have ended, call tuttiCommAllowMinority or set TUTTI_ALLOW_MINORITY=1",
       nameRanks(members), nameRanks(outOfReach));
}

}  // namespace tutti
