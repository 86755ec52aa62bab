#include "gpu/shared/exports.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>

#include <bit>
#include <set>

#include "base/immortal.h"
#include "base/log.h"
#include "gpu/lifetime/deferred_freer.h"

namespace tutti::gpu {
namespace {

// While peers still map more freed memory than this, and than a quarter of what is free, new buffers are staged.
constexpr std::size_t kMostOverdueBytes = 256 * kMiB;
// A mirror starts at a multiple of its half size, so a buffer of up to that size lies wholly within one.
constexpr std::size_t kLeastHalfMirrorBytes = 1024 * kMiB;

constinit std::atomic<std::size_t> closableTotal = 0;
constinit std::atomic<int> closedButMappedTables = 0;

// Each exported allocation of virtual memory has a descriptor, which keeps it alive. A forked child, such as a data
// loader's worker, would go on doing so after the free. So it gets /dev/null under those numbers.
class ExportedDescriptors {
 public:
  ExportedDescriptors() {
    pthread_atfork([] { immortal<ExportedDescriptors>().mutex_.lock(); },
                   [] { immortal<ExportedDescriptors>().mutex_.unlock(); },
                   [] { immortal<ExportedDescriptors>().dropInChild(); });
  }

  void add(int descriptor) {
    const std::lock_guard lock(mutex_);
    descriptors_.insert(descriptor);
  }

  void remove(int descriptor) {
    const std::lock_guard lock(mutex_);
    descriptors_.erase(descriptor);
  }

  // The program needs some too.
  bool canSpareOne() {
    const std::lock_guard lock(mutex_);
    rlimit limit{};
    return getrlimit(RLIMIT_NOFILE, &limit) == 0 && descriptors_.size() < limit.rlim_cur / 2;
  }

 private:
  void dropInChild() {
    const FileDescriptor nothing(descriptors_.empty() ? -1 : open("/dev/null", O_RDONLY | O_CLOEXEC));
    for (const int descriptor : descriptors_) dup3(nothing.get(), descriptor, O_CLOEXEC);
    descriptors_.clear();
    mutex_.unlock();
  }

