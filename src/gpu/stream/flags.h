// The pinned host memory through which streams, kernels and CPU threads synchronise.
#pragma once

#include <atomic>

#include "base/bump_allocator.h"
#include "gpu/driver/driver.h"
#include "gpu/kernels/work.h"

namespace tutti::gpu {

// The flag protocol. Streams synchronise through stream memory operations on flags, which take no kernel. A flag has a
// `state`, which streams write, and `overrides`, which only the CPU writes. A wait passes once any bit of its mask is
// set in either, so one store by the CPU ends a wait for good.
//
// Handshake. One stream writes Ready and waits for Done. Its peer (a stream, or the proxy thread) waits for Ready, does
// the work and writes Done. No count is involved, so a graph can replay it. Both waits also pass on Released.
//
// Position. A group that may wait gets a tag from the InFlightTracker. Its stream writes the tag to the rank's position
// flag: with Ready on entry, AccessesPeers while its kernels may touch peers' buffers, and Passed on exit.
//
// Gate. After a failure the Poisoner releases every handshake, and streams run on with their outputs unwritten. The
// invariant is that no stream leaves a group until the group's outputs hold either its results or poison, and no peer
// can write to them any more. A group keeps it in one of three forms:
// - Gated, the general form. It ends by writing AtGate to its position and waiting for Done or Healthy. Healthy is set
//   until the communicator fails. From then on only the Poisoner writes Done.
// - Follower, a lone collective that another rank on the GPU launches. Its handshake doubles as position and gate, and
//   its wait ignores Released. The leader's kernel writes Done if it succeeded, and otherwise the Poisoner does.
// - Ungated, for resident kernels and the leader of a lone collective. The kernel reads the failed word, poisons its
//   own outputs if that is set, and writes Passed.
struct alignas(8) Flag {
  // The low byte of `state`.
  static constexpr std::uint32_t kReady = 1;
  static constexpr std::uint32_t kDone = 2;
  static constexpr std::uint32_t kPassed = 4;
  static constexpr std::uint32_t kAtGate = 8;
  static constexpr std::uint32_t kSeen = 16;  // By the watchdog, since the stream's last write.
  static constexpr std::uint32_t kAccessesPeers = 32;
  static constexpr std::uint32_t kPoison = 64;  // With Done: the kernel behind the gate is to poison the outputs.

  // `overrides`.
  static constexpr std::uint32_t kReleased = 1;
  static constexpr std::uint32_t kHealthy = 2;
  static constexpr std::uint32_t kAbandoned = 4;  // Opens a gate whose communicator has been destroyed.

  bool isReady() const { return (state.load(std::memory_order_acquire) & kReady) != 0; }
  void setDone() { state.store(kDone, std::memory_order_release); }
  void release() { overrides |= kReleased; }

  std::atomic<std::uint32_t> state;
  std::atomic<std::uint32_t> overrides;
};

// A flag that can show a stream's position. The upper bytes of its state hold the group's tag, or 0.
struct TaggedFlag : Flag {
  static constexpr int kTagShift = 8;
};

// A stream's handshake with its proxy thread. With Ready, the upper bytes of its state say which op the stream is in.
struct ProxyFlag : Flag {
  static constexpr int kOpIdShift = 8;
  static constexpr std::uint32_t kOpIdMask = ~std::uint32_t{0} >> kOpIdShift;

  static constexpr std::uint32_t readyFor(std::uint32_t opId) { return opId << kOpIdShift | kReady; }
  std::uint32_t opId() const { return state >> kOpIdShift; }
};

// A number that a stream writes for the CPU to read. Nothing waits for it.
using StreamWord = std::atomic<std::uint32_t>;

// How many uncaptured calls a rank has made. Streams can wait for a count. Releasing it ends every such wait.
struct CallCounts {
  static constexpr std::uint64_t kReleased = std::uint64_t{1} << 62;

  void release() {
    collectives |= kReleased;
    for (auto& counts : transfers) {
      for (auto& count : counts) count |= kReleased;
    }
  }

