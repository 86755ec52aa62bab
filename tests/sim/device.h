// The simulated GPUs, as this process sees them. SIMULATE_GPUS says how many there are.
#pragma once

#include <atomic>
#include <cstdint>

namespace sim {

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
};

}  // namespace sim
