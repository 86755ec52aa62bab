#include "gpu/memory/pass_memory.h"

#include "base/log.h"

namespace tutti::gpu {
namespace {

// Growing by at least half keeps all the earlier sizes together within twice the latest.
std::size_t grown(std::size_t bytes, std::size_t needed) {
  return roundUp(std::max(needed, bytes + bytes / 2), kAllocationUnit);
}

}  // namespace

// Small calls then never allocate.
PassMemory::PassMemory(const RankContext& context, const cluster::EndpointTable& endpoints)
    : context_(context), endpoints_(endpoints) {
  pinned(1);
  if (context.ranks() > 1) growOnGpu(1);
}

// Whether the peers have GPUDirect is not known yet, so there is room for either kind of staging.
void PassMemory::reserve(std::size_t bytes) {
  if (endpoints_.takesGpuMemory()) makeRoomForGpuDirect(2 * bytes);
  pinned(growOnGpu(bytes) ? bytes : 2 * bytes);
  isReserved_ = true;
}

ProcessResources::Pinned PassMemory::pinned(std::size_t bytes) {
  if (bytes <= pinnedBytes_) return pinned_;
  bytes = grown(pinnedBytes_, bytes);
  const ProcessResources::Pinned larger = context_.processResources->allocatePinned(bytes);
  registrations_.push_back(endpoints_.registerMemory({larger.onHost, bytes}));
  hostBytes_ += pinnedBytes_ = bytes;
  return pinned_ = larger;
}

// A caching allocator may have filled the GPU by now, and the call can do with pinned memory alone.
bool PassMemory::growOnGpu(std::size_t bytes) {
  if (bytes <= onGpu_.size()) return true;
  if (bytes >= refusedBytes_) return false;
  const std::size_t size = grown(onGpu_.size(), bytes);
  try {
    onGpu_ = {context_.processResources->hold(driver().allocate(size, 0)), size};
  } catch (const Error& error) {
    log::info(log::Topic::Init,
              text("rank {} keeps a call's passes in host memory: {}", context_.worldRank, error.what()));
    refusedBytes_ = bytes;
    return false;
  }
  deviceBytes_ += size;
  isRegistered_.reset();
  return true;
}

bool PassMemory::registerOnGpu() {
  if (!isRegistered_) {
    isRegistered_ = registrations_.emplace_back(endpoints_.registerGpuBuffer(onGpu_, std::nullopt)) != nullptr;
    if (!*isRegistered_)
      log::info(log::Topic::Init,
                text("rank {} cannot register memory to use GPUDirect for collectives", context_.worldRank));
  }
  return *isRegistered_;
}

bool PassMemory::makeRoomForGpuDirect(std::size_t bytes) {
  if (isReserved_) return isRegistered_.value_or(false) && bytes <= onGpu_.size();
  return isRegistered_.value_or(true) && growOnGpu(bytes) && registerOnGpu();
}

cluster::Assignment PassMemory::assign(std::shared_ptr<const CallPlan> plan, bool direct) {
  const std::size_t staging = plan->depth * plan->stagingStride;
  const std::size_t scratch = plan->depth * plan->scratchStride;
  if (direct && makeRoomForGpuDirect(staging + scratch)) {
    if (!std::exchange(hasUsedGpuDirect_, true))
      log::info(log::Topic::Init, text("rank {} uses GPUDirect for collectives", context_.worldRank));
    return {std::move(plan), onGpu_.data(), onGpu_.data(), onGpu_.data() + staging, true};
  }
  const bool scratchIsOnGpu = growOnGpu(scratch);
  const auto [onHost, onDevice] = pinned(staging + (scratchIsOnGpu ? 0 : scratch));
  return {std::move(plan), onHost, onDevice, scratchIsOnGpu ? onGpu_.data() : onDevice + staging};
}

}  // namespace tutti::gpu
