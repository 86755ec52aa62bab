#include "state/rank_control.h"

#include "base/scope_exit.h"

namespace tutti {

void RankControl::noteEnd(std::span<const Call> calls) const {
  const std::uint64_t ticks = ticksNow();
  for (const Call& call : calls) {
    if (call.shape.isTransfer()) transferLog(rank_).noteEnd(call.number, ticks);
    if (call.shape.isCollective()) collectiveLog(rank_).noteEnd(call.number, ticks);
  }
}

std::vector<std::uint64_t> RankControl::exchange(std::uint64_t word, const Interruption& interruption) const {
  std::vector<std::uint64_t> words;
  words.reserve(ranks.size());
  const std::uint64_t round = own().exchanges + 1;
  const ScopeExit exitAfterwards([this] { exit(); });
  own().thread = threadId();
  own().inCall = kInExchange;
  own().exchanged[round % 2] = word;
  own().exchanges = round;
  const bool forming = header->formation == ControlHeader::Formation::Forming;
  for (Doorbell& bell : doorbells) bell.notify();
  if (!forming) publish_();

  Waiter waiter(doorbells[rank_], true);
  for (int rank = 0; rank < rankCount(); ++rank) {
    if (forming && isRemote(rank)) continue;
    for (const RankRecord& theirs = ranks[rank];; waiter.pause(std::chrono::milliseconds(10))) {
      const bool gone = isGone(theirs.presence);
      if (theirs.exchanges >= round) break;
      interruption();
      if (gone) throw absenceOf(rank);
    }
    words.push_back(ranks[rank].exchanged[round % 2]);
    if (ranks[rank].exchanges > round + 1) throw absenceOf(rank);
  }
  return words;
}

void RankControl::form(const Interruption& interruption) const {
  auto outcome = ControlHeader::Formation::Formed;
  try {
    exchange(0, interruption);
  } catch (...) {
    report(currentError());
    outcome = ControlHeader::Formation::Broken;
  }
  auto undecided = ControlHeader::Formation::Forming;
  header->formation.compare_exchange_strong(undecided, outcome);
  if (header->formation == ControlHeader::Formation::Broken) throw health->failure();
}

RankSet RankControl::agree(int agreement, const RankSet& proposal) const {
  histories[rank_].proposals.at(agreement) = proposal;
  int nobody = 0;
  header->winningProposers[agreement].compare_exchange_strong(nobody, rank_ + 1);
  return histories[header->winningProposers[agreement] - 1].proposals[agreement];
}

bool RankControl::await(const std::function<bool()>& done, Clock::time_point deadline) const {
  for (Waiter waiter(doorbells[rank_], true); !done(); waiter.pause(std::chrono::milliseconds(1))) {
    if (Clock::now() >= deadline) return false;
  }
  return true;
}

void RankControl::report(const Error& error) const {
  health->report(error);
  for (Doorbell& bell : doorbells) bell.notify();
}

Error RankControl::absenceOf(int rank) const {
  const Presence told = ranks[rank].presence;
  const Presence presence = told == Presence::Present && ranks[rank].finished ? Presence::Left : told;
  if (presence == Presence::Left) ranks[rank].missed = true;
  const char* circumstance = presence >= Presence::Died ? "" : " while the others still needed it";
  const bool oneHost = std::all_of(peerInfos.begin(), peerInfos.end(),
                                   [&](const PeerInfo& peerInfo) { return peerInfo.host == peerInfos[0].host; });
  return Error::namingRank(Status::RemoteError,
                           text("rank {} (process {}{}) {}{}", rank, peerInfos[rank].pid,
                                oneHost ? "" : " on " + peerInfos[rank].hostLabel(), nameOf(presence), circumstance));
}

}  // namespace tutti
