// Decides how long a rank waits on the host for the other ranks of its process.
//
// A stream that waits for a thread which has not called yet is a hazard: that thread's work may share its hardware
// queue, or the thread may do something that waits for the whole device. Waiting on the host has neither risk. But
// some programs count on calls returning, so the rank gives in when the threads wait for each other in a circle, or
// after a while.
#pragma once

#include <atomic>
#include <vector>

#include "gpu/stream/rank_context.h"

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

  explicit HostWaitPolicy(const RankContext& context);
  HostWaitPolicy(const HostWaitPolicy&) = delete;
  HostWaitPolicy& operator=(const HostWaitPolicy&) = delete;
  ~HostWaitPolicy() { stopWaiting(); }

  static const void* thisThread();
  // Of a rank in this process.
  Expectation expect(int rank, const std::atomic<std::uint64_t>& counter, std::uint64_t target) const {
    return {context_.flags.ranks[rank].thread.load(std::memory_order_relaxed), &counter, target};
  }

  // Whether the wait is over, because everything expected has happened or because it is time to give in.
  bool waitIsOver(const std::vector<Expectation>& expected, Duration stalled);
  // Whether it is too early even to think of giving in.
  bool isSureToWait(const std::vector<Expectation>& expected, Duration stalled) const;
  // Ends a wait whose outcome the caller saw for itself.
  void wasMet() noexcept;
  void stopWaiting() noexcept;

 private:
  bool closesCycle(const std::vector<Expectation>& expected);
  Duration limit() const;

  const RankContext& context_;
  bool queuesAreShared_;
  int timeouts_ = 0;  // In a row.
  bool listed_ = false;
};

}  // namespace tutti::gpu
