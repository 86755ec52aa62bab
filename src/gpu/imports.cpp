#include "gpu/imports.h"

#include <mutex>

#include "base/error.h"
#include "base/expired.h"
#include "base/immortal.h"
#include "gpu/custodian.h"

namespace tutti::gpu {
namespace {

constexpr int kAttempts = 6;

struct Import {
  IpcExport source;
  Memory memory;
};

struct Imports {
  std::mutex mutex;
  std::multimap<std::uint64_t, std::weak_ptr<Import>> byProcess;
  std::size_t kept = 0;
};

// The driver maps whole blocks.
bool shareBlocks(const IpcExport& left, const IpcExport& right) {
  const auto reaches = [](const IpcExport& first, const IpcExport& second) {
    return roundUp(first.base + first.bytes, kAllocationUnit) > roundDown(second.base, kAllocationUnit);
  };
  return reaches(left, right) && reaches(right, left);
}

void closeThoseInThePlaceOf(const IpcExport& exported) {
  std::vector<Memory> closedOutsideTheLock;
  auto& imports = immortal<Imports>();
  const std::lock_guard lock(imports.mutex);
  for (auto [entry, end] = imports.byProcess.equal_range(exported.process); entry != end; ++entry) {
    const std::shared_ptr<Import> old = entry->second.lock();
    if (old && shareBlocks(old->source, exported)) closedOutsideTheLock.push_back(std::move(old->memory));
  }
}

}  // namespace

IpcExport exportAllocation(std::byte* base, std::size_t bytes) {
  return {driver().exportIpc(base), processToken(), reinterpret_cast<std::uintptr_t>(base), bytes};
}

Memory importAllocation(const IpcExport& exported) {
  const auto import = std::make_shared<Import>(Import{exported, driver().importIpc(exported.handle)});
  for (int attempt = 1; !import->memory; ++attempt) {
    if (attempt == kAttempts) fail(Status::DeviceError, "a peer's buffer conflicts with memory that is already mapped");
    if (attempt == 1) closeThoseInThePlaceOf(exported);
    // Failing that, the freed memory was elsewhere, and shows up once its owner and the custodian have found it.
    if (attempt > 2) std::this_thread::sleep_for(Custodian::kRoundInterval);
    if (attempt > 1) Custodian::get().freeNow();
    import->memory = driver().importIpc(exported.handle);
  }
  auto& imports = immortal<Imports>();
  const std::lock_guard lock(imports.mutex);
  dropExpired(imports.byProcess, imports.kept, [](const auto& old) { return old.expired(); });
  imports.byProcess.emplace(exported.process, import);
  return {import, import->memory.get()};
}

}  // namespace tutti::gpu
