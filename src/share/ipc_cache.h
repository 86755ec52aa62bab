// Exports a CPU rank's buffers to the other ranks of its host, and caches its mappings of theirs.
#pragma once

#include <unordered_map>

#include "share/fd_server.h"

namespace tutti::share {

// Plain data, to be given to peers.
struct ExportedBuffer {
  const std::byte* address;  // In its owner's process.
  FdHandle segment;
  std::uint64_t offset;
};

class IpcCache {
 public:
  // `interruption` is called while waiting for another process, and may throw.
  explicit IpcCache(std::function<void()> interruption) : interruption_(std::move(interruption)) {}

  // Threads of one process can read any buffer. For other processes it gives nothing unless the buffer is in the heap.
  std::optional<ExportedBuffer> exportBuffer(std::span<const std::byte> buffer, bool toOtherProcesses);
  // Maps the segment of another process's buffer, and gives its start. The mapping is kept. A heap has few segments
  // and reuses them, so the mappings do not grow with the number of buffers.
  const std::shared_ptr<std::byte>& segmentOf(int owner, const ExportedBuffer& buffer);

 private:
  std::function<void()> interruption_;
  std::shared_ptr<FdServer> fdServer_;
  std::unordered_map<std::uint64_t, std::shared_ptr<std::byte>> segments_;  // By offer.
};

}  // namespace tutti::share
