// Decides how long a rank's call waits on the CPU for its siblings, before it leaves the waiting to its stream.
//
// A stream that waits for a thread which has not called yet can deadlock: that thread's work may share its hardware
// queue, or the thread may do something that waits for the whole device. Waiting on the CPU has neither risk. But some
// programs count on calls returning, so the rank gives up when the threads' waits form a cycle, or after a timeout.
#pragma once

#include "gpu/stream/stream_writer.h"

namespace tutti::gpu {

class HostWaitPolicy {
 public:
  // Met once `*counter` reaches `target`.
  struct Expectation {
    const void* thread;  // That last made a call for the awaited rank.
    const std::atomic<std::uint64_t>* counter;
    std::uint64_t target;

    bool met() const { return counter->load(std::memory_order_acquire) >= target; }
  };

  explicit HostWaitPolicy(const StreamWriter& writer) : writer_(writer) {}
  HostWaitPolicy(const HostWaitPolicy&) = delete;
  HostWaitPolicy& operator=(const HostWaitPolicy&) = delete;
  ~HostWaitPolicy() { stopWaiting(); }

  Expectation expect(int rank, const std::atomic<std::uint64_t>& counter, std::uint64_t target) const {
    return {context_.flags.ranks[rank].thread.load(std::memory_order_relaxed), &counter, target};
  }

  // Whether the wait is over, because everything expected has happened or because it is time to give up.
  bool waitIsOver(const std::vector<Expectation>& expected, Duration stalled);
  // The same for one-sided signals. Any stream may wait for those, so this always gives up in the end.
  bool signalWaitIsOver(const Expectation& expected, Duration stalled);
  // Whether waitIsOver() is sure to give false. It takes no lock.
  bool isSureToWait(const std::vector<Expectation>& expected, Duration stalled) const;
  // Ends a wait whose outcome the caller saw for itself.
  void wasMet() noexcept;
  void stopWaiting() noexcept;

 private:
  bool closesCycle(const std::vector<Expectation>& expected);
  bool timesOut(Duration stalled, Duration firstLimit);
  void logOnce(bool& logged, std::string_view cause) const;

  const StreamWriter& writer_;
  const RankContext& context_ = writer_.context;
  bool queuesAreShared_ = context_.layout.ranksInProcessOf(context_.rank) > driver().hardwareQueues();
  bool loggedCycle_ = false;
  bool loggedTimeout_ = false;
  int timeouts_ = 0;     // In a row.
  bool listed_ = false;  // Among the waits of the process that are searched for cycles.
};

}  // namespace tutti::gpu
