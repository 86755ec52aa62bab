// Runs the calls of a group on a CPU, for a rank whose peers are on other hosts or on another kind of device.
#pragma once

#include <deque>

#include "cluster/one_sided.h"
#include "cluster/operation.h"
#include "link/work_queue.h"

namespace tutti::cluster {

// A host's shared memory for this.
RingBuffers allocateRingBuffers(BumpAllocator& allocator, const Layout& layout, int rank);

class Engine {
 public:
  // For each of a GPU rank's calls: null if it is staged, or else what lets the wire use its buffer.
  using MemoryHandles = std::vector<std::shared_ptr<void>>;

  Engine(const Membership& member, const RingBuffers& rings, ControlCallbacks controlCallbacks);

  // For a GPU rank, whose buffers the CPU cannot reach. It loads one collective at a time, or only transfers.
  std::size_t stagingBytes() const;
  void stageThrough(std::span<std::byte> memory);
  // It may call the GPU's driver.
  MemoryHandles registerBuffers(std::span<const Call> calls, bool ofReceivesToo) const;
  std::size_t countStagings(std::span<const Call> calls, const MemoryHandles& memoryHandles) const;

  // For a CPU rank. Such calls take their turn among the collectives.
  void runOneSidedBy(OneSided& oneSided) { oneSided_ = &oneSided; }

  // For a CPU rank, whose factors the engine reads itself.
  void loadOnHost(std::span<Call> calls) {
    hostCalls_ = calls;
    load(calls);
  }
  void load(std::span<const Call> calls, std::span<const std::shared_ptr<void>> memoryHandles = {});
  // Returns whether anything moved.
  bool advance();
  bool done() const { return underWay_.empty(); }
  void whileBlocked() { shared_.endpoints.whileBlocked(); }
  // A transfer of a host rank's that runs beside whatever is loaded.
  void startApart(Operation& operation, const Call& transfer) { operation.start(transfer, shared_, {}); }
  bool advanceApart(Operation& operation);
  // One at a time.
  std::optional<Staging> takeStaging();
  void finishStaging() { staging_->finishStaging(); }

  void flush() const noexcept { shared_.endpoints.flush(); }
  // The communicator has failed, and nothing may touch the calls' buffers any more.
  void abandon() noexcept;
  std::size_t hostBytes() const { return ringBytes_ + shared_.scratchBytes(); }

 private:
  struct Chain {
    const Call* call = nullptr;
    bool started = false;
    Operation operation;
    std::span<std::byte> windows;
  };

  std::size_t windowBytes(std::span<const Call> calls) const;

  int indexOf(const Call& call) const { return static_cast<int>(&call - calls_.data()); }
  void start(Chain& chain, const Call& call);
  Progress advance(Chain& chain);
  bool advanceOperations();
  void noteDone(const Shape& shape) const;

  std::size_t ringBytes_;
  std::deque<Chain> chains_;
  SharedState shared_;
  Chains order_;
  Dependencies dependencies_;
  std::span<std::byte> windows_;
  std::shared_ptr<void> windowsMemoryHandle_;
  std::span<const Call> calls_;
  std::span<Call> hostCalls_;
  std::span<const std::shared_ptr<void>> memoryHandles_;
  std::vector<Chain*> underWay_;
  OneSided* oneSided_ = nullptr;
  Operation* staging_ = nullptr;
  std::size_t turn_ = 0;
};

}  // namespace tutti::cluster
