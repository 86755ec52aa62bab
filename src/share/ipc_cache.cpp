#include "share/ipc_cache.h"

#include "share/heap.h"

namespace tutti::share {

std::optional<ExportedBuffer> IpcCache::exportBuffer(std::span<const std::byte> buffer, bool toOtherProcesses) {
  if (!toOtherProcesses || buffer.empty()) return ExportedBuffer{buffer.data(), {}, 0};
  const Segment* segment = findInHeap(buffer);
  if (segment == nullptr) return std::nullopt;
  if (!fdServer_) fdServer_ = FdServer::get();
  const std::uint64_t offset = buffer.data() - segment->memory.data();
  return ExportedBuffer{buffer.data(), fdServer_->handleOf(segment->offer), offset};
}

// The descriptors are closed once mapped, or a rank with many peers would run out of them.
const std::shared_ptr<std::byte>& IpcCache::segmentOf(int owner, const ExportedBuffer& buffer) {
  std::shared_ptr<std::byte>& start = segments_[buffer.segment.offer];
  if (!start) start = SharedMemory::map(fetchFiles(buffer.segment, owner, interruption_)).start;
  return start;
}

}  // namespace tutti::share
