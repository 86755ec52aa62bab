// Other work on the machine: a thread on each core that never waits.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "host_rank.h"

namespace tutti::cli::bench {

// Make it before the rank is pinned, while the thread may still use every core. Only the leader's has threads.
class BusyLoops {
 public:
  explicit BusyLoops(const Member& member) {
    const cpu_set_t cores = allowedCores();
    for (int index = 0; member.leads() && index < CPU_COUNT(&cores); ++index) {
      threads_.emplace_back([this, index] {
        pinThisThread(index);
        while (state_ != State::Ended) state_.wait(State::Paused);
      });
    }
  }
  BusyLoops(const BusyLoops&) = delete;
  BusyLoops& operator=(const BusyLoops&) = delete;
  ~BusyLoops() { enter(State::Ended); }

  void start() { enter(State::Running); }

  // Tutti waits as on a busy machine for up to 256 ms longer. A turn in that time would not be a quiet one.
  void pause() {
    if (enter(State::Paused) == State::Running) std::this_thread::sleep_for(std::chrono::milliseconds(300));
  }

 private:
  enum class State { Paused, Running, Ended };

  State enter(State next) {
    const State previous = state_.exchange(next);
    state_.notify_all();
    return previous;
  }

  std::atomic<State> state_ = State::Paused;
  std::vector<std::jthread> threads_;
};

}  // namespace tutti::cli::bench
