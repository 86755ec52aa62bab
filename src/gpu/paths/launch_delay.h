// Keeps a resident kernel from spinning while a peer has not even made its call: the stream waits instead, which takes
// no multiprocessor. Such a wait is never needed, so the deferred freer's thread lifts one that might not end.
//
// Threads that are forced onto one GPU wait on the host instead, both before and after each launch. Whatever follows a
// spinning kernel on its stream can keep another stream's kernel from starting, so it must come after theirs.
#pragma once

#include <mutex>

#include "gpu/stream/host_wait_policy.h"

namespace tutti::gpu {

class LaunchDelay {
 public:
  explicit LaunchDelay(RankContext& context);
  LaunchDelay(const LaunchDelay&) = delete;
  LaunchDelay& operator=(const LaunchDelay&) = delete;
  ~LaunchDelay();

  // Says that this many collectives are coming, before any of them arrives.
  void announce(std::size_t collectives);
  // How many of the next ones may share a kernel: none should spin for a call that a thread on this GPU has yet to
  // make.
  std::size_t mostTogether() const;
  void arrive(std::span<const Call> batch);
  // Once it gives true, the stream has any waits that it needs.
  bool mayLaunch(Duration stalled);
  void launched(std::span<const Call> batch);
  bool mayGoOn(Duration stalled);
  bool waitsForThreads(Duration stalled) const { return hostWait_.isSureToWait(onThisGpu_, stalled); }
  void abandon() noexcept { hostWait_.stopWaiting(); }

 private:
  // A rank counts for itself, since peers may raise the counts that it shows.
  struct Tally {
    Arrivals RankFlags::*shown;
    // A peer that groups its calls differently may make the later ones only once the first has ended.
    std::size_t mostAwaitedOfABatch;
    std::uint64_t collectives = 0;
    std::array<std::array<std::uint64_t, 2>, kMaxGpuRanks> transfers{};
  };

  struct Wait {
    bool met() const { return count->load(std::memory_order_acquire) >= least; }

    int peer;
    std::atomic<std::uint64_t>* count;
    std::uint64_t least;
    int rounds = 0;  // Of the deferred freer.
  };

  void count(std::span<const Call> batch, Tally& tally);
  void expect(int peer, std::atomic<std::uint64_t>& count, std::uint64_t least);
  void reviewWaits();

  RankContext& context_;
  HostWaitPolicy hostWait_;
  bool sharesContext_ = context_.ranksInContext() > 1;
  bool hasSeveralQueues_ = driver().hardwareQueues() > 1;  // A wait holds up every stream in its queue.
  Tally arrivals_{&RankFlags::arrivals, 1};
  Tally launches_{&RankFlags::launches, SIZE_MAX};
  std::vector<HostWaitPolicy::Expectation> onThisGpu_;
  std::vector<Wait> elsewhere_;

  std::atomic<int> roundsWithoutWaits_ = 0;
  std::mutex mutex_;
  std::vector<Wait> onStreams_;
};

}  // namespace tutti::gpu
