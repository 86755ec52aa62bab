// Whether to write a link's slots with ordinary or non-temporal stores.
//
// A slot's cache lines were last read by the peer. If its core shares a cache with this one they are cheap to take
// back. If not, writing them to memory instead is several times quicker. Threads move, and a virtual machine's cores do
// too, so the choice comes from timing the writes, in trials of a few each.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include "plan/schedule.h"

namespace tutti::cpu {

class NonTemporalTuner {
 public:
  // Non-temporal stores cost the reader more, so they must save the writer this factor.
  explicit NonTemporalTuner(float leastGain) : leastGain_(leastGain) {}

  bool isNonTemporal() const { return isNonTemporal_; }
  // The first writes of a trial find their cache lines as the other kind of store left them, so timing starts once
  // every cell has been written.
  bool wantsCost(std::uint32_t cellsInSlot) const { return writes_ >= kLinkDepth * cellsInSlot; }

  // Call one of these after each write: the second, with its time for a byte, if that was wanted.
  void noteWrite() { ++writes_; }
  void noteCost(float cost) {
    quickest_ = std::min(quickest_, cost);
    if (++timedWrites_ == kLinkDepth) endTrial();
  }

 private:
  static constexpr float kUntimed = std::numeric_limits<float>::infinity();
  static constexpr int kMostTrialsBetweenRetries = 128;

  // The losing kind's cost may be stale, or swollen by page faults. It gets a new trial soon after a change, and then
  // ever more seldom.
  void endTrial() {
    writes_ = timedWrites_ = 0;
    (isNonTemporal_ ? nonTemporalCost_ : cachedCost_) = std::exchange(quickest_, kUntimed);
    const bool wins = cachedCost_ > leastGain_ * nonTemporalCost_;
    if (std::exchange(nonTemporalWins_, wins) != wins) trialsToRetry_ = trialsBetweenRetries_ = 1;
    isNonTemporal_ = wins;
    if (trialsToRetry_-- > 0) return;
    isNonTemporal_ = !wins;
    trialsToRetry_ = trialsBetweenRetries_ = std::min(4 * trialsBetweenRetries_, kMostTrialsBetweenRetries);
  }

  float leastGain_;
  std::uint32_t writes_ = 0;
  std::uint32_t timedWrites_ = 0;
  bool isNonTemporal_ = false;
  bool nonTemporalWins_ = false;
  int trialsBetweenRetries_ = 1;  // In trials.
  int trialsToRetry_ = 0;
  float quickest_ = kUntimed;
  float cachedCost_ = 0;
  float nonTemporalCost_ = 0;
};

}  // namespace tutti::cpu
