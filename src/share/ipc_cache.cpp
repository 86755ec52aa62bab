#include "share/ipc_cache.h"

#include "base/error.h"
#include "share/heap.h"

namespace tutti::share {

std::optional<ExportedBuffer> IpcCache::exportBuffer(std::span<const std::byte> buffer, bool toOtherProcesses) {
  if (!toOtherProcesses || buffer.empty()) return ExportedBuffer{buffer.data(), {}, 0};
  const std::optional<HeapLocation> peerInfo = findInHeap(buffer);
  if (!peerInfo) return std::nullopt;
  if (!fdServer_) fdServer_ = FdServer::get();
  return ExportedBuffer{buffer.data(), fdServer_->ticketFor(peerInfo->loan), peerInfo->offset};
}

// It keeps no descriptor, of which a rank with many peers would run out.
const std::shared_ptr<std::byte>& IpcCache::segmentOf(int owner, const ExportedBuffer& exportedBuffer) {
  if (const auto known = segments_.find(exportedBuffer.ticket.loan); known != segments_.end()) return known->second;
  const std::vector<FileDescriptor> files = borrow(exportedBuffer.ticket, interruption_);
  if (files.empty())
    throw Error::namingRank(Status::RemoteError, text("rank {} no longer has the buffer that it passed", owner));
  return segments_.emplace(exportedBuffer.ticket.loan, SharedMemory::map(files).start).first->second;
}

}  // namespace tutti::share
