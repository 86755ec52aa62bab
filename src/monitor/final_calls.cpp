#include "monitor/final_calls.h"

namespace tutti {
namespace {

Error skippedBy(const Commons& commons, int rank, std::string_view what) {
  return {Status::RemoteError, text("{}: {}", commons.absenceOf(rank).what(), what)};
}

Error skippedCollective(const Commons& commons, int rank, int caller) {
  const std::uint64_t made = commons.ranks[caller].collectives;
  return skippedBy(commons, rank,
                   text("it made {} collectives, but rank {} went on to {}", commons.ranks[rank].collectives.load(),
                        caller, describeNumbered(made, commons.lastCollectiveOf(caller))));
}

Error unreceivedSend(const Commons& commons, int receiver, std::uint64_t receives, int sender, std::uint64_t sends) {
  return skippedBy(commons, receiver, text("it received {} of the {} sends of rank {}", receives, sends, sender));
}

// A rank that aborted or revoked has given up on its calls, so it is no error if they went unanswered.
bool standsByItsCalls(const RankRecord& record) {
  const Presence presence = record.presence;
  return presence == Presence::Present || presence == Presence::Left;
}

std::optional<Error> compareCollectives(const Commons& commons, int peer) {
  const RankRecord& own = commons.own();
  const RankRecord& theirs = commons.ranks[peer];
  if (own.collectives > theirs.collectives) return skippedCollective(commons, peer, commons.rank());
  if (own.collectives < theirs.collectives) {
    return standsByItsCalls(theirs) ? std::optional(skippedCollective(commons, commons.rank(), peer)) : std::nullopt;
  }
  if (own.digest == theirs.digest) return std::nullopt;
  const Shape ourLast = commons.lastCollectiveOf(commons.rank());
  const Shape theirLast = commons.lastCollectiveOf(peer);
  if (ourLast != theirLast) return mismatch(own.collectives, commons.rank(), ourLast, peer, theirLast);
  return Error(Status::InvalidUsage, text("rank {} and rank {} called different collectives before collective {}",
                                          commons.rank(), peer, own.collectives.load()));
}

std::optional<Error> compareTransfers(const Commons& commons, int peer) {
  const RankRecord& own = commons.own();
  const RankRecord& theirs = commons.ranks[peer];
  if (own.transfers + theirs.transfers == 0 || own.capturedGraphs || theirs.capturedGraphs) return std::nullopt;
  const TransferCounts& ours = commons.transfers(commons.rank(), peer);
  const TransferCounts& others = commons.finalTransfers(peer, commons.rank());
  if (ours.sends > others.receives) return unreceivedSend(commons, peer, others.receives, commons.rank(), ours.sends);
  if (others.sends > ours.receives && standsByItsCalls(theirs)) {
    return unreceivedSend(commons, commons.rank(), ours.receives, peer, others.sends);
  }
  return std::nullopt;
}

}  // namespace

bool isUnconfirmedBy(const Commons& commons, int peer) {
  const int rank = commons.rank();
  // One thread may finish the ranks of a process in turn, and would then wait in vain.
  if (commons.places[peer].process == commons.places[rank].process) return false;
  if (commons.hasFinalCounts(peer) || commons.ranks[peer].presence > Presence::Present) return false;
  // A collective with no root completes only once every rank has made it, and so all earlier ones too.
  const bool endsWithRoot = commons.lastCollectiveOf(rank).hasRoot();
  const std::uint64_t sends = commons.own().transfers == 0 ? 0 : commons.transfers(rank, peer).sends.load();
  if (commons.isRemote(peer)) return endsWithRoot || sends != 0;
  return commons.own().collectives > commons.ranks[peer].collectives ||
         (sends != 0 && sends > commons.transfers(peer, rank).receives);
}

std::optional<Error> findUnmatchedCall(const Commons& commons) {
  for (int peer = 0; peer < commons.rankCount(); ++peer) {
    if (peer == commons.rank() || !commons.hasFinalCounts(peer)) continue;
    if (commons.ranks[peer].presence >= Presence::Died) return commons.absenceOf(peer);
    if (std::optional<Error> found = compareCollectives(commons, peer)) return found;
    if (std::optional<Error> found = compareTransfers(commons, peer)) return found;
  }
  return std::nullopt;
}

}  // namespace tutti
