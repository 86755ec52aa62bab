// What the soak's ranks do: random calls whose results are checked, and faults that strike in the middle of them.
#pragma once

#include <sys/mman.h>

#include <atomic>
#include <csignal>
#include <random>
#include <thread>

#include "rank.h"

namespace faults {

// When the latest fault struck, in memory that the ranks share with the program. First used before any is forked.
inline std::atomic<double>& faultTime() {
  static void* const page =
      mmap(nullptr, sizeof(std::atomic<double>), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(page != MAP_FAILED);
  return *static_cast<std::atomic<double>*>(page);
}

// Strikes from another thread, whatever this one is doing by then. Its destructor waits for that.
template <class Strike>
[[nodiscard]] std::jthread strikeAfter(double seconds, const Strike& strike) {
  return std::jthread([seconds, strike] {
    sleepFor(seconds);
    faultTime() = now();
    strike();
  });
}

[[nodiscard]] inline std::jthread signalAfter(double seconds, int signal) {
  return strikeAfter(seconds, [signal] { std::raise(signal); });
}

enum class Deviation { None, Count, Type, Operation, Collective };

// Ranks with the same seed make the same calls.
class Traffic {
 public:
  Traffic(Rank& rank, uint32_t seed) : rank_(rank), comm_(rank.comm), dice_(seed) {}

  Outcome step() {
    draw();
    const int previous = (rank_.index + rank_.size - 1) % rank_.size;
    const int root = static_cast<int>(dice_() % rank_.size);
    switch (dice_() % 5) {
      case 0:
        return judge(ncclBroadcast(rank_.send, rank_.recv, count_, ncclInt32, root, comm_, rank_.stream), {root + 1});
      case 1:
        return judge(ncclAllGather(rank_.send, rank_.recv, count_, ncclInt32, comm_, rank_.stream), everyFactor());
      case 2:
        return judge(passRound(previous), {previous + 1});
      default:
        return judge(rank_.enqueueSum(count_, comm_), {rank_.triangle()});
    }
  }

  // An all-reduce in which some rank deviates, so that none can have a result.
  Outcome mismatchedStep(Deviation own) {
    draw();
    if (own != Deviation::None) faultTime() = now();
    const ncclResult_t called =
        own == Deviation::Collective
            ? ncclReduceScatter(rank_.send, rank_.recv, count_, ncclInt32, ncclSum, comm_, rank_.stream)
            : ncclAllReduce(rank_.send, rank_.recv, count_ + (own == Deviation::Count ? 1 : 0),
                            own == Deviation::Type ? ncclFloat32 : ncclInt32,
                            own == Deviation::Operation ? ncclMax : ncclSum, comm_, rank_.stream);
    const Outcome outcome = rank_.finish(called, comm_);
    checkTrue(outcome.failed(), "that a mismatched all-reduce fails");
    if (called == ncclSuccess) CHECK_POISONED(rank_, rank_.recv, count_);
    return outcome;
  }

  // Stops early at an error.
  Outcome steps(int most) {
    Outcome outcome;
    for (int made = 0; made < most && !outcome.failed(); ++made) outcome = step();
    return outcome;
  }
  Outcome untilError() { return steps(INT32_MAX); }

 private:
  void draw() {
    const size_t limit = size_t{1} << (dice_() % 8 == 0 ? 17 : dice_() % 14);
    count_ = 1 + dice_() % limit;
    salt_ = static_cast<int>(dice_() % 1000);
    rank_.prepare(count_ * rank_.size, salt_);
  }

  std::vector<int> everyFactor() const {
    std::vector<int> factors(rank_.size);
    for (int rank = 0; rank < rank_.size; ++rank) factors[rank] = rank + 1;
    return factors;
  }

  ncclResult_t passRound(int previous) const {
    MUST(ncclGroupStart());
    const int next = (rank_.index + 1) % rank_.size;
    const ncclResult_t sent = ncclSend(rank_.send, count_, ncclInt32, next, comm_, rank_.stream);
    const ncclResult_t received = ncclRecv(rank_.recv, count_, ncclInt32, previous, comm_, rank_.stream);
    const ncclResult_t ended = ncclGroupEnd();
    return sent != ncclSuccess ? sent : received != ncclSuccess ? received : ended;
  }

  // The output is a block for each factor. A program that never polls must find it either right or poisoned.
  Outcome judge(ncclResult_t called, const std::vector<int>& factors) {
    const Outcome outcome = rank_.finish(called, comm_);
    for (size_t block = 0; called == ncclSuccess && block < factors.size(); ++block) {
      const int32_t* output = rank_.recv + block * count_;
      if (rank_.holdsPattern(output, count_, factors[block], salt_)) continue;
      checkTrue(outcome.failed(), "that a call which reports success has the right data");
      CHECK(options().gpu());
      CHECK_POISONED(rank_, output, count_);
    }
    return outcome;
  }

  Rank& rank_;
  ncclComm_t comm_;
  std::minstd_rand dice_;
  size_t count_ = 0;
  int salt_ = 0;
};

}  // namespace faults
