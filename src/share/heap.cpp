#include "share/heap.h"

#include <sys/mman.h>

#include <array>
#include <cstring>
#include <set>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/shared_by_key.h"

namespace tutti::share {
namespace {

constexpr std::size_t kLeastSegmentBytes = 64 * kMiB;

// The kernel grants any amount of shared memory, and kills a process that then touches too much. It does refuse an
// absurd amount of private memory, so a trial mapping of that turns such a request into an error.
void checkAffordable(std::size_t bytes) {
  void* trial = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  checkSystem(trial == MAP_FAILED ? -1 : 0, text("allocate {} bytes", bytes));
  munmap(trial, bytes);
}

// A best-fit allocator. Each free range, or gap, is indexed by its start and by its size, and no two gaps touch.
class Heap {
 public:
  std::byte* take(std::size_t bytes) {
    const std::lock_guard lock(mutex_);
    if (bySize_.lower_bound({bytes, nullptr}) == bySize_.end()) grow(bytes);
    const auto [size, start] = *bySize_.lower_bound({bytes, nullptr});
    removeGap(byStart_.find(start));
    if (size > bytes) addGap(start + bytes, size - bytes);
    return start;
  }

  void giveBack(std::byte* start, std::size_t bytes) {
    madvise(start, bytes, MADV_REMOVE);
    const std::lock_guard lock(mutex_);
    if (const auto after = byStart_.find(start + bytes); after != byStart_.end()) bytes += removeGap(after);
    if (auto before = byStart_.lower_bound(start); before != byStart_.begin()) {
      if (--before; before->first + before->second == start) {
        start = before->first;
        bytes += removeGap(before);
      }
    }
    addGap(start, bytes);
  }

  const Segment* find(std::span<const std::byte> buffer) const {
    for (const auto& segment : std::span(segments_).first(segmentCount_.load(std::memory_order_acquire))) {
      if (contains({segment->memory.data(), segment->memory.size()}, buffer)) return segment.get();
    }
    return nullptr;
  }

 private:
  using Gaps = std::map<std::byte*, std::size_t>;

  // The heap grows by half at least. A segment's last page is never used, so that gaps do not join across segments.
  void grow(std::size_t bytes) {
    checkAffordable(bytes);
    if (segmentCount_ == segments_.size()) {
      fail(Status::SystemError, "cannot allocate more than {} bytes under the limit on file size (ulimit -f)",
           totalBytes_);
    }
    const std::size_t mostBytes = std::max(SharedMemory::mostBytes(), kPageBytes) - kPageBytes;
    bytes = std::max(bytes, std::min(mostBytes, roundUp(totalBytes_ / 2 + 1, kLeastSegmentBytes)));
    auto& segment = segments_[segmentCount_] = std::make_unique<Segment>(bytes + kPageBytes);
    ++segmentCount_;
    totalBytes_ += bytes;
    addGap(segment->memory.data(), bytes);
  }

  void addGap(std::byte* start, std::size_t bytes) {
    byStart_.emplace(start, bytes);
    bySize_.emplace(bytes, start);
  }

  std::size_t removeGap(Gaps::iterator gap) {
    const std::size_t bytes = gap->second;
    bySize_.erase({bytes, gap->first});
    byStart_.erase(gap);
    return bytes;
  }

  std::mutex mutex_;
  std::array<std::unique_ptr<Segment>, 64> segments_;
  std::atomic<std::size_t> segmentCount_ = 0;
  std::size_t totalBytes_ = 0;
  Gaps byStart_;
  std::set<std::pair<std::size_t, std::byte*>> bySize_;
};

}  // namespace

std::shared_ptr<std::byte> allocate(std::size_t bytes) {
  bytes = roundUp(bytes, getpagesize());
  Heap& heap = perProcess<Heap>();
  std::byte* const block = heap.take(bytes);
  // Zeroes it again, since a peer or a forked child may have written here after the free. That fails on locked pages.
  if (madvise(block, bytes, MADV_REMOVE) != 0) std::memset(block, 0, bytes);
  return {block, [&heap, bytes](std::byte* start) {
            // In a forked child the pages are still the parent's.
            if (&heap == &perProcess<Heap>()) heap.giveBack(start, bytes);
          }};
}

const Segment* findInHeap(std::span<const std::byte> buffer) { return perProcess<Heap>().find(buffer); }

}  // namespace tutti::share
