#include "gpu/shared/memory_pressure.h"

#include <shared_mutex>

#include "base/log.h"
#include "base/shared_by_key.h"
#include "gpu/lifetime/deferred_freer.h"
#include "runtime/driver_hooks.h"

namespace tutti::gpu {
namespace {

struct AllPressures {
  std::shared_mutex mutex;
  std::vector<MemoryPressure*> list;
};

}  // namespace

MemoryPressure::MemoryPressure(SharedGpu& gpu, std::span<const ExportTable> tables, std::span<Signals> signals)
    : gpu_(gpu), tables_(tables), signals_(signals) {
  static constexpr runtime::MemoryObserver kObserver{onFreed, awaitMemory};
  if (const runtime::DriverHooks* hooks = runtime::driverHooks()) hooks->observeMemory(&kObserver);
  DeferredFreer::get().addPeriodicTask(this, [this] { tidy(); });
  auto& all = perProcess<AllPressures>();
  const std::lock_guard lock(all.mutex);
  all.list.push_back(this);
}

MemoryPressure::~MemoryPressure() {
  DeferredFreer::get().removePeriodicTask(this);
  auto& all = perProcess<AllPressures>();
  const std::lock_guard lock(all.mutex);
  std::erase(all.list, this);
}

void MemoryPressure::tidy() {
  const DeviceScope scope(gpu_.context.device());
  const bool isAsked = signals_[gpu_.context.rank].isAskedForMemory.exchange(false);
  gpu_.staging.discardIfUnusedFor(isAsked ? Duration::zero() : timeouts::kUnusedStaging);
  gpu_.exporter.retireFreed();
  gpu_.importer.discardRetired();
}

bool MemoryPressure::tidyAll(bool asksPeers) {
  bool expectsMore = asksPeers && Exporter::someAreClosedButMapped();
  auto& all = perProcess<AllPressures>();
  std::shared_lock lock(all.mutex);
  if (all.list.empty() && !expectsMore) return false;
  for (MemoryPressure* one : all.list) {
    for (Signals& signals : asksPeers ? one->signals_ : std::span<Signals>()) {
      signals.isAskedForMemory = true;
      expectsMore |= signals.holdsStaging;
    }
    try {
      one->tidy();
    } catch (const Error&) {  // The program's next call hits the same fault, and reports it.
    }
    expectsMore |= asksPeers && std::ranges::any_of(one->tables_, &ExportTable::hasFreedButMapped);
  }
  lock.unlock();
  DeferredFreer::get().tryFree();
  return expectsMore || DeferredFreer::get().hasDiscarded();
}

void MemoryPressure::onFreed() {
  if (!DeviceScope::isEntered()) tidyAll(false);
}

// A peer's staging buffer is freed a little after the peer has let go of it, so the wait lasts while either holds.
void MemoryPressure::awaitMemory(const std::function<bool()>& retry) {
  if (DeviceScope::isEntered()) return;
  Doorbell unused{};
  Duration expectedUntil{};
  for (Waiter waiter(unused, true);; waiter.pause(std::chrono::milliseconds(1))) {
    if (tidyAll(true)) expectedUntil = waiter.waited() + timeouts::kStaleMapping;
    if (retry() || waiter.waited() >= expectedUntil) return;
    if (waiter.waited() > timeouts::kPeersUnmap) {
      return log::alert("an allocation fails while other ranks, whose streams are busy, still map freed GPU memory");
    }
  }
}

void MemoryPressure::closeMappings() {
  auto& all = perProcess<AllPressures>();
  const std::shared_lock lock(all.mutex);
  for (MemoryPressure* one : all.list) one->gpu_.importer.closeMappings();
}

}  // namespace tutti::gpu
