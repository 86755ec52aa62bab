// The start of a communicator's shared memory: what its ranks tell each other, and onlookers, apart from data.
#pragma once

#include <bitset>

#include "base/bump_allocator.h"
#include "base/health.h"
#include "base/waiting.h"
#include "net/connection_manager.h"
#include "plan/layout.h"
#include "state/call_log.h"
#include "state/presence.h"

namespace tutti {

inline constexpr const char* kControlBlockFileName = "tutti";

using RankSet = std::bitset<kMaxRanks>;
inline constexpr int kMostAgreements = 16;

struct ControlHeader {
  enum class Formation : std::uint32_t { Forming, Formed, Broken };

  std::atomic<std::uint32_t> protocol;  // First in every version, and written once the rest is there.
  int ranks;
  std::uint64_t name;
  std::uint64_t host;  // That holds this memory.
  std::uint64_t bornTicks;
  Clock::time_point born;
  std::atomic<Formation> formation;
  std::atomic<bool> stagesThroughHost;
  std::array<std::atomic<int>, kMostAgreements> winningProposers;  // One more than the rank.
};

// What a rank on another host last said that it waits for.
struct WaitSummary {
  std::array<char, 112> what;
  std::array<std::int16_t, 7> awaited;
  std::uint8_t awaitedCount;
  std::uint8_t needsTheirCalls;
};

// A plain value in shared memory, kept as atomic words. A load that races with a store may mix the two values.
template <class T>
class SharedValue {
 public:
  void store(const T& value) {
    const auto words = std::bit_cast<Words>(value);
    std::copy(words.begin(), words.end(), words_.begin());
  }
  T load() const {
    Words words{};
    std::copy(words_.begin(), words_.end(), words.begin());
    return std::bit_cast<T>(words);
  }

 private:
  using Words = std::array<std::uint64_t, sizeof(T) / sizeof(std::uint64_t)>;
  std::array<std::atomic<std::uint64_t>, std::tuple_size_v<Words>> words_;
};

// The record of a rank on another host is a mirror.
struct alignas(kFalseSharingBytes) RankRecord {
  // A writer can be stopped at any point, and then store news that is long out of date. So a rank that is gone stays
  // so.
  void setPresence(Presence next) {
    for (Presence now = presence; !isGone(now) && !presence.compare_exchange_weak(now, next);) {
    }
  }

  // The calling thread's.
  std::atomic<CallKinds> inCall;
  std::atomic<int> thread;
  std::atomic<std::uint64_t> collectives;
  std::atomic<std::uint64_t> transfers;
  std::atomic<std::uint64_t> digest;  // Of the shapes of all its collectives, in order.
  std::atomic<std::uint64_t> polls;   // How often the thread has tried to advance a call.
  std::atomic<std::uint64_t> moves;   // How often that moved data.
  std::atomic<std::uint64_t> exchanges;
  std::array<std::atomic<std::uint64_t>, 2> exchanged;  // By parity: a rank may be one exchange ahead of its readers.

  // The control thread's.
  alignas(kFalseSharingBytes) std::atomic<Clock::time_point> heartbeat;
  std::atomic<Clock::time_point> waitingSince;  // The epoch if it is not waiting.
  std::atomic<bool> stuck;                      // Its thread is inside a call, but has stopped polling.
  std::atomic<CallKinds> streamWaitsIn;
  std::atomic<int> signaller;                     // Whose signal it waits for, or -1.
  std::atomic<std::uint64_t> streamPeers;         // A bit for each rank in those calls.
  std::atomic<std::uint64_t> streamTransfer;      // The first among them.
  std::atomic<std::uint64_t> collectivesReached;  // By its stream, if that is less than all.

  // Anyone's.
  std::atomic<Presence> presence;
  std::atomic<bool> finished;         // It will make no more calls, so its counts are final.
  std::atomic<bool> capturedGraphs;   // So its counts of transfers say nothing of how many ran. Set before `finished`.
  std::atomic<bool> wantsStatus;      // It is waiting for every rank on another host to report afresh.
  std::atomic<bool> shrankPartition;  // It has shrunk the communicator without ranks that it could not reach.
  std::atomic<bool> leftUnannounced;  // So that nobody knows whether its stream had finished.
  std::atomic<bool> missed;           // It left while others needed it.
  std::atomic<bool> givenUp;          // It lives, but some other host takes it for gone.

