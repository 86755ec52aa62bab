// Memory that processes share by passing its descriptors.
#pragma once

#include <memory>
#include <optional>
#include <span>

#include "base/os/files.h"

namespace tutti {

// Zeroed memory with no name in any file system, so that a crash leaves nothing behind.
class SharedMemory {
 public:
  enum Access { kReadWrite, kReadOnly };

  static constexpr std::size_t kMostFiles = 64;

  static FileDescriptor createFile(const char* label, std::size_t bytes);
  // The kernel holds shared memory to `ulimit -f`, so more than that takes several files. Only the first has the label.
  static std::vector<FileDescriptor> createFiles(const char* label, std::size_t bytes);
  // The most that createFiles can give.
  static std::size_t mostBytes();

  explicit SharedMemory(std::vector<FileDescriptor> files, Access access = kReadWrite);
  explicit SharedMemory(FileDescriptor file, Access access = kReadWrite);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory() = default;

  // Maps the files one after another. The result needs none of them to stay open.
  struct Mapping {
    std::shared_ptr<std::byte> start;
    std::size_t bytes;
  };
  static Mapping map(std::span<const FileDescriptor> files, Access access = kReadWrite);

  std::byte* data() const { return mapping_.start.get(); }
  std::size_t size() const { return mapping_.bytes; }
  std::span<const FileDescriptor> files() const { return files_; }
  // The first file, on which the locks are taken.
  const FileDescriptor& file() const { return files_.front(); }

  // Takes the record lock on byte `index`. The kernel drops it when this process dies, and a forked child does not
  // inherit it, so it tells other processes that this one lives. Closing any descriptor of the file drops it too.
  void holdLock(int index) const;
  bool lockedByAnother(int index) const { return holderOfLock(index).has_value(); }
  // The other process that holds the lock, by its pid in this process's pid namespace, or 0 if it has none there.
  std::optional<int> holderOfLock(int index) const;

 private:
  std::vector<FileDescriptor> files_;
  Mapping mapping_;
};

// Zeroed pages for pinning. They are mapped as shared, since after a fork a write would move a copy-on-write page.
std::shared_ptr<std::byte> makePrivatePages(std::size_t bytes);

// Whether the CPU can read the byte, found without a fault.
bool isReadable(const void* address);

}  // namespace tutti
