// Whether to write a link's slots through the cache or past it.
//
// A slot's lines were last read by the peer. If its core shares a cache with this one they are cheap to take back. If
// not, writing them to memory instead is several times quicker. Threads move, and a virtual machine's cores do too, so
// the choice comes from timing the writes, in trials of a few each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include "plan/schedule.h"

namespace tutti::cpu {

class NonTemporalTuner {
 public:
  // What is streamed costs its reader more, so it must save its writer this factor.
  explicit NonTemporalTuner(float leastGain) : leastGain_(leastGain) {}

  bool streams() const { return streams_; }
  // The first writes of a trial find their places as the other way left them. Small messages take turns at more places
  // than there are slots.
  bool wantsCost(std::uint32_t cellsInSlot) const { return writes_ >= kLinkDepth * cellsInSlot; }

  // Call one of these after each write: the second, with its time for a byte, if that was wanted.
  void noteWrite() { ++writes_; }
  void noteCost(float cost) {
    quickest_ = std::min(quickest_, cost);
    if (++timedWrites_ == kLinkDepth) endTrial();
  }

 private:
  static constexpr float kUntimed = std::numeric_limits<float>::infinity();
  static constexpr int kLongestTrust = 128;

  // The other way's cost may be stale, or swollen by page faults. It gets a new trial soon after a change, and then
  // ever more seldom.
  void endTrial() {
    writes_ = timedWrites_ = 0;
    (streams_ ? streamedCost_ : cachedCost_) = std::exchange(quickest_, kUntimed);
    const bool wins = cachedCost_ > leastGain_ * streamedCost_;
    if (std::exchange(streamingWins_, wins) != wins) trusted_ = trust_ = 1;
    streams_ = wins;
    if (trusted_-- > 0) return;
    streams_ = !wins;
    trusted_ = trust_ = std::min(4 * trust_, kLongestTrust);
  }

  float leastGain_;
  std::uint32_t writes_ = 0;
  std::uint32_t timedWrites_ = 0;
  bool streams_ = false;
  bool streamingWins_ = false;
  int trust_ = 1;  // In trials.
  int trusted_ = 0;
  float quickest_ = kUntimed;
  float cachedCost_ = 0;
  float streamedCost_ = 0;
};

}  // namespace tutti::cpu
