#include "capacity.h"

#include <sys/mman.h>

#include <mutex>

#include "devices.h"
#include "observers.h"
#include "runtime/gpu_identity.h"
#include "runtime/job_files.h"

namespace tutti::runtime {
namespace {

class Ledger {
 public:
  Ledger() {
    // A process that has outlived its job counts alone.
    if (file_ < 0) file_ = memfd_create(kMemoryUseFile, MFD_CLOEXEC);
    void* const mapped = ftruncate(file_, kRows * sizeof(Row)) == 0
                             ? mmap(nullptr, kRows * sizeof(Row), PROT_READ | PROT_WRITE, MAP_SHARED, file_, 0)
                             : MAP_FAILED;
    if (mapped == MAP_FAILED) throw CudaFailure(kOutOfMemory);
    rows_ = static_cast<Row*>(mapped);
  }

  size_t inUse(int gpu) {
    const std::lock_guard lock(mutex_);
    return sum(gpu);
  }

  // Gives the count that it was added to, or null if it does not fit.
  std::atomic<size_t>* add(int gpu, size_t bytes) {
    const std::lock_guard threadsLock(mutex_);
    if (lockByte(F_SETLKW, F_WRLCK, kRows) != 0) return nullptr;
    const bool fits = claimRow() && bytes <= capacityOfEach() - std::min(capacityOfEach(), sum(gpu));
    if (fits) rows_[own_].bytes[gpu] += bytes;
    lockByte(F_SETLK, F_UNLCK, kRows);
    return fits ? &rows_[own_].bytes[gpu] : nullptr;
  }

 private:
  static constexpr int kRows = 2048;  // Byte r is locked by the owner of row r, and byte kRows during an addition.

  struct Row {
    std::atomic<int> hostPlusOne;  // 0 until it is first used.
    std::array<std::atomic<size_t>, kMaxVirtualGpus> bytes;
  };

  // Gives what fcntl does, or for F_GETLK whether another process holds the lock.
  int lockByte(int command, short type, int byte) const {
    flock range{};
    range.l_type = type;
    range.l_start = byte;
    range.l_len = 1;
    const int result = TEMP_FAILURE_RETRY(fcntl(file_, command, &range));
    return command == F_GETLK ? static_cast<int>(range.l_type != F_UNLCK) : result;
  }

  // A forked child inherits no locks, so it takes a row of its own.
  bool claimRow() {
    for (int row = 0; owner_ != getpid() && row < kRows; ++row) {
      if (lockByte(F_SETLK, F_WRLCK, row) != 0) continue;
      std::ranges::fill(rows_[row].bytes, 0);
      rows_[row].hostPlusOne = host_ + 1;
      own_ = row;
      owner_ = getpid();
    }
    return owner_ == getpid();
  }

  size_t sum(int gpu) const {
    size_t total = 0;
    for (int row = 0; row < kRows && rows_[row].hostPlusOne != 0; ++row) {
      const size_t bytes = rows_[row].hostPlusOne == host_ + 1 ? rows_[row].bytes[gpu].load() : 0;
      if (bytes != 0 && ((row == own_ && owner_ == getpid()) || lockByte(F_GETLK, F_WRLCK, row) != 0)) total += bytes;
    }
    return total;
  }

  std::mutex mutex_;
  int file_ = openJobFile(kMemoryUseFile, O_RDWR);  // Never closed, which would drop the locks.
  int host_ = GpuIdentity::ownHost();
  Row* rows_;
  int own_ = -1;
  pid_t owner_ = 0;
};

}  // namespace

size_t capacityOfEach() {
  const char* bytes = std::getenv(kCapacityVariable);
  return bytes != nullptr ? std::strtoull(bytes, nullptr, 10) : 0;
}

size_t bytesInUseOn(int gpu) { return immortal<Ledger>().inUse(gpu); }

void limitToCapacity(int device, size_t* available, size_t* total) {
  const int gpu = indexInJob(device);
  const size_t capacity = capacityOfEach();
  if (gpu < 0 || capacity == 0) return;
  if (available != nullptr) *available = std::min(*available, capacity - std::min(capacity, bytesInUseOn(gpu)));
  if (total != nullptr) *total = capacity;
}

Charge charge(int device, size_t bytes) {
  const int gpu = indexInJob(device);
  if (gpu < 0 || capacityOfEach() == 0) return nullptr;
  std::atomic<size_t>* count = nullptr;
  check(allocateOrAskPeers(
      [&] { return (count = immortal<Ledger>().add(gpu, bytes)) != nullptr ? kSuccess : kOutOfMemory; }));
  return {count, [bytes, process = getpid()](std::atomic<size_t>* held) {
            if (getpid() == process) *held -= bytes;
          }};
}

}  // namespace tutti::runtime
