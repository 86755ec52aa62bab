// Barriers and small exchanges between the threads of a job, independent of the communicators being measured.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <thread>
#include <type_traits>
#include <vector>

#include "perf/launcher.h"
#include "perf/timing.h"
#include "plan/layout.h"

namespace tutti::cli::perf {

struct JobShape {
  int processes = 1;
  int threadsPerProcess = 1;
  int ranksPerThread = 1;

  int threads() const { return processes * threadsPerProcess; }
  int ranksPerProcess() const { return threadsPerProcess * ranksPerThread; }
  int ranks() const { return processes * ranksPerProcess(); }
};

// Lives in zeroed memory that all of a job's processes map. Under a launcher each has its own.
struct TeamState {
  static constexpr std::size_t kSlotBytes = 256;

  std::atomic<std::uint32_t> arrivals;  // At all barriers so far; it may wrap.
  std::atomic<int> sleepers;
  std::atomic<int> exitCode;
  std::array<std::atomic<bool>, kMaxRanksOnOneHost> processFinished;
  alignas(64) std::array<std::array<std::byte, kSlotBytes>, kMaxRanksOnOneHost> slots;
};

// One thread's view of its team. Every member must make the same sequence of calls.
class Member {
 public:
  // `world` is null unless a launcher made the processes.
  Member(TeamState& state, const World* world, const JobShape& shape, int index)
      : state_(state), world_(world), shape_(shape), index_(index) {}

  const JobShape& shape() const { return shape_; }
  bool leads() const { return index_ == 0; }
  bool leadsProcess() const { return index_ % shape_.threadsPerProcess == 0; }
  int firstRank() const { return index_ * shape_.ranksPerThread; }

  void barrier() {
    synchronize([this] { world_->barrier(); });
  }

  // A barrier that all leave at nearly the same moment: the first wakes the sleepers, and none sleeps in the second.
  void alignedBarrier() {
    barrier();
    barrier();
  }

  // Every member's value, in their order.
  template <class Value>
  std::vector<Value> gather(const Value& mine) {
    static_assert(std::is_trivially_copyable_v<Value> && sizeof(Value) <= TeamState::kSlotBytes);
    std::memcpy(state_.slots[index_].data(), &mine, sizeof(Value));
    synchronize([this] { world_->share(state_.slots.data(), shape_.threadsPerProcess * TeamState::kSlotBytes); });
    std::vector<Value> all(shape_.threads());
    for (std::size_t i = 0; i < all.size(); ++i) std::memcpy(&all[i], state_.slots[i].data(), sizeof(Value));
    barrier();
    return all;
  }

  template <class Value>
  Value sum(Value mine) {
    const std::vector<Value> all = gather(mine);
    return std::accumulate(all.begin(), all.end(), Value{});
  }

  template <class Value>
  Value maximum(Value mine) {
    const std::vector<Value> all = gather(mine);
    return *std::max_element(all.begin(), all.end());
  }

  // The leader alone calls `make`, and all get its result.
  template <class Make>
  auto fromLeader(const Make& make) {
    return gather(leads() ? make() : decltype(make()){}).front();
  }

 private:
  static constexpr double kAwakeSeconds = 2e-3;

  template <class Exchange>
  void synchronize(const Exchange& withOtherProcesses) {
    barrierInMemory();
    if (world_ == nullptr) return;
    if (leadsProcess()) withOtherProcesses();
    barrierInMemory();
  }

  void barrierInMemory() {
    arrivalsDue_ += world_ != nullptr ? shape_.threadsPerProcess : shape_.threads();
    if (++state_.arrivals == arrivalsDue_) {
      if (state_.sleepers > 0) futex(FUTEX_WAKE, INT_MAX);
      return;
    }
    const Stopwatch waited;
    for (;;) {
      const std::uint32_t arrivals = state_.arrivals;
      if (static_cast<std::int32_t>(arrivals - arrivalsDue_) >= 0) return;
      if (waited.seconds() < kAwakeSeconds) {
        std::this_thread::yield();
        continue;
      }
      ++state_.sleepers;
      futex(FUTEX_WAIT, arrivals);
      --state_.sleepers;
    }
  }

  // std::atomic::wait does not reach across processes.
  void futex(int operation, std::uint32_t value) { syscall(SYS_futex, &state_.arrivals, operation, value, nullptr); }

  TeamState& state_;
  const World* world_;
  JobShape shape_;
  int index_;
  std::uint32_t arrivalsDue_ = 0;
};

}  // namespace tutti::cli::perf
