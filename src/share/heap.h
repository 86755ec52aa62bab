// The host memory of ncclMemAlloc, which other processes can map.
//
// It is cut from a few large segments of shared memory that are never unmapped. So a peer maps each segment once, and
// need not be told of a free: that only returns the pages to the system.
#pragma once

#include "share/fd_server.h"

namespace tutti::share {

struct Segment {
  explicit Segment(std::size_t bytes) : memory(SharedMemory::createFiles("tutti-buffers", bytes)) {}

  SharedMemory memory;
  FdOffer offer{memory.files()};
};

// Whole zeroed pages. Dropping them gives them back to the system, whoever maps them.
std::shared_ptr<std::byte> allocate(std::size_t bytes);
// The segment that holds the whole buffer, or null. It takes no lock and makes no system call.
const Segment* findInHeap(std::span<const std::byte> buffer);

inline bool contains(std::span<const std::byte> outer, std::span<const std::byte> inner) {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(inner.data()) - reinterpret_cast<std::uintptr_t>(outer.data());
  return offset <= outer.size() && inner.size() <= outer.size() - offset;
}

}  // namespace tutti::share
