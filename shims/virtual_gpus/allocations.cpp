#include "allocations.h"

#include <chrono>
#include <map>
#include <mutex>
#include <utility>

#include "hook.h"
#include "streams.h"

namespace tutti::runtime {
namespace {

// Bounded, because a pending collective may be waiting for the very thread that wants the memory.
constexpr std::chrono::seconds kReclaimWait{2};
constexpr std::chrono::microseconds kReclaimPause{200};

struct Allocation {
  size_t size;
  int device;
  Release release;
  Charge charge;
  const void* context;
};

struct AllocationTable {
  std::mutex mutex;
  std::map<uintptr_t, Allocation> live;
  std::multimap<void*, Release> postponed;  // An IPC mapping may be opened again before it is really closed.
};

AllocationTable& allocationTable() { return immortal<AllocationTable>(); }

uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

bool hasPostponedFrees() {
  const std::lock_guard lock(allocationTable().mutex);
  return !allocationTable().postponed.empty();
}

}  // namespace

void addAllocation(const void* start, size_t size, int device, Release release, Charge charge, const void* context) {
  if (start == nullptr) return;
  const std::lock_guard lock(allocationTable().mutex);
  allocationTable().live[number(start)] = {size, device, release, std::move(charge), context};
}

void removeAllocations(const void* start, size_t size) {
  const std::lock_guard lock(allocationTable().mutex);
  auto& live = allocationTable().live;
  live.erase(live.lower_bound(number(start)), live.lower_bound(number(start) + size));
}

void removeAllocationsIn(const void* context) {
  if (context == nullptr) return;
  const std::lock_guard lock(allocationTable().mutex);
  std::erase_if(allocationTable().live, [&](const auto& entry) { return entry.second.context == context; });
}

std::optional<int> ownerOfAddress(const void* address) {
  const std::lock_guard lock(allocationTable().mutex);
  auto after = allocationTable().live.upper_bound(number(address));
  if (after == allocationTable().live.begin()) return std::nullopt;
  const auto& [start, allocation] = *--after;
  return number(address) - start < allocation.size ? std::optional(allocation.device) : std::nullopt;
}

int deviceOfAddress(const void* address, int realDevice) {
  const std::optional<int> owner = ownerOfAddress(address);
  return owner && driverOrdinal(*owner) == realDevice ? *owner : likelyDeviceOn(realDevice);
}

int freeAllocation(void* start, Release release) {
  if (start == nullptr || !severalInUse()) {
    removeAllocations(start, 1);
    return release(start);
  }
  const std::optional<int> owner = ownerOfAddress(start);
  if (const std::lock_guard lock(allocationTable().mutex); !owner && allocationTable().postponed.contains(start))
    return kInvalidValue;
  if (const int result = synchronizeStreamsOf(owner.value_or(currentDevice()))) return result;
  {
    const std::lock_guard lock(allocationTable().mutex);
    if (allocationTable().live.erase(number(start)) == 0 && owner)
      return kInvalidValue;  // Not the start of an allocation.
    allocationTable().postponed.emplace(start, release);
  }
  collectGarbage();
  return kSuccess;
}

void freeAllocationsOf(int device) {
  {
    const std::lock_guard lock(allocationTable().mutex);
    std::erase_if(allocationTable().live, [&](const auto& entry) {
      const auto& [start, allocation] = entry;
      if (allocation.device != device || allocation.release == nullptr) return false;
      allocationTable().postponed.emplace(reinterpret_cast<void*>(start), allocation.release);
      return true;
    });
  }
  collectGarbage();
}

void forgetAllocations() {
  const std::lock_guard lock(allocationTable().mutex);
  allocationTable().live.clear();
}

void collectGarbage() {
  if (!severalInUse() || (!hasPostponedFrees() && !hasRetiredStreams())) return;
  const IdleLock::TryExclusive exclusive;
  if (!sweepStreams(exclusive)) return;
  std::unique_lock lock(allocationTable().mutex);
  const auto due = std::exchange(allocationTable().postponed, {});
  lock.unlock();
  for (const auto& [start, release] : due) release(start);
}

bool reclaimMemory() {
  if (!hasPostponedFrees()) return false;
  const auto deadline = std::chrono::steady_clock::now() + kReclaimWait;
  for (collectGarbage(); hasPostponedFrees(); collectGarbage()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(kReclaimPause);
  }
  return true;
}

}  // namespace tutti::runtime
