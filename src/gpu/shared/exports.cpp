#include "gpu/shared/exports.h"

#include "gpu/lifetime/deferred_freer.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

// While peers still map more freed memory than this, new buffers are staged instead of exported.
constexpr std::size_t kMostOverdueBytes = 256 * kMiB;
constexpr Duration kLenderInterval = 20ms;

}  // namespace

Exporter::~Exporter() {
  for (const auto& [id, exported] : exports_) table_.entries[exported.entry].retired = true;
  ++table_.retirements;
  for (const auto& [entry, lent] : lent_) {
    if (lent->isMapped()) DeferredFreer::get().keepWhile({lent, lent->allocation.base}, lent->isMapped);
  }
}

std::optional<ExportedBuffer> Exporter::exportBuffer(const std::byte* address, std::size_t bytes) {
  if (bytes == 0) return ExportedBuffer{};
  ExportedBuffer exportedBuffer{const_cast<std::byte*>(address), 0, 0};
  if (context_.layout.oneProcess()) return exportedBuffer;
  const Allocation allocation = driver().inspect(address);
  exportedBuffer.offset = address - allocation.base;
  if (allocation.kind == MemoryKind::Private || exportedBuffer.offset + bytes > allocation.bytes) return std::nullopt;

  const std::lock_guard lock(mutex_);
  const auto known = exports_.find(allocation.id);
  const std::optional<int> entry = known != exports_.end() ? known->second.entry : add(allocation);
  if (!entry) return std::nullopt;
  exportedBuffer.entry = *entry;
  return exportedBuffer;
}

std::optional<int> Exporter::add(const Allocation& allocation) {
  sweep();
  const bool isIpc = allocation.kind == MemoryKind::Ipc;
  if (isIpc && sparesImporters_ && LentAllocation::someAreFreedButMapped()) return std::nullopt;
  if (freeEntries_.empty() && entriesUsed_ < std::ssize(table_.entries)) freeEntries_.push_back(entriesUsed_++);
  if (freeEntries_.empty() || overdueBytes() > kMostOverdueBytes) return std::nullopt;
  const int index = freeEntries_.back();
  ExportTable::Entry& entry = table_.entries[index];
  if (isIpc) {
    entry.ipc = exportAllocation(allocation.base, allocation.bytes);
    lent_[index] = LentAllocation::record(allocation, watchImporters({context_.memory, &entry.importers}, context_));
  } else {
    FileDescriptor file = driver().exportVirtual(allocation.base);
    const std::lock_guard lock(filesMutex_);
    files_[index] = std::move(file);
  }
  if (allocation.kind == MemoryKind::Virtual && !fdServer_.joinable()) {
    table_.fdServerName = randomWord();
    auto listener = std::make_shared<LocalSocket>(LocalSocket::listen(table_.fdServerName));
    fdServer_ = startThread("tutti-fds", [this, listener](const std::stop_token& stop) { lend(*listener, stop); });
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
  sweep();
}

void Exporter::sweep() {
  std::erase_if(exports_, [&](const auto& exported) {
    if (driver().inspect(exported.second.base).id == exported.first) return false;
    retire(exported.second.entry);
    return true;
  });
  std::erase_if(retirees_, [&](const Retiree& retiree) {
    if (table_.entries[retiree.entry].importers != 0) return false;
    freeEntries_.push_back(retiree.entry);
    lent_.erase(retiree.entry);
    return true;
  });
}

void Exporter::retire(int entry) {
  retirees_.push_back({entry, exportsMade_});
  table_.entries[entry].retired = true;
  ++table_.retirements;
  const std::lock_guard lock(filesMutex_);
  files_.erase(entry);
}

// Peers have had no chance to unmap what was retired within the last call or two.
std::size_t Exporter::overdueBytes() const {
  std::size_t bytes = 0;
  for (const Retiree& retiree : retirees_) {
    if (exportsMade_ - retiree.since >= 4) bytes += table_.entries[retiree.entry].bytes;
  }
  return bytes;
}

void Exporter::lend(const LocalSocket& listener, const std::stop_token& stop) {
  try {
    while (!stop.stop_requested()) {
      if (!listener.readableWithin(kLenderInterval)) continue;
      const LocalSocket borrower = listener.accept();
      int entry = 0;
      if (!borrower || !borrower.readableWithin(1s) || !borrower.receive(entry)) continue;
      const std::lock_guard lock(filesMutex_);
      if (const auto found = files_.find(entry); found != files_.end()) borrower.sendFile(found->second);
    }
  } catch (...) {
    context_.helperFault.report(currentError());
  }
}

Importer::~Importer() {
  for (auto& [entry, mapping] : mappings_) DeferredFreer::get().discard(std::move(mapping));
}

std::byte* Importer::addressOf(int owner, const ExportedBuffer& exportedBuffer) {
  if (exportedBuffer.address == nullptr || context_.layout.sameProcess(owner, context_.rank))
    return exportedBuffer.address;
  ExportTable::Entry& entry = tables_[owner].entries.at(exportedBuffer.entry);
  const std::lock_guard lock(mutex_);
  auto found = mappings_.find(&entry);
  if (found == mappings_.end()) {
    Memory mapping = listImporter(map(owner, exportedBuffer.entry), {context_.memory, &entry.importers}, context_.rank);
    found = mappings_.emplace(&entry, std::move(mapping)).first;
  }
  return found->second.get() + exportedBuffer.offset;
}

Memory Importer::map(int owner, int entry) const {
  const ExportTable::Entry& exported = tables_[owner].entries[entry];
  if (exported.kind == MemoryKind::Ipc) return importAllocation(exported.ipc);
  FileDescriptor file;
  if (const LocalSocket fdServer = LocalSocket::connect(tables_[owner].fdServerName);
      fdServer && fdServer.send(entry)) {
    while (!fdServer.readableWithin(kLenderInterval)) context_.health.check();
    file = fdServer.receiveFile();
  }
  if (!file)
    throw Error::namingRank(Status::RemoteError, text("rank {} no longer has the buffer that it passed", owner));
  return driver().importVirtual(file, exported.bytes);
}

bool Importer::discardRetired() {
  std::uint64_t retirements = 0;
  for (const ExportTable& table : tables_) retirements += table.retirements;
  const std::lock_guard lock(mutex_);
  if (std::exchange(retirementsSeen_, retirements) == retirements) return false;
  const std::size_t before = mappings_.size();
  for (auto mapped = mappings_.begin(); mapped != mappings_.end();) {
    const bool retired = mapped->first->retired;
    if (retired) DeferredFreer::get().discard(std::move(mapped->second));
    mapped = retired ? mappings_.erase(mapped) : std::next(mapped);
  }
  return mappings_.size() < before;
}

}  // namespace tutti::gpu
