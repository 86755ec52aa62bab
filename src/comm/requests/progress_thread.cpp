#include <pthread.h>

#include <map>

#include "base/immortal.h"
#include "comm/requests/request_queue.h"

namespace tutti {
namespace {

// One thread for the process, which keeps requests moving while the program does other things. Handing a call to
// another thread costs more than most calls do. So this one wakes every kInterval, and polls only the queues that the
// program has not polled since. It goes on for as long as they move, and sleeps until wake() once all queues are empty.
class ProgressThread {
 public:
  ProgressThread() {
    // A forked child has none of its parent's threads.
    pthread_atfork(nullptr, nullptr, [] { immortal<ProgressThread>().state_ = State::Absent; });
  }

  RequestQueue& requestQueueOf(ncclComm_t handle) {
    static constinit thread_local std::pair<ncclComm_t, RequestQueue*> latest;
    if (latest.second != nullptr && latest.first == handle) return *latest.second;
    static_cast<void>(CommRef(handle));  // Fails if the handle is invalid.
    const std::lock_guard lock(mutex_);
    const auto [entry, isNew] = queues_.try_emplace(handle);
    if (isNew) {
      entry->second.older = newest_;
      newest_ = &entry->second;
    }
    latest = {handle, &entry->second};
    return entry->second;
  }

  void wake() {
    if (state_ == State::Awake) return;
    const std::lock_guard lock(mutex_);
    if (state_ == State::Absent) startThread("tutti-requests", [this](const std::stop_token&) { run(); }).detach();
    state_ = State::Awake;
    state_.notify_one();
  }

 private:
  enum class State { Absent, Awake, Asleep };

  static constexpr Duration kInterval = std::chrono::milliseconds(2);
  static constexpr Duration kPollAfterProgress = std::chrono::microseconds(200);  // A peer may be about to reply.

  struct Poll {
    bool needed = false;
    bool moved = false;
  };

  [[noreturn]] void run() {
    for (;;) {
      std::this_thread::sleep_for(kInterval);
      Poll poll = pollQueues(true);
      for (Clock::time_point end; poll.moved || Clock::now() < end; poll = pollQueues(false)) {
        if (poll.moved) end = Clock::now() + kPollAfterProgress;
        if (!poll.moved) yieldOrSleepBriefly();
      }
      if (poll.needed) continue;
      state_ = State::Asleep;
      // A request that started just before the state changed saw Awake, and so did not wake this thread.
      if (pollQueues(false).needed) state_ = State::Awake;
      state_.wait(State::Asleep);
    }
  }

  Poll pollQueues(bool afterInterval) const {
    Poll poll;
    for (RequestQueue* queue = newest_; queue != nullptr; queue = queue->older) {
      const std::unique_lock lock(queue->mutex, std::try_to_lock);
      const bool polledByProgram = !lock || queue->polledByProgram || queue->waiters > 0;
      if (!polledByProgram) poll.moved |= queue->advance();
      if (lock && afterInterval) queue->polledByProgram = false;
      poll.needed |= polledByProgram || !queue->calls.empty();
    }
    return poll;
  }

  std::mutex mutex_;
  std::map<ncclComm_t, RequestQueue> queues_;
  std::atomic<RequestQueue*> newest_ = nullptr;
  std::atomic<State> state_ = State::Absent;
};

}  // namespace

RequestQueue& requestQueueOf(ncclComm_t handle) { return immortal<ProgressThread>().requestQueueOf(handle); }

void wakeProgressThread() { immortal<ProgressThread>().wake(); }

}  // namespace tutti
