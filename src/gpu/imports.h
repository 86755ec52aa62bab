// Maps other processes' allocations.
#pragma once

#include "gpu/driver.h"

namespace tutti::gpu {

struct IpcExport {
  IpcHandle handle;
  std::uint64_t process;
  std::uint64_t id;
  std::uintptr_t base;  // In that process.
  std::size_t bytes;
};

IpcExport exportAllocation(std::byte* base, std::size_t bytes);

// Maps it for the current device, whose ranks share one mapping. The driver refuses while that device still maps freed
// memory that the owner had in the same place. That mapping is then closed at once, whoever holds it, although closing
// may wait for the device. So an owner must not free what a peer may still use.
Memory importAllocation(const IpcExport& exported);

}  // namespace tutti::gpu
