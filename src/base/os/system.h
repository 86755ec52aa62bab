// Owners of operating-system resources, and facts about this process.
#pragma once

#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace tutti {

class Settings;

class FileDescriptor {
 public:
  FileDescriptor() = default;
  explicit FileDescriptor(int number) : number_(number) {}
  FileDescriptor(FileDescriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  FileDescriptor& operator=(FileDescriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~FileDescriptor();

  int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }

 private:
  int number_ = -1;
};

// A new descriptor takes the lowest free number, so if the program has closed 0, 1 or 2, what it prints would go into
// ours. This fills those numbers with placeholders that act as closed descriptors do: reads and writes fail with EBADF,
// and exec closes them. Call it before opening or receiving a descriptor, or calling a library that does.
void reserveStandardDescriptors();

// While one lives, a write by this thread beyond `ulimit -f` fails with EFBIG instead of killing the process.
class FileSizeSignalBlocked {
 public:
  FileSizeSignalBlocked();
  FileSizeSignalBlocked(const FileSizeSignalBlocked&) = delete;
  FileSizeSignalBlocked& operator=(const FileSizeSignalBlocked&) = delete;
  ~FileSizeSignalBlocked();

 private:
  sigset_t signal_{};
  sigset_t previous_{};
};

// Lifts the soft limit on descriptors to the hard one.
void raiseDescriptorLimit();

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
  // The first, which bears the marks.
  const FileDescriptor& file() const { return files_.front(); }

  // Marks that other processes see for as long as this one lives. A forked child does not inherit them. They are
  // record locks, which all vanish if the process closes any descriptor of the file.
  void holdLock(int index) const;
  bool lockedByAnother(int index) const { return holderOfLock(index).has_value(); }
  // The other process that holds the mark, by its pid in this process's pid namespace, or 0 if it has none there.
  std::optional<int> holderOfLock(int index) const;

 private:
  std::vector<FileDescriptor> files_;
  Mapping mapping_;
};

// Zeroed and page-aligned. A fork does not move them, as it would pages that are copied on writing.
std::shared_ptr<std::byte> makePrivatePages(std::size_t bytes);

// Starts a named thread that takes none of the program's signals.
std::jthread startThread(const char* name, std::function<void(const std::stop_token&)> body);

// Sorted. They end early if the folder cannot be read, or vanishes.
std::vector<std::string> entriesOf(const std::string& folder);

bool isReadable(const void* address);

std::uint64_t randomWord();
std::uint64_t hashText(std::string_view value);
// Differs between any two processes, a parent and its forked child included.
std::uint64_t processToken();
// Equal for processes under one kernel.
std::uint64_t machineToken();
// Equal for processes that can reach each other's local sockets.
std::uint64_t networkToken();
// Equal for processes that are to share memory. They pass it over local sockets, so an equal NCCL_HOSTID cannot join
// processes that those do not reach.
std::uint64_t hostToken(const Settings& settings);
std::string hostName();
// Equal for processes that know each other by the same process ids.
std::uint64_t pidNamespace();
// Tells apart the threads of one process, without a system call.
inline int threadId() {
  static constinit thread_local int known = 0;
  if (known == 0) known = gettid();
  return known;
}

}  // namespace tutti
