#include "state/rank_control.h"

namespace tutti {

void Commons::noteEnd(std::span<const Call> calls) const {
  const std::uint64_t ticks = ticksNow();
  for (const Call& call : calls) {
    if (call.shape.isTransfer()) transferLog(rank_).noteEnd(call.number, ticks);
    if (call.shape.isCollective()) collectiveLog(rank_).noteEnd(call.number, ticks);
  }
}

std::vector<std::uint64_t> Commons::exchange(std::uint64_t word, const Interruption& interruption) const {
  std::vector<std::uint64_t> words;
  words.reserve(ranks.size());
  const std::uint64_t round = own().exchanges + 1;
  const std::unique_ptr<const Commons, void (*)(const Commons*)> exitAfterwards(
      this, [](const Commons* self) { self->exit(); });
  own().thread = threadId();
  own().inCall = kInExchange;
  own().exchanged[round % 2] = word;
  own().exchanges = round;
  const bool forming = preamble->formation == Preamble::Formation::Forming;
  for (Doorbell& bell : doorbells) bell.ring();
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

void Commons::form(const Interruption& interruption) const {
  auto outcome = Preamble::Formation::Formed;
  try {
    exchange(0, interruption);
  } catch (...) {
    report(currentError());
    outcome = Preamble::Formation::Broken;
  }
  auto undecided = Preamble::Formation::Forming;
  preamble->formation.compare_exchange_strong(undecided, outcome);
  if (preamble->formation == Preamble::Formation::Broken) throw health->failure();
}

RankSet Commons::agree(int agreement, const RankSet& proposal) const {
  histories[rank_].proposals.at(agreement) = proposal;
  int nobody = 0;
  preamble->winningProposers[agreement].compare_exchange_strong(nobody, rank_ + 1);
  return histories[preamble->winningProposers[agreement] - 1].proposals[agreement];
}

void Commons::report(const Error& error) const {
  health->report(error);
  for (Doorbell& bell : doorbells) bell.ring();
}

Error Commons::absenceOf(int rank) const {
  const Presence told = ranks[rank].presence;
  const Presence presence = told == Presence::Present && ranks[rank].finished ? Presence::Left : told;
  if (presence == Presence::Left) ranks[rank].missed = true;
  const char* circumstance = presence >= Presence::Died ? "" : " while the others still needed it";
  const bool oneHost =
      std::all_of(places.begin(), places.end(), [&](const Place& place) { return place.host == places[0].host; });
  return {Status::RemoteError, text("rank {} (process {}{}) {}{}", rank, places[rank].pid,
                                    oneHost ? "" : " on " + places[rank].hostLabel(), nameOf(presence), circumstance)};
}

}  // namespace tutti
