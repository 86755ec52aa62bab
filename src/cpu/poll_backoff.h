// How long a rank waits, after sending, before it first polls for its peers' messages.
//
// A poll that comes too early takes the cache line that the peer is about to write, which then has to cross between the
// cores twice more. So the wait grows while first polls fail, and shrinks while they succeed.
#pragma once

#include <algorithm>

#include "base/waiting.h"

namespace tutti::cpu {

class PollBackoff {
 public:
  void pause() const {
    for (int steps = kStepsInPause; steps <= steps_; steps += kStepsInPause) relax();
  }
  void noteFirstPoll(bool succeeded) { steps_ = std::clamp(steps_ + (succeeded ? -1 : kStepsInPause), 0, kMostSteps); }

 private:
  static constexpr int kStepsInPause = 4;
  static constexpr int kMostSteps = 4 * kStepsInPause;

  int steps_ = 0;
};

}  // namespace tutti::cpu
