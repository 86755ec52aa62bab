#include "base/os/system.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/settings/settings.h"

namespace tutti {
namespace {

class SignalsBlocked {
 public:
  SignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

std::uint64_t inodeOf(const char* path) {
  struct stat status {};
  return stat(path, &status) == 0 ? status.st_ino : 0;
}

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

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) close(number_);
}

void reserveStandardDescriptors() {
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) {
    if (fcntl(standard, F_GETFD) >= 0) continue;
    // Unlike dup2, this cannot replace what another thread has opened there meanwhile.
    const int placeholder = open("/", O_PATH | O_CLOEXEC);
    if (placeholder > STDERR_FILENO) close(placeholder);
  }
}

FileSizeSignalBlocked::FileSizeSignalBlocked() {
  sigemptyset(&signal_);
  sigaddset(&signal_, SIGXFSZ);
  pthread_sigmask(SIG_BLOCK, &signal_, &previous_);
}

FileSizeSignalBlocked::~FileSizeSignalBlocked() {
  if (sigismember(&previous_, SIGXFSZ) != 0) return;
  const int error = errno;
  // The C library's sigtimedwait is a cancellation point, which a destructor must not have.
  constexpr timespec kNoWait{};
  syscall(SYS_rt_sigtimedwait, &signal_, nullptr, &kNoWait, NSIG / CHAR_BIT);
  pthread_sigmask(SIG_UNBLOCK, &signal_, nullptr);
  errno = error;
}

void raiseDescriptorLimit() {
  rlimit limit{};
  checkSystem(getrlimit(RLIMIT_NOFILE, &limit), "read the limit on open files");
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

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

std::jthread startThread(const char* name, std::function<void(const std::stop_token&)> body) {
  const SignalsBlocked inheritedByTheThread;
  return std::jthread([name, body = std::move(body)](const std::stop_token& stop) {
    pthread_setname_np(pthread_self(), name);
    body(stop);
  });
}

std::vector<std::string> entriesOf(const std::string& folder) {
  std::vector<std::string> paths;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error); !error && entry != end(entry);
       entry.increment(error)) {
    paths.push_back(entry->path());
  }
  std::ranges::sort(paths);
  return paths;
}

bool isReadable(const void* address) {
  reserveStandardDescriptors();
  std::array<int, 2> ends{};
  checkSystem(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
  const FileDescriptor source(ends[0]);
  const FileDescriptor sink(ends[1]);
  return write(sink.get(), address, 1) == 1;
}

std::uint64_t randomWord() {
  std::uint64_t word = 0;
  checkSystem(getrandom(&word, sizeof word, 0), "get random bytes");
  return word;
}

// FNV-1a: unlike std::hash, the same in every build.
std::uint64_t hashText(std::string_view value) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char letter : value) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3;
  return hash;
}

// A pid is not enough, since children in different pid namespaces can have the same one. So the token also has a random
// part, in a page that the kernel zeroes in every child, even one that a raw clone() made.
std::uint64_t processToken() {
  static std::atomic<std::uint64_t>& salt = *[] {
    void* page = mmap(nullptr, sizeof salt, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    checkSystem(page == MAP_FAILED ? -1 : 0, "map memory");
    madvise(page, sizeof salt, MADV_WIPEONFORK);
    return static_cast<std::atomic<std::uint64_t>*>(page);
  }();
  if (std::uint64_t unset = 0; salt == unset) salt.compare_exchange_strong(unset, randomWord() | 1);
  return salt + static_cast<std::uint64_t>(getpid());
}

std::uint64_t machineToken() {
  static const std::uint64_t kToken = [] {
    std::ifstream file("/proc/sys/kernel/random/boot_id");
    checkSystem(!file && errno == EMFILE ? -1 : 0, "identify this machine");
    std::string bootId;
    return hashText(std::getline(file, bootId) ? bootId : hostName());
  }();
  return kToken;
}

std::uint64_t networkToken() { return machineToken() + inodeOf("/proc/thread-self/ns/net"); }

std::uint64_t hostToken(const Settings& settings) {
  return hashText(text("{} {} {}", networkToken(), geteuid(), settings.value("NCCL_HOSTID")));
}

std::uint64_t pidNamespace() { return inodeOf("/proc/self/ns/pid"); }

std::string hostName() {
  std::array<char, HOST_NAME_MAX + 1> name{};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

}  // namespace tutti