  std::atomic<std::uint64_t> collectives;
  std::array<std::array<std::atomic<std::uint64_t>, 2>, kMaxGpuRanks> transfers;  // By peer, and whether it sends.
};

// The one-sided signals with one index from one rank to another.
struct SignalCount {
  std::atomic<std::uint64_t> pending;  // Arrived and not yet consumed. Released like CallCounts.
  std::atomic<std::uint64_t> issued;   // Enqueued by the sender.
};

// A rank's waits for signals.
struct SignalWaits {
  SignalCount* counts;      // Flags::signalsTo() this rank, at their address in its process.
  StreamWord awaitedCount;  // One more than its position in `counts`, while the stream waits.
  StreamWord wantedCount;
  std::atomic<std::uint64_t> waitsPassed;
  std::atomic<std::uint32_t> kernelAwaits;  // One more than the rank that a program's kernel is stuck on.
};

struct alignas(kFalseSharingBytes) RankFlags {
  std::array<Flag*, 2> positions() { return {&position, &collective}; }
  // The stream must not go on to poison or reuse a buffer that a network adapter may still write to.
  void releaseProxyIfFailed() {
    if (sawFailure && !transportHasBuffers) proxy.release();
  }

  // For the transfers that this rank posted, by the peer that copies them and by whether this rank sends.
  std::array<std::array<Flag, 2>, kMaxRanksOnOneGpu> transfers;
  TaggedFlag collective;
  ProxyFlag proxy;
  TaggedFlag position;
  FillRequests fill;
  std::atomic<bool> sawFailure;
  std::atomic<bool> transportHasBuffers;
  std::atomic<bool> hasCaptured;                   // Then replays may run calls that `made` does not count.
  std::atomic<const void*> thread;                 // That last made a call.
  std::array<std::uint64_t, kMaxGpuRanks> tokens;  // For trial writes to peers' arenas.
  alignas(kFalseSharingBytes) CallCounts made;
  CallCounts launched;            // Only among threads that are forced onto one GPU.
  std::uint32_t windowsFellBack;  // A window kernel has had to use the links.
  WorkDescriptor descriptor;
  SignalWaits signals;
  std::array<MismatchReport, kMaxGpuRanks> mismatches;
};

struct Flags {
  static constexpr std::size_t kOnesBytes = 64 * kKiB;

  Flags(BumpAllocator& allocator, const Layout& layout) : Flags(allocator, layout.ranks(), layout.signalsPerPair()) {}
  Flags(BumpAllocator& allocator, std::size_t rankCount, std::size_t signalsPerPair)
      : pages(allocator.takePages(2 * kFalseSharingBytes + kOnesBytes + kMaxGpuRanks * sizeof(ScalarBits) +
                                  rankCount * (sizeof(RankFlags) + rankCount * signalsPerPair * sizeof(SignalCount)))) {
    BumpAllocator inner(pages.data());
    failed = inner.take<std::uint64_t>(1).data();
    endedRanks = inner.take<std::uint64_t>(1).data();
    factors = inner.take<ScalarBits>(kMaxGpuRanks);
    ones = inner.take<std::byte>(kOnesBytes);
    ranks = inner.take<RankFlags>(rankCount);
    signals = inner.take<SignalCount>(rankCount * rankCount * signalsPerPair);
  }

  // By index and then by sender.
  std::span<SignalCount> signalsTo(int rank) const {
    const std::size_t each = signals.size() / ranks.size();
    return signals.subspan(rank * each, each);
  }

  std::span<std::byte> pages;
  std::uint64_t* failed;          // The failed word: nonzero once the communicator has failed.
  std::uint64_t* endedRanks;      // After that, a bit for each rank that is known to run no kernel any more.
  std::span<ScalarBits> factors;  // Each rank's PreMulSum factor, copied from device memory.
  std::span<std::byte> ones;      // For a copy engine to poison outputs from.
  std::span<RankFlags> ranks;
  std::span<SignalCount> signals;
};

}  // namespace tutti::gpu
