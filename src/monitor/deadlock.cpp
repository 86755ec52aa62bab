#include "monitor/deadlock.h"

#include <algorithm>
#include <map>

namespace tutti {
namespace {

// Tells a blocking CPU call from the rank's other calls. Zero if it is not waiting in one.
std::uint64_t blockingCallOf(const ControlBlock& block, int rank) {
  const RankRecord& record = block.ranks[rank];
  if (block.isRemote(rank) || block.peerInfos[rank].onGpu || record.presence != Presence::Present) return 0;
  const CallKinds kinds = record.inCall;
  const bool blocks = kinds != 0 && (kinds & ~(kInCollective | kInTransfer)) == 0;
  if (!blocks || record.waitingSince.load() == Clock::time_point()) return 0;
  return record.collectives + record.transfers;
}

// The call of `rank` that cannot end until `peer` makes another. A send is never one: it may fit in a buffer.
std::optional<std::string> callBlockedBy(const ControlBlock& block, int rank, int peer) {
  const RankRecord& record = block.ranks[rank];
  if (const std::uint64_t number = record.collectives; number > block.ranks[peer].collectives) {
    const std::optional<LoggedCall> call = block.collectiveLog(rank).read(number);
    if (call && call->shape.bytes != 0 && sourcesOf(call->shape, rank, block.rankCount()).contains(peer)) {
      return describeNumbered(number, call->shape);
    }
  }
  if (block.transfers(rank, peer).receives <= block.transfers(peer, rank).sends) return std::nullopt;
  for (std::uint64_t number = record.transfers; const auto call = block.transferLog(rank).read(number); --number) {
    if (call->shape.collective != Collective::Recv || call->shape.peer != peer) continue;
    return call->shape.bytes != 0 ? std::optional(describeNumbered(number, call->shape)) : std::nullopt;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Error> findDeadlock(const ControlBlock& block, int rank) {
  std::map<int, std::uint64_t> blocked;
  for (int other = 0; other < block.rankCount(); ++other) {
    if (const std::uint64_t call = blockingCallOf(block, other)) blocked.emplace(other, call);
  }
  // Collectives alone form no cycle, because they wait only for ranks that have made fewer.
  const auto transfers = [&](const auto& entry) { return (block.ranks[entry.first].inCall & kInTransfer) != 0; };
  if (!blocked.contains(rank) || std::none_of(blocked.begin(), blocked.end(), transfers)) return std::nullopt;

  struct Hold {
    int waiter;
    std::string call;
  };
  std::map<int, Hold> heldUpBy;
  std::vector<int> reached = {rank};
  for (std::size_t next = 0; next < reached.size() && !heldUpBy.contains(rank); ++next) {
    const int waiter = reached[next];
    for (const auto& [peer, unused] : blocked) {
      if (peer == waiter || heldUpBy.contains(peer)) continue;
      if (std::optional<std::string> call = callBlockedBy(block, waiter, peer)) {
        heldUpBy.emplace(peer, Hold{waiter, *std::move(call)});
        reached.push_back(peer);
      }
    }
  }
  if (!heldUpBy.contains(rank)) return std::nullopt;

  std::string account;
  int awaited = rank;
  do {
    const auto& [waiter, call] = heldUpBy.at(awaited);
    // The ranks' records were not all read at one instant.
    if (blockingCallOf(block, waiter) != blocked.at(waiter)) return std::nullopt;
    account = text("; rank {} waits for rank {} in {}{}", waiter, awaited, call, account);
    awaited = waiter;
  } while (awaited != rank);
  return Error(Status::InvalidUsage, "the order of the ranks' calls is a deadlock" + account);
}

}  // namespace tutti
