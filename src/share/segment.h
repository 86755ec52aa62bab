// Host memory that other processes can map.
#pragma once

#include "share/fd_server.h"

namespace tutti::share {

inline std::size_t systemPageBytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

struct Segment {
  explicit Segment(std::size_t bytes)
      : memory(SharedMemory::createFiles("tutti-buffers", bytes)), loan(memory.files()) {}

  SharedMemory memory;
  FdOffer loan;
};

struct HeapLocation {
  std::uint64_t loan;
  std::uint64_t offset;
};

inline bool contains(std::span<const std::byte> outer, std::span<const std::byte> inner) {
  const std::size_t offset =
      reinterpret_cast<std::uintptr_t>(inner.data()) - reinterpret_cast<std::uintptr_t>(outer.data());
  return offset <= outer.size() && inner.size() <= outer.size() - offset;
}

}  // namespace tutti::share
