// Whether a waiting rank should yield its core or sleep.
//
// Among ranks that wait for each other, a yield is several times quicker than a sleep and a wake-up. But a yield to a
// thread that never waits gives it a whole time slice, whereas a sleeper that is woken preempts it. So ranks yield
// until yields on their core keep going to other work, and then back off: they sleep instead, for a time that grows
// with each further such yield.
//
// A yield is also slow when another rank of the communicator has work to do, and nothing is lost then. Each rank
// therefore records when it leaves and regains its core, so that the others can tell the two cases apart.
#pragma once

#include "base/waiting.h"

namespace tutti {

class YieldPolicy {
 public:
  // Linux's shortest time slice is 700 us.
  static constexpr Duration kSlowYield = std::chrono::microseconds(500);
  // A slow yield after this many others starts no backoff, since they saved more than it cost. That is so on a quiet
  // machine, and beside work in another scheduling group, which takes its share of the core whatever the ranks do.
  static constexpr int kYieldsWorthASlice = 64;
  static constexpr Duration kFirstBackoff = std::chrono::milliseconds(4);
  // Each backoff ends with a yield that may cost a time slice. This is also how long ranks may go on sleeping once the
  // other work has ended.
  static constexpr Duration kLongestBackoff = std::chrono::milliseconds(256);
  // A peer that last regained the core so long before this rank's previous wait may be asleep in the program. It then
  // does not count as the cause of a slow yield.
  static constexpr Duration kLongestAbsence = std::chrono::milliseconds(20);

  struct Moment {
    Clock::time_point time;
    int core;
  };

  // `own` may be the record of one of `doorbells`.
  YieldPolicy(YieldRecord& own, std::span<Doorbell> doorbells) : own_(own), doorbells_(doorbells) {}

  bool mayYield(Clock::time_point now) const { return now >= own_.noYieldsUntil.load(std::memory_order_relaxed); }
  Clock::time_point lastOnCore() const { return own_.changedAt.load(std::memory_order_relaxed); }

  // Call these around each yield or sleep.
  void noteLeaving(Moment now) const { note(now, true); }
  void noteReturn(Moment now) const { note(now, false); }

  // `previousWait` is what lastOnCore() gave when this wait began.
  void judgeYield(Moment start, Moment end, Clock::time_point previousWait) const;

 private:
  void note(Moment now, bool isOffCore) const;
  bool isPeerOn(int core, const YieldRecord& record) const;
  bool peerHadCore(Moment end, Clock::time_point previousWait) const;

  YieldRecord& own_;
  std::span<Doorbell> doorbells_;
};

}  // namespace tutti
