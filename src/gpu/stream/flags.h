// The pinned host memory through which streams, kernels and host threads tell each other things.
#pragma once

#include <atomic>

#include "base/bump_allocator.h"
#include "gpu/driver/driver.h"
#include "gpu/kernels/work.h"

namespace tutti::gpu {

// A handshake that needs no kernel. One party says Ready and waits for Done; the other waits for Ready, does the work
// and says Done. No count is involved, so a graph can replay it. Streams write only the low half, and waits also pass
// on bits of the high half, so that the host can free a stream for good with one store.
struct alignas(8) Flag {
  // The low byte. All but the first two are for flags that tell the in-flight tracker where a stream is.
  static constexpr std::uint32_t kReady = 1;
  static constexpr std::uint32_t kDone = 2;
  static constexpr std::uint32_t kPassed = 4;
  static constexpr std::uint32_t kAtGate = 8;
  static constexpr std::uint32_t kSeen = 16;
  static constexpr std::uint32_t kAccessesPeers = 32;  // Its kernels may be touching the buffers of peers.
  static constexpr std::uint32_t kPoison = 64;         // Tells the kernel behind a gate that the group has failed.
  static constexpr int kTagShift = 8;                  // The other bytes are for the party that says Ready.

  // The high half.
  static constexpr std::uint32_t kReleased = 1;   // For a wait that has a gate after it.
  static constexpr std::uint32_t kHealthy = 2;    // For a gate.
  static constexpr std::uint32_t kAbandoned = 4;  // For a gate that no thread will open.

  bool isReady() const { return (state.load(std::memory_order_acquire) & kReady) != 0; }
  void setDone() { state.store(kDone, std::memory_order_release); }
  void release() { overrides |= kReleased; }

  std::atomic<std::uint32_t> state;
  std::atomic<std::uint32_t> overrides;
};

// How many eager calls a rank has made. Streams can wait for a count, and any wait passes once it is lifted.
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

// A rank's one-sided signals, by sender.
struct SignalCounts {
  std::array<std::atomic<std::uint64_t>, kMaxGpuRanks> pending;  // Lifted as arrivals are.
  std::array<std::atomic<std::uint64_t>, kMaxGpuRanks> issued;   // Calls made on the host.
  Flag awaited;                                                  // One more than the sender, while the stream waits.
  Flag wanted;
  std::atomic<std::uint64_t> waitsPassed;
  std::atomic<std::uint32_t> kernelAwaits;
};

struct alignas(kFalseSharingBytes) RankFlags {
  std::array<Flag*, 2> positions() { return {&position, &collective}; }
  // The stream must not go on to spoil or reuse a buffer that a network adapter may still write to.
  void releaseGateIfFailed() {
    if (sawFailure && !transportHasBuffers) gate.release();
  }

  // For the transfers that this rank posted, by the peer that serves them and by whether this rank sends.
  std::array<std::array<Flag, 2>, kMaxRanksOnOneGpu> transfers;
  Flag collective;
  Flag gate;  // Before each paced kernel.
  Flag position;
  FillRequests fill;
  std::atomic<bool> sawFailure;
  std::atomic<bool> transportHasBuffers;
  std::atomic<bool> hasCaptured;                   // So that its arrivals may fall behind its kernels.
  std::atomic<const void*> thread;                 // That last made a call.
  std::array<std::uint64_t, kMaxGpuRanks> tokens;  // For trying out the paths to peers.
  alignas(kFalseSharingBytes) CallCounts made;
  CallCounts launched;  // Only among threads that are forced onto one GPU.
  WorkDescriptor descriptor;
  SignalCounts signals;
  std::array<MismatchReport, kMaxGpuRanks> mismatches;
};

struct Flags {
  static constexpr std::size_t kOnesBytes = 64 * kKiB;

  Flags(BumpAllocator& allocator, int rankCount)
      : pages(allocator.takePages(kFalseSharingBytes + kOnesBytes + kMaxGpuRanks * sizeof(ScalarBits) +
                                  rankCount * sizeof(RankFlags))) {
    BumpAllocator inner(pages.data());
    failed = inner.take<std::uint64_t>(1).data();
    factors = inner.take<ScalarBits>(kMaxGpuRanks);
    ones = inner.take<std::byte>(kOnesBytes);
    ranks = inner.take<RankFlags>(rankCount);
  }

  std::span<std::byte> pages;
  std::uint64_t* failed;
  std::span<ScalarBits> factors;  // Each rank's copy of one that is in device memory.
  std::span<std::byte> ones;      // For a copy engine to spoil outputs from.
  std::span<RankFlags> ranks;
};

}  // namespace tutti::gpu
