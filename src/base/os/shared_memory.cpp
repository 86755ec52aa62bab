#include "base/os/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <array>

#include "base/arithmetic.h"
#include "base/error.h"

namespace tutti {
namespace {

struct flock lockOnByte(int index) {
  return {.l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = index, .l_len = 1, .l_pid = 0};
}

std::size_t fileSizeLimit() {
  rlimit limit{};
  checkSystem(getrlimit(RLIMIT_FSIZE, &limit), "read the limit on file size");
  return std::min<rlim_t>(limit.rlim_cur, SIZE_MAX / SharedMemory::kMostFiles);
}

[[noreturn]] void failFileSizeLimit(std::size_t bytes, std::size_t neededLimit) {
  fail(
      Status::SystemError,
      "cannot create {} bytes of shared memory, which counts as files: the limit on file size (ulimit -f) is {} bytes. "
      "Raise it to {} KiB or more",
      bytes, fileSizeLimit(), divideUp(neededLimit, kKiB));
}

std::vector<FileDescriptor> listOf(FileDescriptor file) {
  std::vector<FileDescriptor> files;
  files.push_back(std::move(file));
  return files;
}

}  // namespace

FileDescriptor SharedMemory::createFile(const char* label, std::size_t bytes) {
  reserveStandardDescriptors();
  FileDescriptor file(checkSystem(memfd_create(label, MFD_CLOEXEC), "create shared memory"));
  const FileSizeSignalBlocked blocked;
  const int sized = ftruncate(file.get(), static_cast<off_t>(bytes));
  if (sized < 0 && errno == EFBIG) failFileSizeLimit(bytes, bytes);
  checkSystem(sized, "size shared memory");
  return file;
}

std::size_t SharedMemory::mostBytes() { return roundDown(fileSizeLimit(), kPageBytes) * kMostFiles; }

std::vector<FileDescriptor> SharedMemory::createFiles(const char* label, std::size_t bytes) {
  const std::size_t fileBytes = mostBytes() / kMostFiles;
  if (bytes > fileBytes * kMostFiles) failFileSizeLimit(bytes, roundUp(divideUp(bytes, kMostFiles), kPageBytes));
  std::vector<FileDescriptor> files;
  for (std::size_t done = 0; done < bytes; done += fileBytes) {
    files.push_back(createFile(done == 0 ? label : "tutti-continued", std::min(fileBytes, bytes - done)));
  }
  return files;
}

SharedMemory::Mapping SharedMemory::map(std::span<const FileDescriptor> files, Access access) {
  const auto sizeOf = [](const FileDescriptor& file) {
    struct stat status {};
    checkSystem(fstat(file.get(), &status), "inspect shared memory");
    return static_cast<std::size_t>(status.st_size);
  };
  const auto mapFile = [access](const FileDescriptor& file, std::byte* at, std::size_t bytes) {
    void* address = mmap(at, bytes, access == kReadOnly ? PROT_READ : PROT_READ | PROT_WRITE,
                         MAP_SHARED | MAP_NORESERVE | (at != nullptr ? MAP_FIXED : 0), file.get(), 0);
    checkSystem(address == MAP_FAILED ? -1 : 0, "map shared memory");
    return static_cast<std::byte*>(address);
  };
  std::size_t total = 0;
  for (const FileDescriptor& file : files) total += sizeOf(file);
  // The first mapping takes the addresses for all, and the others replace what lies past the end of its file.
  std::shared_ptr<std::byte> start(mapFile(files.front(), nullptr, total),
                                   [total](std::byte* pages) { munmap(pages, total); });
  for (std::size_t done = sizeOf(files.front()); const FileDescriptor& file : files.subspan(1)) {
    mapFile(file, start.get() + done, sizeOf(file));
    done += sizeOf(file);
  }
  // Dumping it would fill in every untouched page.
  madvise(start.get(), total, MADV_DONTDUMP);
  return {std::move(start), total};
}

SharedMemory::SharedMemory(std::vector<FileDescriptor> files, Access access)
    : files_(std::move(files)), mapping_(map(files_, access)) {}

SharedMemory::SharedMemory(FileDescriptor file, Access access) : SharedMemory(listOf(std::move(file)), access) {}

void SharedMemory::holdLock(int index) const {
  struct flock lock = lockOnByte(index);
  checkSystem(fcntl(file().get(), F_SETLK, &lock), "lock shared memory");
}

std::optional<int> SharedMemory::holderOfLock(int index) const {
  struct flock lock = lockOnByte(index);
  const bool isHeld = fcntl(file().get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
  return isHeld ? std::optional(std::max(lock.l_pid, 0)) : std::nullopt;
}

std::shared_ptr<std::byte> makePrivatePages(std::size_t bytes) {
  void* address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  checkSystem(address == MAP_FAILED ? -1 : 0, "map memory");
  return {static_cast<std::byte*>(address), [bytes](std::byte* pages) { munmap(pages, bytes); }};
}

bool isReadable(const void* address) {
  reserveStandardDescriptors();
  std::array<int, 2> ends{};
  checkSystem(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
  const FileDescriptor source(ends[0]);
  const FileDescriptor sink(ends[1]);
  return write(sink.get(), address, 1) == 1;
}

}  // namespace tutti
