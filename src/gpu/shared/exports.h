// Lets the rank that serves a call reach the buffers of ranks in other processes.
//
// A mapping keeps its memory alive, and nothing says when a program frees a buffer. So the owner checks its exports
// now and then and retires those that are gone, and the peers then unmap them. A peer that meets a new buffer first may
// have to unmap in the call, which waits for its device. That cannot end if a sibling's stream is waiting for the call.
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

  std::atomic<std::uint64_t> retirements;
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
  // From now on no peer has to unmap in a call.
  void forbidUnmapInCalls() { forbidsUnmapInCalls_ = true; }

 private:
  struct Export {
    int entry;
    std::byte* base;
  };
  struct Retiree {
    int entry;
    std::uint64_t since;  // In exports made.
  };

  struct OfferedFile {
    OfferedFile(FileDescriptor exported, Health& fault) : file(std::move(exported)), offer({&file, 1}, &fault) {}

    FileDescriptor file;
    share::FdOffer offer;
  };

  std::optional<int> add(const Allocation& allocation);
  void sweep();
  std::size_t overdueBytes() const;

  const RankContext& context_;
  ExportTable& table_;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Export> exports_;  // By allocation id.
  std::vector<Retiree> retirees_;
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
