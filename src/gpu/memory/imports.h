// Maps other processes' cudaMalloc allocations by IPC handle, and records who maps what.
#pragma once

#include <atomic>
#include <functional>

#include "executor/executor.h"
#include "gpu/driver/driver.h"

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

// In shared memory: a bit for each rank that maps an allocation.
using Importers = std::atomic<std::uint64_t>;

constexpr std::uint64_t importerBit(int rank) { return std::uint64_t{1} << rank; }

// Sets the rank's bit until the mapping has been closed.
Memory listImporter(Memory mapping, std::shared_ptr<Importers> importers, int rank);
// Gives a test of whether a live process's rank has its bit set. It may outlast the communicator.
std::function<bool()> watchImporters(std::shared_ptr<Importers> importers, const Membership& member);

}  // namespace tutti::gpu
