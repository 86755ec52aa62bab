// The simulated GPUs, as this process sees them. SIMULATE_GPUS says how many there are.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>

#include "counters.h"

namespace sim {

// What some real machines lack. A test may take these away from its own process before it makes a communicator.
struct Lacks {
  std::atomic<bool> hostRegister = std::getenv("SIMULATE_NO_HOST_REGISTER") != nullptr;
  std::atomic<bool> orderedNicWrites = false;  // As before Hopper, where they need a flush.
  std::atomic<bool> ipcExport = false;
  std::atomic<bool> coherence = false;  // Of a peer's writes, while a kernel runs.
  std::atomic<bool> peerAtomics = false;
  std::atomic<bool> deviceMemory = false;
};
inline Lacks lacks;
inline std::atomic<std::size_t> cardBytes = std::size_t{80} << 30;  // A test may change it, to leave no room.

struct Device {
  static int count();
  static Device& numbered(int number);
  static Device& current() { return chosen != nullptr ? *chosen : numbered(0); }

  int number() const;
  void enableAccessTo(const Device& peer) { peers |= std::uint64_t{1} << peer.number(); }
  bool hasAccessTo(const Device& peer) const { return (peers >> peer.number() & 1) != 0; }

  static inline thread_local Device* chosen = nullptr;

  std::atomic<std::uint64_t> peers = 0;
  std::atomic<int> kernelsRunning = 0;
  std::atomic<int> mappings = 0;
  Counters counters{};
};

}  // namespace sim
