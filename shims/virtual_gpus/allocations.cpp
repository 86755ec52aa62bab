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
};

struct Ledger {
  std::mutex mutex;
  std::map<uintptr_t, Allocation> live;
  std::multimap<void*, Release> postponed;  // An IPC mapping may be opened again before it is really closed.
};

Ledger& ledger() { return immortal<Ledger>(); }

uintptr_t number(const void* address) { return reinterpret_cast<uintptr_t>(address); }

bool hasPostponedFrees() {
  const std::lock_guard lock(ledger().mutex);
  return !ledger().postponed.empty();
}

}  // namespace

void addAllocation(const void* start, size_t size, int device, Release release) {
  if (start == nullptr) return;
  const std::lock_guard lock(ledger().mutex);
  ledger().live[number(start)] = {size, device, release};
}

void removeAllocations(const void* start, size_t size) {
  const std::lock_guard lock(ledger().mutex);
  auto& live = ledger().live;
  live.erase(live.lower_bound(number(start)), live.lower_bound(number(start) + size));
}

std::optional<int> ownerOfAddress(const void* address) {
  const std::lock_guard lock(ledger().mutex);
  auto after = ledger().live.upper_bound(number(address));
  if (after == ledger().live.begin()) return std::nullopt;
  const auto& [start, allocation] = *--after;
  return number(address) - start < allocation.size ? std::optional(allocation.device) : std::nullopt;
}

int freeAllocation(void* start, Release release) {
  if (start == nullptr || !severalInUse()) {
    removeAllocations(start, 1);
    return release(start);
  }
  const std::optional<int> owner = ownerOfAddress(start);
  if (const std::lock_guard lock(ledger().mutex); !owner && ledger().postponed.contains(start)) return kInvalidValue;
  if (const int result = synchronizeStreamsOf(owner.value_or(currentDevice()))) return result;
  {
    const std::lock_guard lock(ledger().mutex);
    if (ledger().live.erase(number(start)) == 0 && owner) return kInvalidValue;  // Not the start of an allocation.
    ledger().postponed.emplace(start, release);
  }
  collectGarbage();
  return kSuccess;
}

void freeAllocationsOf(int device) {
  {
    const std::lock_guard lock(ledger().mutex);
    std::erase_if(ledger().live, [&](const auto& entry) {
      const auto& [start, allocation] = entry;
      if (allocation.device != device || allocation.release == nullptr) return false;
      ledger().postponed.emplace(reinterpret_cast<void*>(start), allocation.release);
      return true;
    });
  }
  collectGarbage();
}

void forgetAllocations() {
  const std::lock_guard lock(ledger().mutex);
  ledger().live.clear();
}

void collectGarbage() {
  if (!severalInUse() || (!hasPostponedFrees() && !hasRetiredStreams())) return;
  const Gate::Closure closure;
  if (!sweepStreams(closure)) return;
  std::unique_lock lock(ledger().mutex);
  const auto due = std::exchange(ledger().postponed, {});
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
