#include "gpu/stream/host_wait_policy.h"

#include <algorithm>
#include <map>

#include "base/immortal.h"
#include "base/log.h"
#include "base/timeouts.h"

namespace tutti::gpu {
namespace {

constexpr Duration kWaitBeforeCycleCheck = std::chrono::microseconds(100);

struct Waits {
  struct Wait {
    const void* thread;
    std::vector<HostWaitPolicy::Expectation> expected;
  };

  std::mutex mutex;
  std::map<const HostWaitPolicy*, Wait> byRank;
};

}  // namespace

bool HostWaitPolicy::waitIsOver(const std::vector<Expectation>& expected, Duration stalled) {
  if (std::ranges::all_of(expected, &Expectation::met)) {
    timeouts_ = 0;
  } else if (writer_.capture() != 0) {
    // Nothing that is being captured can block a queue, so it only lets this thread advance its other ranks first.
    if (stalled == Duration::zero()) return false;
  } else if (stalled < kWaitBeforeCycleCheck) {
    return false;
  } else if (closesCycle(expected)) {
    logOnce(loggedCycle_, "the threads wait for each other in a cycle");
  } else {
    // Here a waiting stream is sure to hold up the late thread.
    if (queuesAreShared_ || isLegacyStream(writer_.stream())) return false;
    if (!timesOut(stalled, writer_.streamBlocks() ? timeouts::kSiblingOnBlockingStream : timeouts::kSibling))
      return false;
  }
  stopWaiting();
  return true;
}

bool HostWaitPolicy::isSureToWait(const std::vector<Expectation>& expected, Duration stalled) const {
  return writer_.capture() == 0 && stalled < kWaitBeforeCycleCheck && !std::ranges::all_of(expected, &Expectation::met);
}

bool HostWaitPolicy::signalWaitIsOver(const Expectation& expected, Duration stalled) {
  if (writer_.capture() == 0 && expected.met()) {
    timeouts_ = 0;
    return true;
  }
  // In these cases only this thread can bring the signal nearer, by advancing its other ranks once.
  if (writer_.capture() != 0 || expected.thread == thisThread()) return stalled != Duration::zero();
  return timesOut(stalled, timeouts::kSibling);
}

// Each timeout in a row shortens the limit eightfold, since the program evidently needs its calls to return.
bool HostWaitPolicy::timesOut(Duration stalled, Duration firstLimit) {
  if (stalled < std::max<Duration>(timeouts::kLeastForSibling, firstLimit / (1 << 3 * timeouts_))) return false;
  timeouts_ = std::min(timeouts_ + 1, 5);
  logOnce(loggedTimeout_, "that thread is late");
  return true;
}

void HostWaitPolicy::logOnce(bool& logged, std::string_view cause) const {
  if (std::exchange(logged, true)) return;
  log::info(log::Topic::Init, text("rank {} stops waiting on the CPU for another thread's call, because {}; the GPU "
                                   "waits instead, which is slower",
                                   context_.worldRank, cause));
}

// Searches the threads that this wait depends on, through the unmet waits of their ranks, for the calling thread.
bool HostWaitPolicy::closesCycle(const std::vector<Expectation>& expected) {
  auto& waits = immortal<Waits>();
  const std::lock_guard lock(waits.mutex);
  waits.byRank[this] = {thisThread(), expected};
  listed_ = true;

  std::vector reached{thisThread()};
  for (std::size_t next = 0; next < reached.size(); ++next) {
    for (const auto& [rank, wait] : waits.byRank) {
      if (next == 0 ? rank != this : wait.thread != reached[next]) continue;
      for (const Expectation& one : wait.expected) {
        if (one.thread == wait.thread || one.met()) continue;
        if (one.thread == thisThread()) {
          waits.byRank.erase(this);  // One rank giving up is enough.
          return true;
        }
        if (std::ranges::count(reached, one.thread) == 0) reached.push_back(one.thread);
      }
    }
  }
  return false;
}

void HostWaitPolicy::wasMet() noexcept {
  timeouts_ = 0;
  stopWaiting();
}

void HostWaitPolicy::stopWaiting() noexcept {
  if (!std::exchange(listed_, false)) return;
  auto& waits = immortal<Waits>();
  const std::lock_guard lock(waits.mutex);
  waits.byRank.erase(this);
}

}  // namespace tutti::gpu
