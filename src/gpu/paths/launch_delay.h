// Keeps a resident kernel from spinning while a peer has not even made its call. Each rank publishes how many calls it
// has made, and the stream waits for the peers' counts first, which occupies no multiprocessor. Results never depend
// on that wait, so a periodic task on the deferred freer's thread releases one that might not end.
//
// Threads that are forced onto one GPU wait on the CPU instead, both before and after each launch. Whatever follows a
// spinning kernel on its stream can keep another stream's kernel from starting, so it must be enqueued after theirs.
#pragma once

#include <mutex>

#include "gpu/stream/host_wait_policy.h"

namespace tutti::gpu {

class LaunchDelay {
 public:
  explicit LaunchDelay(StreamWriter& writer);
  ~LaunchDelay();

  // Publishes a whole series at once, before arrive() is called for its first kernel.
  void announce(std::size_t collectives);
  // How many collectives may share a kernel without its spinning for a call that a sibling has yet to make.
  std::size_t mostTogether() const;
  void arrive(std::span<const Call> batch);
  // Once it gives true, the stream has any waits that it needs.
  bool mayLaunch(Duration stalled);
  void didLaunch(std::span<const Call> batch);
  bool mayGoOn(Duration stalled);
  bool waitsForSiblings(Duration stalled) const { return hostWait_.isSureToWait(onThisGpu_, stalled); }
  void abandon() noexcept { hostWait_.stopWaiting(); }

 private:
  // A private copy, since a peer that releases a wait raises the published counts.
  struct OwnCounts {
    CallCounts RankFlags::*published;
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
    int rounds = 0;  // Runs of reviewWaits() that have found it unmet.
  };

  void count(std::span<const Call> batch, OwnCounts& counts);
  void expect(int peer, std::atomic<std::uint64_t>& count, std::uint64_t least);
  void reviewWaits();

  StreamWriter& writer_;
  const RankContext& context_ = writer_.context;
  HostWaitPolicy hostWait_;
  bool hasSeveralQueues_ = driver().hardwareQueues() > 1;  // A wait holds up every stream in its queue.
  OwnCounts made_{&RankFlags::made, 1};
  OwnCounts launched_{&RankFlags::launched, SIZE_MAX};
  std::vector<HostWaitPolicy::Expectation> onThisGpu_;
  std::vector<Wait> elsewhere_;

  std::atomic<int> roundsWithoutWaits_ = 0;
  bool loggedRelease_ = false;
  std::mutex mutex_;
  std::vector<Wait> onStreams_;
};

}  // namespace tutti::gpu