  // A mirror's.
  std::atomic<bool> mirroring;
  std::atomic<std::uint32_t> mirroredVersion;
  std::atomic<std::uint32_t> mirroredInquiry;
  std::atomic<Clock::time_point> mirroredAt;
  SharedValue<WaitSummary> mirroredWait;
  SharedValue<Shape> mirroredLastCollective;  // Once it has finished.
};

inline constexpr std::uint64_t kTransfersKept = 256;
inline constexpr std::uint64_t kCollectivesKept = 2048;  // More than a GPU rank can run ahead.

// Never mirrored: for a rank on another host it stays untouched, and takes no memory.
struct alignas(kFalseSharingBytes) RankHistory {
  CallRing<kTransfersKept> transfers;
  CallRing<kCollectivesKept> collectives;
  std::array<RankSet, kMostAgreements> proposals;
};

struct TransferCounts {
  std::atomic<std::uint64_t> sends;
  std::atomic<std::uint64_t> receives;
};

struct ControlBlock {
  ControlBlock(BumpAllocator& allocator, int rankCount)
      : header(allocator.take<ControlHeader>(1).data()),
        health(allocator.take<Health>(1).data()),
        peerInfos(allocator.take<PeerInfo>(rankCount)),
        directory(allocator.take<net::ConnectHandle>(rankCount)),
        doorbells(allocator.take<Doorbell>(rankCount)),
        ranks(allocator.take<RankRecord>(rankCount)),
        histories(allocator.take<RankHistory>(rankCount)),
        transfersStride(roundUp(rankCount, kFalseSharingBytes / sizeof(TransferCounts))),
        transferCounts(allocator.take<TransferCounts>(rankCount * transfersStride)),
        finalCounts(allocator.take<TransferCounts>(rankCount * transfersStride)),
        rest(allocator.takePages(0).data()) {}

  static ControlBlock at(std::byte* memory, int rankCount) {
    BumpAllocator allocator(memory);
    return {allocator, rankCount};
  }

  int rankCount() const { return static_cast<int>(ranks.size()); }
  bool isRemote(int rank) const { return peerInfos[rank].host != header->host; }
  CallLog<kCollectivesKept> collectiveLog(int rank) const {
    return {ranks[rank].collectives, histories[rank].collectives};
  }
  CallLog<kTransfersKept> transferLog(int rank) const { return {ranks[rank].transfers, histories[rank].transfers}; }
  TransferCounts& transfers(int rank, int peer) const { return transferCounts[rank * transfersStride + peer]; }
  // The same for a rank that has finished, which may be on another host. `peer` is on this one.
  TransferCounts& finalTransfers(int rank, int peer) const {
    return isRemote(rank) ? finalCounts[peer * transfersStride + rank] : transfers(rank, peer);
  }
  // The counts of a rank on this host are also final if it went without saying so.
  bool hasFinalCounts(int rank) const {
    return ranks[rank].finished || (!isRemote(rank) && ranks[rank].presence > Presence::Present);
  }
  // Of a rank on this host, or one that has finished. It has no bytes and no root if there was none.
  Shape lastCollectiveOf(int rank) const {
    if (isRemote(rank)) return ranks[rank].mirroredLastCollective.load();
    return collectiveLog(rank).read(ranks[rank].collectives).value_or(LoggedCall{}).shape;
  }

  // Whether `rank` has made a transfer for which `peer` has not made the other end.
  bool owesTransfer(int peer, int rank) const {
    const TransferCounts& own = transfers(rank, peer);
    if (own.sends == 0 && own.receives == 0) return false;  // Even reading the peer's counts would take a page.
    return own.sends > transfers(peer, rank).receives || own.receives > transfers(peer, rank).sends;
  }

  ControlHeader* header;
  Health* health;
  std::span<PeerInfo> peerInfos;
  std::span<net::ConnectHandle> directory;  // Only with several hosts.
  std::span<Doorbell> doorbells;
  std::span<RankRecord> ranks;
  std::span<RankHistory> histories;
  std::size_t transfersStride;
  std::span<TransferCounts> transferCounts;
  std::span<TransferCounts> finalCounts;  // What ranks on other hosts said as they finished.
  std::byte* rest;                        // Where the executors' memory begins.
};

}  // namespace tutti