  std::mutex mutex_;
  std::set<int> descriptors_;
};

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

bool ExportTable::hasFreedButMapped() const {
  return std::any_of(entries.begin(), entries.begin() + entriesUsed,
                     [](const Entry& entry) { return entry.retired && entry.importers != 0; });
}

Exporter::OfferedFile::OfferedFile(FileDescriptor exported) : file(std::move(exported)), offer({&file, 1}) {
  immortal<ExportedDescriptors>().add(file.get());
}

Exporter::OfferedFile::~OfferedFile() { immortal<ExportedDescriptors>().remove(file.get()); }

Exporter::~Exporter() {
  table_.isClosed = true;
  for (const auto& [id, exported] : exports_) table_.entries[exported.entry].retired = true;
  ++table_.retirements;
  for (const auto& [entry, ipc] : ipcAllocations_) {
    if (ipc->isMapped()) DeferredFreer::get().keepWhile({ipc, ipc->allocation.base}, ipc->isMapped);
  }
  std::vector<std::function<bool()>> mapped;
  for (ExportTable::Entry& entry : std::span(table_.entries).first(table_.entriesUsed)) {
    if (entry.importers == 0) continue;
    mapped.push_back(watchImporters({context_.member.memory, &entry.importers}, context_.member));
  }
  if (mapped.empty()) return;
  ++closedButMappedTables;
  DeferredFreer::get().keepWhile({nullptr, [](std::byte*) { --closedButMappedTables; }}, [mapped = std::move(mapped)] {
    return std::ranges::any_of(mapped, [](const auto& isMapped) { return isMapped(); });
  });
}

bool Exporter::someAreClosedButMapped() { return closedButMappedTables != 0; }

std::optional<ExportedBuffer> Exporter::exportBuffer(const std::byte* address, std::size_t bytes) {
  if (bytes == 0) return ExportedBuffer{};
  ExportedBuffer buffer{const_cast<std::byte*>(address), 0, 0};
  if (context_.layout.oneProcess()) return buffer;
  const std::lock_guard lock(mutex_);
  bool isNew = false;
  int previous = 0;
  for (const std::byte* next = address; next < address + bytes; ++buffer.entryCount) {
    Allocation allocation = driver().inspect(next);
    const auto tracking = allocation.kind == MemoryKind::Private ? driver().trackVirtual(next) : nullptr;
    if (tracking) allocation = driver().inspect(next);
    next = allocation.base + allocation.bytes;
    const bool holdsAll = buffer.entryCount == 0 && next >= address + bytes;
    if (allocation.kind == MemoryKind::Private || (allocation.kind == MemoryKind::Ipc && !holdsAll))
      return std::nullopt;

    const auto known = exports_.find(allocation.id);
    // What was freed in its place must be retired before a peer hears of it.
    if (known == exports_.end() && !std::exchange(isNew, true)) retireAndRecycle();
    const std::optional<int> entry = known != exports_.end() ? known->second.entry : add(allocation);
    if (!entry) return std::nullopt;
    if (buffer.entryCount == 0) {
      buffer.firstEntry = *entry;
    } else {
      table_.entries[previous].next.store(*entry, std::memory_order_relaxed);
    }
    previous = *entry;
  }
  exportsMade_ += isNew ? 1 : 0;
  return buffer;
}

bool Exporter::mayAdd(const Allocation& allocation) {
  if (freeEntries_.empty() && table_.entriesUsed < std::ssize(table_.entries))
    freeEntries_.push_back(table_.entriesUsed++);
  const std::size_t overdue = overdueBytes();
  if (freeEntries_.empty() || (overdue > kMostOverdueBytes && overdue > driver().freeBytes() / 4)) return false;
  if (allocation.kind == MemoryKind::Virtual) return immortal<ExportedDescriptors>().canSpareOne();
  return !forbidsUnmapInCalls_ || !immortal<IpcAllocations>().someAreFreedButMapped();
}

std::optional<int> Exporter::add(const Allocation& allocation) {
  if (!mayAdd(allocation)) {
    log::info(log::Topic::Alloc, "staging a new buffer: peers still map freed ones, or too many are exported");
    return std::nullopt;
  }
  const int index = freeEntries_.back();
  ExportTable::Entry& entry = table_.entries[index];
  if (allocation.kind == MemoryKind::Ipc) {
    entry.ipc = exportAllocation(allocation.base, allocation.bytes);
    const IpcAllocation ipc{allocation, watchImporters({context_.member.memory, &entry.importers}, context_.member)};
    immortal<IpcAllocations>().add(ipcAllocations_[index] = std::make_shared<IpcAllocation>(ipc));
  } else {
    if (!fdServer_) fdServer_ = share::FdServer::get();
    try {
      const auto offered = files_.try_emplace(index, driver().exportVirtual(allocation.base)).first;
      entry.file = fdServer_->handleOf(offered->second.offer);
    } catch (const Error& error) {  // The program may itself have imported the memory.
      log::info(log::Topic::Alloc, text("staging a new buffer: {}", error.what()));
      return std::nullopt;
    }
  }
  entry.kind = allocation.kind;
  entry.base = reinterpret_cast<std::uintptr_t>(allocation.base);
  entry.bytes = allocation.bytes;
  entry.retired = false;
  exports_[allocation.id] = {index, allocation.base, driver().trackVirtual(allocation.base)};
  freeEntries_.pop_back();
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
  for (auto& [entry, mapping] : mappings_) retired_.push_back(std::move(mapping));
  for (Mapping& mapping : retired_) discard(std::move(mapping));
}

void Importer::discard(Mapping mapping) {
  if (mapping.kind == MemoryKind::Virtual) {
    DeferredFreer::get().discardVirtual(std::make_shared<Mapping>(std::move(mapping)));
  } else {
    DeferredFreer::get().discard(std::make_shared<Mapping>(std::move(mapping)));
  }
}

Importer::Mapping& Importer::mappingOf(int owner, ExportTable::Entry& entry) {
  if (const auto found = mappings_.find(&entry); found != mappings_.end()) return found->second;
  Memory listing = listImporter(nullptr, {context_.member.memory, &entry.importers}, context_.rank);
  return mappings_[&entry] = {owner, entry.kind, std::move(listing), {}};
}

std::byte* Importer::addressOf(int owner, const ExportedBuffer& buffer, bool forGraph) {
  if (buffer.address == nullptr || context_.layout.sameProcess(owner, context_.rank)) return buffer.address;
  ExportTable::Entry& entry = tables_[owner].entries.at(buffer.firstEntry);
  const std::lock_guard lock(mutex_);
  if (entry.kind == MemoryKind::Virtual) return mapSideBySide(owner, buffer);
  Mapping& mapping = mappingOf(owner, entry);
  Memory& memory = mapping.byMirror[nullptr];
  if (!memory) {
    memory = importAllocation(entry.ipc);
    closableTotal += entry.bytes;
    mapping.closable = {memory.get(), [bytes = entry.bytes](void*) { closableTotal -= bytes; }};
  }
  if (forGraph) mapping.closable.reset();
  return memory.get() + (reinterpret_cast<std::uintptr_t>(buffer.address) - entry.base);
}

std::byte* Importer::mapSideBySide(int owner, const ExportedBuffer& buffer) {
  const auto forEachEntry = [&](const auto& visit) {
    for (int index = buffer.firstEntry, count = 0; count < buffer.entryCount; ++count) {
      ExportTable::Entry& entry = tables_[owner].entries.at(index);
      visit(entry);
      index = entry.next.load(std::memory_order_relaxed);
    }
  };
  std::size_t bytes = 0;
  forEachEntry([&](const ExportTable::Entry& entry) { bytes += entry.bytes; });
  const std::size_t half = std::max(kLeastHalfMirrorBytes, std::bit_ceil(bytes));
  const std::uintptr_t start = roundDown(tables_[owner].entries[buffer.firstEntry].base, half);
  Memory& mirror = mirrors_[{owner, start, half}];
  if (!mirror) mirror = driver().reserveAddresses(2 * half);

  releaseRetired();  // A freed allocation may still be mapped where a new one goes.
  forEachEntry([&](ExportTable::Entry& entry) {
    Memory& memory = mappingOf(owner, entry).byMirror[mirror.get()];
    if (memory) return;
    const auto files = share::fetchFiles(entry.file, owner, [&] { context_.member.health.check(); });
    Memory mapped = driver().mapAt(mirror.get() + (entry.base - start), files.front(), entry.bytes);
    std::byte* const address = mapped.get();
    memory = {address, [kept = mirror, mapped = std::move(mapped)](std::byte*) mutable { mapped.reset(); }};
  });
  return mirror.get() + (reinterpret_cast<std::uintptr_t>(buffer.address) - start);
}

// A program frees a buffer only after its calls have ended, so no kernel still uses it, unless those calls failed.
void Importer::releaseRetired() {
  std::uint64_t retirements = 0;
  for (const ExportTable& table : tables_) retirements += table.retirements;
  if (std::exchange(retirementsSeen_, retirements) == retirements) return;
  for (auto next = mappings_.begin(); next != mappings_.end();) {
    const auto mapped = next++;
    if (!mapped->first->retired) continue;
    Mapping& mapping = mapped->second;
    if (mapping.kind == MemoryKind::Ipc || tables_[mapping.owner].isClosed || context_.member.health.failed())
      retired_.push_back(std::move(mapping));
    mappings_.erase(mapped);
  }
}

// The deferred freer may call closeMappings() under its own lock, so it is not called under this one.
bool Importer::discardRetired() {
  std::unique_lock lock(mutex_);
  releaseRetired();
  std::vector<Mapping> retired = std::exchange(retired_, {});
  lock.unlock();
  for (Mapping& mapping : retired) discard(std::move(mapping));
  return !retired.empty();
}

std::size_t Importer::closableBytes() { return closableTotal; }

void Importer::closeMappings() {
  const std::lock_guard lock(mutex_);
  std::erase_if(mappings_, [](const auto& mapped) { return mapped.second.closable != nullptr; });
}

}  // namespace tutti::gpu
