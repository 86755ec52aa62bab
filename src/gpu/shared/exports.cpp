#include "gpu/shared/exports.h"

#include "base/immortal.h"
#include "base/log.h"
#include "gpu/lifetime/deferred_freer.h"

namespace tutti::gpu {
namespace {

// While peers still map more freed memory than this, new buffers are staged instead of exported.
constexpr std::size_t kMostOverdueBytes = 256 * kMiB;

// Of all this process's communicators, past and present, since a peer's mapping can outlast the one that made it.
struct IpcAllocations {
  void add(const std::shared_ptr<IpcAllocation>& allocation) {
    const std::lock_guard lock(mutex);
    std::erase_if(all, std::mem_fn(&std::weak_ptr<IpcAllocation>::expired));
    all.push_back(allocation);
  }

  // Whether a peer could have to unmap something before it can map a new allocation.
  bool someAreFreedButMapped() {
    const std::lock_guard lock(mutex);
    return std::ranges::any_of(all, [](const std::weak_ptr<IpcAllocation>& listed) {
      const std::shared_ptr<IpcAllocation> ipc = listed.lock();
      return ipc && driver().inspect(ipc->allocation.base).id != ipc->allocation.id && ipc->isMapped();
    });
  }

  std::mutex mutex;
  std::vector<std::weak_ptr<IpcAllocation>> all;
};

}  // namespace

Exporter::~Exporter() {
  for (const auto& [id, exported] : exports_) table_.entries[exported.entry].retired = true;
  ++table_.retirements;
  for (const auto& [entry, ipc] : ipcAllocations_) {
    if (ipc->isMapped()) DeferredFreer::get().keepWhile({ipc, ipc->allocation.base}, ipc->isMapped);
  }
}

std::optional<ExportedBuffer> Exporter::exportBuffer(const std::byte* address, std::size_t bytes) {
  if (bytes == 0) return ExportedBuffer{};
  ExportedBuffer buffer{const_cast<std::byte*>(address), 0, 0};
  if (context_.layout.oneProcess()) return buffer;
  const Allocation allocation = driver().inspect(address);
  buffer.offset = address - allocation.base;
  if (allocation.kind == MemoryKind::Private || buffer.offset + bytes > allocation.bytes) return std::nullopt;

  const std::lock_guard lock(mutex_);
  const auto known = exports_.find(allocation.id);
  const std::optional<int> entry = known != exports_.end() ? known->second.entry : add(allocation);
  if (!entry) return std::nullopt;
  buffer.entry = *entry;
  return buffer;
}

std::optional<int> Exporter::add(const Allocation& allocation) {
  retireAndRecycle();
  const bool isIpc = allocation.kind == MemoryKind::Ipc;
  if (freeEntries_.empty() && entriesUsed_ < std::ssize(table_.entries)) freeEntries_.push_back(entriesUsed_++);
  if ((isIpc && forbidsUnmapInCalls_ && immortal<IpcAllocations>().someAreFreedButMapped()) || freeEntries_.empty() ||
      overdueBytes() > kMostOverdueBytes) {
    log::info(log::Topic::Alloc, "staging a new buffer: peers still map freed ones, or too many are exported");
    return std::nullopt;
  }
  const int index = freeEntries_.back();
  ExportTable::Entry& entry = table_.entries[index];
  if (isIpc) {
    entry.ipc = exportAllocation(allocation.base, allocation.bytes);
    const IpcAllocation ipc{allocation, watchImporters({context_.member.memory, &entry.importers}, context_.member)};
    immortal<IpcAllocations>().add(ipcAllocations_[index] = std::make_shared<IpcAllocation>(ipc));
  } else {
    if (!fdServer_) fdServer_ = share::FdServer::get();
    files_.erase(index);  // An attempt that threw may have left one.
    const auto offered = files_.try_emplace(index, driver().exportVirtual(allocation.base)).first;
    entry.file = fdServer_->handleOf(offered->second.offer);
  }
  entry.kind = allocation.kind;
  entry.bytes = allocation.bytes;
  entry.retired = false;
  exports_[allocation.id] = {index, allocation.base};
  freeEntries_.pop_back();
  ++exportsMade_;
  return index;
}

void Exporter::retireFreed() {
  const std::lock_guard lock(mutex_);
  retireAndRecycle();
}

void Exporter::retireAndRecycle() {
  std::erase_if(exports_, [&](const auto& exported) {
    if (driver().inspect(exported.second.base).id == exported.first) return false;
    const int entry = exported.second.entry;
    retired_.push_back({entry, exportsMade_});
    table_.entries[entry].retired = true;
    ++table_.retirements;
    files_.erase(entry);
    return true;
  });
  std::erase_if(retired_, [&](const RetiredExport& retired) {
    if (table_.entries[retired.entry].importers != 0) return false;
    freeEntries_.push_back(retired.entry);
    ipcAllocations_.erase(retired.entry);
    return true;
  });
}

// Freed memory that peers should have unmapped by now. A call exports up to two buffers, so the last two calls' worth
// of retirements does not count: peers have had no chance to see them.
std::size_t Exporter::overdueBytes() const {
  std::size_t bytes = 0;
  for (const RetiredExport& retired : retired_) {
    if (exportsMade_ - retired.since >= 4) bytes += table_.entries[retired.entry].bytes;
  }
  return bytes;
}

Importer::~Importer() {
  for (auto& [entry, mapping] : mappings_) DeferredFreer::get().discard(std::move(mapping));
}

std::byte* Importer::addressOf(int owner, const ExportedBuffer& buffer) {
  if (buffer.address == nullptr || context_.layout.sameProcess(owner, context_.rank)) return buffer.address;
  ExportTable::Entry& entry = tables_[owner].entries.at(buffer.entry);
  const std::lock_guard lock(mutex_);
  auto found = mappings_.find(&entry);
  if (found == mappings_.end()) {
    const auto fetch = [&] { return share::fetchFiles(entry.file, owner, [&] { context_.member.health.check(); }); };
    Memory mapping = entry.kind == MemoryKind::Ipc ? importAllocation(entry.ipc)
                                                   : driver().importVirtual(fetch().front(), entry.bytes);
    mapping = listImporter(std::move(mapping), {context_.member.memory, &entry.importers}, context_.rank);
    found = mappings_.emplace(&entry, std::move(mapping)).first;
  }
  return found->second.get() + buffer.offset;
}

bool Importer::discardRetired() {
  std::uint64_t retirements = 0;
  for (const ExportTable& table : tables_) retirements += table.retirements;
  const std::lock_guard lock(mutex_);
  if (std::exchange(retirementsSeen_, retirements) == retirements) return false;
  return 0 < std::erase_if(mappings_, [](auto& mapped) {
           const bool retired = mapped.first->retired;
           if (retired) DeferredFreer::get().discard(std::move(mapped.second));
           return retired;
         });
}

}  // namespace tutti::gpu
