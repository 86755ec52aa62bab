#include <pthread.h>

#include <map>

#include "base/immortal.h"
#include "comm/requests/request_queue.h"

namespace tutti {
namespace {

// Takes over the desks that the program has left alone for a moment. Handing every call to it would cost more than
// most calls do.
class ProgressThread {
 public:
  ProgressThread() {
    pthread_atfork(nullptr, nullptr, [] { immortal<ProgressThread>().state_ = State::Absent; });
  }

  RequestQueue& requestQueueOf(ncclComm_t handle) {
    static constinit thread_local std::pair<ncclComm_t, RequestQueue*> latest;
    if (latest.second != nullptr && latest.first == handle) return *latest.second;
    static_cast<void>(CommRef(handle));
    const std::lock_guard lock(mutex_);
    const auto [entry, isNew] = queues_.try_emplace(handle);
    if (isNew) {
      entry->second.older = newest_;
      newest_ = &entry->second;
    }
    latest = {handle, &entry->second};
    return entry->second;
  }

  // Call with the desk locked, before adding to it.
  void alert() {
    if (state_ == State::Awake) return;
    const std::lock_guard lock(mutex_);
    if (state_ == State::Absent) startThread("tutti-requests", [this](const std::stop_token&) { run(); }).detach();
    state_ = State::Awake;
    state_.notify_one();
  }

 private:
  enum class State { Absent, Awake, Asleep };

  static constexpr Duration kInterval = std::chrono::milliseconds(2);
  static constexpr Duration kPatience = std::chrono::microseconds(200);  // For a peer's answer to what has moved.

  struct Round {
    bool needed = false;
    bool moved = false;
  };

  [[noreturn]] void run() {
    for (;;) {
      std::this_thread::sleep_for(kInterval);
      Round round = makeRound(true);
      for (Clock::time_point end; round.moved || Clock::now() < end; round = makeRound(false)) {
        if (round.moved) end = Clock::now() + kPatience;
        if (!round.moved) yieldOrNap();
      }
      if (round.needed) continue;
      state_ = State::Asleep;
      if (makeRound(false).needed) state_ = State::Awake;
      state_.wait(State::Asleep);
    }
  }

  Round makeRound(bool afterInterval) const {
    Round round;
    for (RequestQueue* queue = newest_; queue != nullptr; queue = queue->older) {
      const std::unique_lock lock(queue->mutex, std::try_to_lock);
      const bool attended = !lock || queue->attended || queue->waiters > 0;
      if (!attended) round.moved |= queue->advance();
      if (lock && afterInterval) queue->attended = false;
      round.needed |= attended || !queue->calls.empty();
    }
    return round;
  }

  std::mutex mutex_;
  std::map<ncclComm_t, RequestQueue> queues_;
  std::atomic<RequestQueue*> newest_ = nullptr;
  std::atomic<State> state_ = State::Absent;
};

}  // namespace

RequestQueue& requestQueueOf(ncclComm_t handle) { return immortal<ProgressThread>().requestQueueOf(handle); }

void wakeProgressThread() { immortal<ProgressThread>().alert(); }

}  // namespace tutti
