// Waiting for another thread or process: spin, then yield, then sleep.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/arithmetic.h"

namespace tutti {

using Clock = std::chrono::steady_clock;
using Duration = Clock::duration;
using Seconds = std::chrono::duration<double>;

// Idles for some tens of nanoseconds.
inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Wakes its owner. It works in shared memory, and zero bytes are its initial state.
class alignas(kFalseSharingBytes) Doorbell {
 public:
  // Call after publishing what the owner may be waiting for. It takes no fence: the owner arms the bell well before
  // it sleeps, and never sleeps for long.
  void ring() {
    if (armed_.load(std::memory_order_relaxed) != 0) wake();
  }

  // Whether its owner is about to sleep.
  bool isArmed() const { return armed_.load(std::memory_order_relaxed) != 0; }

 private:
  friend class Waiter;
  void wake();

  std::atomic<std::uint32_t> armed_;
};

// Use as: while (!condition()) waiter.pause();
class Waiter {
 public:
  static constexpr Duration kLongestNap = std::chrono::milliseconds(50);

  // Where ranks outnumber cores, spinning only delays the rank that is awaited.
  Waiter(Doorbell& bell, bool crowded) : bell_(bell), spins_(crowded ? 0 : kSpins) {}

  void pause(Duration longestNap = kLongestNap) {
    if (++pauses_ <= spins_) {
      relax();
    } else {
      giveWay(longestNap);
    }
  }

  // Call on progress, since more is then likely to follow soon.
  void reset() { pauses_ = 0; }

  // Time since the spinning ended.
  Duration waited() const { return pauses_ > spins_ ? Clock::now() - since_ : Duration::zero(); }

 private:
  static constexpr std::uint64_t kSpins = 256;

  void giveWay(Duration longestNap);

  Doorbell& bell_;
  std::uint64_t spins_;
  std::uint64_t pauses_ = 0;
  std::uint64_t sleepAt_ = 0;
  Clock::time_point since_;
};

}  // namespace tutti
