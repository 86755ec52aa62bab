// Lets the leader, which launches the kernel for all ranks of a GPU, map the buffers of ranks in other processes.
//
// A buffer's owner (Exporter) describes its whole allocation in an entry of a table in shared memory. A peer (Importer)
// maps the entry on first use, sets its bit in `importers`, and caches the mapping.
//
// A mapping keeps its memory alive, and CUDA does not report a free. So the owner checks its exports periodically and
// retires those that are gone, and the peers then unmap them. A retired entry is reused only once no bit is set.
//
// A new allocation may overlap a freed one that a peer still maps. The peer must then unmap inside its call, which
// waits for its device. That would deadlock if a sibling (another rank in the peer's process) had a stream waiting for
// that call. So where there may be siblings, owners stage new buffers for as long as a freed one is mapped.
#pragma once

#include <mutex>
#include <optional>
#include <unordered_map>

#include "gpu/memory/imports.h"
#include "gpu/stream/rank_context.h"
#include "share/fd_server.h"

namespace tutti::gpu {

struct ExportedBuffer {
  std::byte* address;  // In its owner's process.
  std::uint64_t offset;
  std::int32_t entry;
};

struct ExportTable {
  struct Entry {
    Importers importers;
    std::atomic<bool> retired;
    MemoryKind kind;
    std::size_t bytes;
    IpcExport ipc;         // For MemoryKind::Ipc.
    share::FdHandle file;  // For MemoryKind::Virtual.
  };

  std::atomic<std::uint64_t> retirements;  // A count, so that peers need not scan the entries.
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
  // From now on, refuses a new buffer if a peer might have to unmap in order to map it.
  void forbidUnmapInCalls() { forbidsUnmapInCalls_ = true; }

 private:
  struct Export {
    int entry;
    std::byte* base;
  };
  struct RetiredExport {
    int entry;
    std::uint64_t since;  // `exportsMade_` when it was retired.
  };

  struct OfferedFile {
    explicit OfferedFile(FileDescriptor exported) : file(std::move(exported)), offer({&file, 1}) {}

    FileDescriptor file;
    share::FdOffer offer;
  };

  std::optional<int> add(const Allocation& allocation);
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
  int entriesUsed_ = 0;
  std::uint64_t exportsMade_ = 0;
};

class Importer {
 public:
  Importer(const RankContext& context, std::span<ExportTable> tables) : context_(context), tables_(tables) {}
  Importer(const Importer&) = delete;
  Importer& operator=(const Importer&) = delete;
  ~Importer();

  std::byte* addressOf(int owner, const ExportedBuffer& buffer);
  // Hands retired mappings to the deferred freer, and says whether there were any.
  bool discardRetired();

 private:
  const RankContext& context_;
  std::span<ExportTable> tables_;
  std::mutex mutex_;
  std::unordered_map<const ExportTable::Entry*, Memory> mappings_;
  std::uint64_t retirementsSeen_ = 0;
};

}  // namespace tutti::gpu
