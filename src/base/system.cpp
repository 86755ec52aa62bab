#include "base/system.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <filesystem>
#include <fstream>

#include "base/error.h"
#include "base/settings.h"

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

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) close(number_);
}

void raiseDescriptorLimit() {
  rlimit limit{};
  checkSystem(getrlimit(RLIMIT_NOFILE, &limit), "read the limit on open files");
  limit.rlim_cur = limit.rlim_max;
  setrlimit(RLIMIT_NOFILE, &limit);
}

FileDescriptor SharedMemory::createFile(const char* label, std::size_t bytes) {
  FileDescriptor file(checkSystem(memfd_create(label, MFD_CLOEXEC), "create shared memory"));
  checkSystem(ftruncate(file.get(), static_cast<off_t>(bytes)), "size shared memory");
  return file;
}

SharedMemory::SharedMemory(FileDescriptor file, Access access) : file_(std::move(file)) {
  struct stat status {};
  checkSystem(fstat(file_.get(), &status), "inspect shared memory");
  const auto bytes = static_cast<std::size_t>(status.st_size);
  void* address = mmap(nullptr, bytes, access == kReadOnly ? PROT_READ : PROT_READ | PROT_WRITE,
                       MAP_SHARED | MAP_NORESERVE, file_.get(), 0);
  checkSystem(address == MAP_FAILED ? -1 : 0, "map shared memory");
  bytes_ = {static_cast<std::byte*>(address), bytes};
  // Dumping it would fill in every untouched page.
  madvise(address, bytes, MADV_DONTDUMP);
}

void SharedMemory::holdMark(int index) const {
  struct flock lock = lockOnByte(index);
  checkSystem(fcntl(file_.get(), F_SETLK, &lock), "lock shared memory");
}

bool SharedMemory::markedByAnother(int index) const {
  struct flock lock = lockOnByte(index);
  return fcntl(file_.get(), F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

SharedMemory::~SharedMemory() { munmap(bytes_.data(), bytes_.size()); }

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
  const FileDescriptor sink = SharedMemory::createFile("tutti-probe", 0);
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

std::uint64_t processToken() {
  static const std::uint64_t kSalt = randomWord();
  return kSalt + static_cast<std::uint64_t>(getpid());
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
