#include "monitor/final_calls.h"

namespace tutti {
namespace {

Error skippedBy(const RankControl& control, int rank, std::string_view what) {
  return {Status::RemoteError, text("{}: {}", control.absenceOf(rank).what(), what)};
}

Error skippedCollective(const RankControl& control, int rank, int caller) {
  const std::uint64_t made = control.ranks[caller].collectives;
  return skippedBy(control, rank,
                   text("it made {} collectives, but rank {} went on to {}", control.ranks[rank].collectives.load(),
                        caller, describeNumbered(made, control.lastCollectiveOf(caller))));
}

Error unreceivedSend(const RankControl& control, int receiver, std::uint64_t receives, int sender,
                     std::uint64_t sends) {
  return skippedBy(control, receiver, text("it received {} of the {} sends of rank {}", receives, sends, sender));
}

// A rank that aborted or revoked has given up on its calls, so it is no error if they went unanswered.
bool expectsAnswers(const RankRecord& record) {
  const Presence presence = record.presence;
  return presence == Presence::Present || presence == Presence::Left;
}

std::optional<Error> compareCollectives(const RankControl& control, int peer) {
  const RankRecord& own = control.own();
  const RankRecord& theirs = control.ranks[peer];
  if (own.collectives > theirs.collectives) return skippedCollective(control, peer, control.rank());
  if (own.collectives < theirs.collectives) {
    return expectsAnswers(theirs) ? std::optional(skippedCollective(control, control.rank(), peer)) : std::nullopt;
  }
  if (own.digest == theirs.digest) return std::nullopt;
  const Shape ourLast = control.lastCollectiveOf(control.rank());
  const Shape theirLast = control.lastCollectiveOf(peer);
  if (ourLast != theirLast) return mismatch(own.collectives, control.rank(), ourLast, peer, theirLast);
  return Error(Status::InvalidUsage, text("rank {} and rank {} called different collectives before collective {}",
                                          control.rank(), peer, own.collectives.load()));
}

std::optional<Error> compareTransfers(const RankControl& control, int peer) {
  const RankRecord& own = control.own();
  const RankRecord& theirs = control.ranks[peer];
  if (own.transfers + theirs.transfers == 0 || own.capturedGraphs || theirs.capturedGraphs) return std::nullopt;
  const TransferCounts& ours = control.transfers(control.rank(), peer);
  const TransferCounts& others = control.finalTransfers(peer, control.rank());
  if (ours.sends > others.receives) return unreceivedSend(control, peer, others.receives, control.rank(), ours.sends);
  if (others.sends > ours.receives && expectsAnswers(theirs)) {
    return unreceivedSend(control, control.rank(), ours.receives, peer, others.sends);
  }
  return std::nullopt;
}

}  // namespace

bool isUnconfirmedBy(const RankControl& control, int peer) {
  const int rank = control.rank();
  // One thread may finish the ranks of a process in turn, and would then wait in vain.
  if (control.peerInfos[peer].process == control.peerInfos[rank].process) return false;
  if (control.hasFinalCounts(peer) || control.ranks[peer].presence > Presence::Present) return false;
  // Most collectives complete only once every rank has made them, and so all earlier ones too.
  const bool mayHaveEndedEarly = control.lastCollectiveOf(rank).mayEndEarly();
  const std::uint64_t sends = control.own().transfers == 0 ? 0 : control.transfers(rank, peer).sends.load();
  if (control.isRemote(peer)) return mayHaveEndedEarly || sends != 0;
  return control.own().collectives > control.ranks[peer].collectives ||
         (sends != 0 && sends > control.transfers(peer, rank).receives);
}

std::optional<Error> findUnmatchedCall(const RankControl& control) {
  for (int peer = 0; peer < control.rankCount(); ++peer) {
    if (peer == control.rank() || !control.hasFinalCounts(peer)) continue;
    if (control.ranks[peer].presence >= Presence::Died) return control.absenceOf(peer);
    if (std::optional<Error> found = compareCollectives(control, peer)) return found;
    if (std::optional<Error> found = compareTransfers(control, peer)) return found;
  }
  return std::nullopt;
}

}  // namespace tutti
