// What the ranks of one communicator in one process share, and whatever their streams may still be using.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

#include "gpu/driver/driver.h"

namespace tutti::gpu {

class ProcessResources {
 public:
  struct Events {
    const Event& leader(bool inGraph) const { return inGraph ? leaderCaptured : leaderUncaptured; }

    Event last;              // Follows the rank's latest call, in a graph too, unless the call ended with an `ending`.
    Event ready;             // The rank's stream has reached a collective.
    Event leaderUncaptured;  // The rank has run a collective for all.
    Event leaderCaptured;    // Apart, since a captured event cannot be queried.
    Event chained;  // Follows its latest captured transfer. Two captures that shared it could crash the driver.
  };

  struct Pinned {
    std::byte* onHost;
    std::byte* onDevice;
  };

  // The site for this shared memory. The deferred freer keeps it until it is safe to free.
  static std::shared_ptr<ProcessResources> of(const std::shared_ptr<std::byte>& memory, int ranks, int device);

  ProcessResources(std::shared_ptr<std::byte> memory, int ranks, int device)
      : memory_(std::move(memory)), events_(ranks), endings_(ranks), device_(device) {}

  // Gives the device address of part of the shared memory, and pins it the first time.
  std::byte* pin(std::span<std::byte> pages);
  // For a site that has all the ranks that use the shared memory, whose size is `bytes`. Gives the memory to use:
  // the shared memory, with `pages` of it pinned, or the driver's own if the driver will not register host memory.
  std::byte* pinOrReplace(std::span<std::byte> pages, std::size_t bytes);
  // Zeroed memory for a rank's own use, which the site keeps.
  Pinned allocatePinned(std::size_t bytes);
  std::byte* hold(Memory memory);
  // Lets go of held memory that no stream has used.
  void drop(std::byte* address);

  void createEvents(int rank);
  const Events& events(int rank) const { return events_[rank]; }
  // Some rank's `leaderUncaptured`, if that follows this rank's latest eager call. It is not recorded again until this
  // rank has made another, so it saves recording `last`.
  std::atomic<const Event*>& endEvent(int rank) { return endings_[rank].event; }
  bool idle(int rank) const;
  bool idle() const;

  // For a graph to hold if its replay waits for another rank of this process.
  std::shared_ptr<void> replayToken() const { return replayToken_; }
  bool mayReplayForSiblings() const { return replayToken_.use_count() > 1; }

  // One thread may capture several ranks in one graph, whose branches then run in an order of the driver's choosing.
  // It cannot see what a flag wait depends on, so these chain the ranks' transfers in the order they are made.
  void followChain(Stream stream, std::uint64_t capture, const void* thread);
  void extendChain(int rank, Stream stream, std::uint64_t capture, const void* thread);

 private:
  struct alignas(kFalseSharingBytes) Ending {
    std::atomic<const Event*> event;
  };

  // Null if the driver refuses. The caller holds the mutex.
  std::byte* tryPin(std::span<std::byte> pages);

  struct ChainEnd {
    int rank;
    std::uint64_t capture;
    const void* thread;
  };

  std::shared_ptr<std::byte> memory_;
  std::vector<std::shared_ptr<std::byte>> ownPages_;
  mutable std::mutex mutex_;
  std::map<std::byte*, Memory> pinned_;
  Memory replacement_;  // For the shared memory.
  std::vector<Memory> held_;
  std::vector<Events> events_;
  std::vector<Ending> endings_;
  int device_;
  std::shared_ptr<void> replayToken_ = std::make_shared<char>();
  std::vector<ChainEnd> chainEnds_;  // At most one for each rank, and one for each thread.
};

}  // namespace tutti::gpu
