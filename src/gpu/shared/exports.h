// Lets the leader, which launches the kernel for all ranks of a GPU, map the buffers of ranks in other processes.
//
// A buffer's owner (Exporter) describes its whole allocation in an entry of a table in shared memory. A peer (Importer)
// maps the entry on first use, sets its bit in `importers`, and caches the mapping.
//
// A buffer in virtual memory may span several allocations, as in PyTorch's expandable segments. Each has an entry,
// which names the next, and a peer maps them side by side in a range of addresses that mirrors the owner's.
//
// A mapping keeps its memory alive, and CUDA does not report a free. So the owner checks its exports periodically and
// retires those that are gone, and the peers then unmap them. A retired entry is reused only once no bit is set.
// Unmapping virtual memory waits for nothing, but closing an IPC mapping waits for the device, and so is deferred.
//
// A new IPC allocation may overlap a freed one that a peer still maps. The peer must then unmap inside its call, which
// waits for its device. That would deadlock if a sibling (another rank in the peer's process) had a stream waiting for
// that call. So where there may be siblings, owners stage new buffers for as long as a freed one is mapped.
#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "gpu/memory/imports.h"
#include "gpu/stream/rank_context.h"
#include "share/fd_server.h"

namespace tutti::gpu {

struct ExportedBuffer {
  std::byte* address;  // In its owner's process.
  std::int32_t firstEntry;
  std::int32_t entryCount;
};

struct ExportTable {
  struct Entry {
    Importers importers;
    std::atomic<bool> retired;
    std::atomic<int> next;  // The entry of the allocation that follows, if a buffer has spanned the two.
    MemoryKind kind;
    std::uintptr_t base;  // In its owner's process.
    std::size_t bytes;
    IpcExport ipc;         // For MemoryKind::Ipc.
    share::FdHandle file;  // For MemoryKind::Virtual.
  };

  bool hasFreedButMapped() const;

  std::atomic<std::uint64_t> retirements;  // A count, so that peers need not scan the entries.
  std::atomic<int> entriesUsed;
  std::atomic<bool> isClosed;  // The owner has gone, perhaps with calls under way.
  bool ownerMayHaveSiblings;
  std::array<Entry, 4096> entries;
};

// An allocation that was exported by IPC handle. It is on this process's list for as long as anyone holds this.
struct IpcAllocation {
  Allocation allocation;
  std::function<bool()> isMapped;
};

class Exporter {
 public:
  Exporter(const RankContext& context, ExportTable& table) : context_(context), table_(table) {}
  Exporter(const Exporter&) = delete;
  Exporter& operator=(const Exporter&) = delete;
  ~Exporter();

  // Nothing if other processes cannot be given the buffer.
  std::optional<ExportedBuffer> exportBuffer(const std::byte* address, std::size_t bytes);
  void retireFreed();
  // Whether peers have yet to unmap the buffers of an Exporter of this process that has gone.
  static bool someAreClosedButMapped();
  // From now on, refuses a new buffer if a peer might have to unmap in order to map it.
  void forbidUnmapInCalls() { forbidsUnmapInCalls_ = true; }

 private:
  struct Export {
    int entry;
    std::byte* base;
    std::shared_ptr<void> tracking;  // From Driver::trackVirtual().
  };
  struct RetiredExport {
    int entry;
    std::uint64_t since;  // `exportsMade_` when it was retired.
  };

  struct OfferedFile {
    explicit OfferedFile(FileDescriptor exported);
    ~OfferedFile();

    FileDescriptor file;
    share::FdOffer offer;
  };

  std::optional<int> add(const Allocation& allocation);
  bool mayAdd(const Allocation& allocation);
  void retireAndRecycle();
  std::size_t overdueBytes() const;

  const RankContext& context_;
  ExportTable& table_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Export> exports_;  // By allocation id.
  std::vector<RetiredExport> retired_;
  std::unordered_map<int, std::shared_ptr<IpcAllocation>> ipcAllocations_;  // By entry.
  std::unordered_map<int, OfferedFile> files_;                              // By entry.
  std::shared_ptr<share::FdServer> fdServer_;
  bool forbidsUnmapInCalls_ = false;
  std::vector<int> freeEntries_;
  std::uint64_t exportsMade_ = 0;
};

class Importer {
 public:
  Importer(const RankContext& context, std::span<ExportTable> tables) : context_(context), tables_(tables) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  // If `forGraph`, the mapping stays until its owner frees the memory.
  std::byte* addressOf(int owner, const ExportedBuffer& buffer, bool forGraph);
  // Unmaps what has been retired, or hands it to the deferred freer. Says whether there was any of the latter.
  bool discardRetired();
  // Of this process's IPC mappings that no graph uses, whether the deferred freer has them or not.
  static std::size_t closableBytes();
  // Closes those of this communicator, which waits for the device. They are made again when they are next needed.
  void closeMappings();

 private:
  struct Mapping {
    int owner;
    MemoryKind kind;
    std::shared_ptr<void> listing;          // Among the entry's importers. It outlives the memory.
    std::map<std::byte*, Memory> byMirror;  // An IPC mapping is in none.
    std::shared_ptr<void> closable{};       // Counts it in closableBytes().
  };

  static void discard(Mapping mapping);

  Mapping& mappingOf(int owner, ExportTable::Entry& entry);
  std::byte* mapSideBySide(int owner, const ExportedBuffer& buffer);
  void releaseRetired();

  const RankContext& context_;
  std::span<ExportTable> tables_;
  std::mutex mutex_;
  std::unordered_map<const ExportTable::Entry*, Mapping> mappings_;
  std::map<std::tuple<int, std::uintptr_t, std::size_t>, Memory> mirrors_;  // By owner, start there and size.
  std::vector<Mapping> retired_;                                            // On their way to the deferred freer.
  std::uint64_t retirementsSeen_ = 0;
};

}  // namespace tutti::gpu
