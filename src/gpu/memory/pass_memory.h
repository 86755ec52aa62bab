// The memory in which a GPU rank keeps the passes of its calls across hosts: one block of pinned memory, and one on the
// GPU. A stream runs one call at a time, so all calls share them.
//
// How much a call needs depends on its size and on the job's, so each grows when a call needs more. Calls that are
// still queued or captured use the memory that they were given, so that stays until the communicator ends.
#pragma once

#include "cluster/operation.h"
#include "gpu/stream/rank_context.h"

namespace tutti::gpu {

// Its functions may call the driver.
class PassMemory {
 public:
  PassMemory(const RankContext& context, const cluster::EndpointTable& endpoints);

  // Makes room for `bytes` of staging, and as many of scratch. No later call allocates or registers memory for the sake
  // of GPUDirect: one that would have to is staged in pinned memory.
  void reserve(std::size_t bytes);
  ProcessResources::Pinned pinned(std::size_t bytes);
  // With `direct`, the passes are staged on the GPU if the transport can reach them there.
  cluster::Assignment assign(std::shared_ptr<const CallPlan> plan, bool direct);
  MemoryUse memoryUse() const { return {.deviceBytes = deviceBytes_, .hostBytes = hostBytes_}; }

 private:
  bool growOnGpu(std::size_t bytes);
  bool registerOnGpu();
  bool makeRoomForGpuDirect(std::size_t bytes);

  const RankContext& context_;
  const cluster::EndpointTable& endpoints_;
  ProcessResources::Pinned pinned_{};
  std::size_t pinnedBytes_ = 0;
  std::span<std::byte> onGpu_;
  std::size_t refusedBytes_ = SIZE_MAX;  // The GPU had no room for this many.
  std::optional<bool> isRegistered_;     // Of `onGpu_`, once that has been tried.
  bool isReserved_ = false;
  bool hasUsedGpuDirect_ = false;
  std::vector<std::shared_ptr<void>> registrations_;
  std::atomic<std::size_t> deviceBytes_ = 0;
  std::atomic<std::size_t> hostBytes_ = 0;
};

}  // namespace tutti::gpu
