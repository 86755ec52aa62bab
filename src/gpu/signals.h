// The pinned host memory through which streams, kernels and host threads tell each other things.
#pragma once

#include <atomic>

#include "base/carver.h"
#include "gpu/driver.h"
#include "gpu/kernels/work.h"

namespace tutti::gpu {

// A handshake that needs no kernel. One party says Ready and waits for Done; the other waits for Ready, does the work
// and says Done. No count is involved, so a graph can replay it. Streams write only the low half and any wait passes
// once the high half is set, so one plain store frees a stream for good.
struct alignas(8) Flag {
  static constexpr std::uint32_t kReady = 1;
  static constexpr std::uint32_t kDone = 2;
  // A position, unlike the other flags, is also told apart by these. See Journal and Spoiler.
  static constexpr std::uint32_t kPassed = 4;
  static constexpr std::uint32_t kSeen = 8;
  static constexpr int kNoteShift = 4;  // The other bits are the waiting party's to use.

  // In the high half.
  static constexpr std::uint32_t kOpenForGood = 1;
  static constexpr std::uint32_t kOpenWhileHealthy = 2;

  bool isReady() const { return (state.load(std::memory_order_acquire) & kReady) != 0; }
  void setDone() { state.store(kDone, std::memory_order_release); }
  void release() { released |= kOpenForGood; }

  std::atomic<std::uint32_t> state;
  std::atomic<std::uint32_t> released;
};

// More than the 8 hardware queues that a context has by default.
inline constexpr int kSpareStreams = 9;

// How many calls a rank has made on the host. Streams can wait for a count, and any wait passes once it is lifted.
struct Arrivals {
  static constexpr std::uint64_t kLifted = std::uint64_t{1} << 62;

  void lift() {
    collectives |= kLifted;
    for (auto& counts : transfers) {
      for (auto& count : counts) count |= kLifted;
    }
  }

  std::atomic<std::uint64_t> collectives;
  std::array<std::array<std::atomic<std::uint64_t>, 2>, kMaxGpuRanks> transfers;  // By peer, and whether it sends.
};

struct alignas(kFalseSharingBytes) RankSignals {
  // For the transfers that this rank posted, by the peer that serves them and by whether this rank sends.
  std::array<std::array<Flag, 2>, kMaxRanksOnOneGpu> transfers;
  Flag collective;
  Flag gate;  // Before each paced kernel.
  Flag position;
  Flag replayPosition;
  std::array<Flag, kSpareStreams> probes;
  std::atomic<const void*> thread;                 // That last made a call.
  std::array<std::uint64_t, kMaxGpuRanks> tokens;  // For trying out the paths to peers.
  alignas(kFalseSharingBytes) Arrivals arrivals;
  Order order;
  std::array<Complaint, kMaxGpuRanks> complaints;
};

struct Signals {
  Signals(Carver& carver, int rankCount)
      : pages(carver.takePages(kFalseSharingBytes + kMaxGpuRanks * sizeof(ScalarBits) +
                               rankCount * sizeof(RankSignals))) {
    Carver inner(pages.data());
    failed = inner.take<std::uint64_t>(1).data();
    factors = inner.take<ScalarBits>(kMaxGpuRanks);
    ranks = inner.take<RankSignals>(rankCount);
  }

  std::span<std::byte> pages;
  std::uint64_t* failed;
  std::span<ScalarBits> factors;  // Each rank's copy of one that is in device memory.
  std::span<RankSignals> ranks;
};

}  // namespace tutti::gpu
