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

// A process's ranks share one mapping. The driver refuses while this process still maps freed memory that the owner had
// in the same place. That mapping is then closed at once, whoever holds it, although closing may wait for the device.
Memory importAllocation(const IpcExport& exported);

}  // namespace tutti::gpu
