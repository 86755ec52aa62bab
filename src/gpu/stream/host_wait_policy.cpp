#include "gpu/stream/host_wait_policy.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/immortal.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

constexpr Duration kBeforeLookingForCycles = 100us;
constexpr Duration kLimit = 500ms;
// A late thread's plain cudaMemcpy waits for every blocking stream, so giving in is riskier there.
constexpr Duration kLimitOnBlockingStream = 10s;
constexpr Duration kLeastLimit = 1ms;

struct Waits {
  struct Wait {
    const void* thread;
    std::vector<HostWaitPolicy::Expectation> expected;
  };

  std::mutex mutex;
  std::map<const HostWaitPolicy*, Wait> byRank;
};

bool allMet(const std::vector<HostWaitPolicy::Expectation>& expected) {
  return std::all_of(expected.begin(), expected.end(), std::mem_fn(&HostWaitPolicy::Expectation::met));
}

}  // namespace

HostWaitPolicy::HostWaitPolicy(const RankContext& context)
    : context_(context), queuesAreShared_(context.layout.ranksInProcessOf(context.rank) > driver().hardwareQueues()) {}

const void* HostWaitPolicy::thisThread() {
  static constinit thread_local char token = 0;
  return &token;
}

bool HostWaitPolicy::waitIsOver(const std::vector<Expectation>& expected, Duration stalled) {
  if (allMet(expected)) {
    timeouts_ = 0;
  } else if (context_.capture != 0) {
    // Nothing that is being captured can block a queue.
    if (stalled == Duration::zero()) return false;
  } else if (stalled < kBeforeLookingForCycles) {
    return false;
  } else if (!closesCycle(expected)) {
    if (stalled < limit()) return false;
    ++timeouts_;
  }
  stopWaiting();
  return true;
}

bool HostWaitPolicy::isSureToWait(const std::vector<Expectation>& expected, Duration stalled) const {
  return context_.capture == 0 && stalled < kBeforeLookingForCycles && !allMet(expected);
}

// Each timeout in a row shortens the limit, since the program evidently needs its calls to return.
Duration HostWaitPolicy::limit() const {
  if (queuesAreShared_ || isLegacyStream(context_.stream)) return Duration::max();
  const Duration first = context_.streamBlocks ? kLimitOnBlockingStream : kLimit;
  return std::max(kLeastLimit, first / (1 << 3 * std::min(timeouts_, 5)));
}

bool HostWaitPolicy::closesCycle(const std::vector<Expectation>& expected) {
  auto& waits = immortal<Waits>();
  const std::lock_guard lock(waits.mutex);
  waits.byRank[this] = {thisThread(), expected};
  listed_ = true;

  std::set<const void*> reached;
  std::vector<const void*> frontier;
  const auto follow = [&](const Waits::Wait& wait) {
    for (const Expectation& one : wait.expected) {
      if (one.thread != wait.thread && !one.met() && reached.insert(one.thread).second) frontier.push_back(one.thread);
    }
  };
  follow(waits.byRank[this]);
  while (!frontier.empty() && !reached.contains(thisThread())) {
    const void* thread = frontier.back();
    frontier.pop_back();
    for (const auto& [rank, wait] : waits.byRank) {
      if (wait.thread == thread) follow(wait);
    }
  }
  if (!reached.contains(thisThread())) return false;
  waits.byRank.erase(this);  // One rank giving in is enough.
  return true;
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
