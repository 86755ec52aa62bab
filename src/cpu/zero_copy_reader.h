// What the zero-copy paths have in common. A rank only ever reads its peers' buffers and writes its own, so nothing
// that a late or stopped peer does can change a buffer after its call has failed.
#pragma once

#include "base/bump_allocator.h"
#include "base/waiting.h"
#include "executor/executor.h"
#include "share/ipc_cache.h"
#include "simd/combine.h"

namespace tutti::cpu {

// Below this size a copy costs less than agreeing to do without it.
inline constexpr std::size_t kLeastZeroCopyBytes = 32 * kKiB;

class ZeroCopyReader {
 public:
  struct Shared {
    struct alignas(kFalseSharingBytes) Flag {
      std::atomic<bool> raised;
    };

    Shared(BumpAllocator& allocator, int ranks)
        : withdrawn(allocator.take<Flag>(1).data()), reading(allocator.take<Flag>(ranks)) {}

    Flag* withdrawn;  // Some rank has taken a buffer back before its peers were done with it.
    std::span<Flag> reading;
  };

  ZeroCopyReader(const Membership& itsMember, const Shared& shared)
      : member(itsMember),
        ipcCache([&health = itsMember.health] { health.check(); }),
        shared_(shared),
        uncachedBytes_(std::max(32 * kMiB / ranks(), itsMember.layout.crowded() ? kMiB : 4 * kMiB)),
        hasSiblings_(itsMember.layout.ranksInProcessOf(itsMember.rank) > 1) {}

  int ranks() const { return member.layout.ranks(); }

  // Whether the output would leave the cache before it is read, and evict the links' slots.
  bool bypassesCache(const Shape& shape) const {
    const Extent extent = extentOf(shape, member.rank, ranks());
    return (extent.outputBlocks + std::min(extent.inputBlocks, extent.outputBlocks)) * shape.bytes >= uncachedBytes_;
  }

  const std::byte* addressOf(int owner, const share::ExportedBuffer& exportedBuffer) {
    if (exportedBuffer.address == nullptr || member.layout.sameProcess(owner, member.rank))
      return exportedBuffer.address;
    return ipcCache.segmentOf(owner, exportedBuffer).get() + exportedBuffer.offset;
  }

  // False if an owner withdrew a buffer before the read ended. The communicator is then about to fail.
  bool read(simd::Combiner combine, const simd::Operands& operands) const {
    std::atomic<bool>& reading = shared_.reading[member.rank].raised;
    if (hasSiblings_) reading = true;
    if (!shared_.withdrawn->raised) combine(operands);
    reading = false;
    return !shared_.withdrawn->raised;
  }

  bool copy(const std::byte* from, std::byte* to, std::size_t bytes, bool nonTemporal) const {
    return read(copy_, {&from, &to, nullptr, bytes, 1, 1, nonTemporal});
  }

  // Returns once the program may free what this rank offered. Other processes have mappings of their own.
  void withdraw() const {
    shared_.withdrawn->raised = true;
    for (int peer = 0; peer < ranks(); ++peer) {
      while (member.layout.sameProcess(peer, member.rank) && shared_.reading[peer].raised) yieldOrSleepBriefly();
    }
  }

  Membership member;
  share::IpcCache ipcCache;

 private:
  Shared shared_;
  std::size_t uncachedBytes_;  // Of the output, and of as much input.
  bool hasSiblings_;
  simd::Combiner copy_ = simd::combinerFor(DataType::Uint8, ReduceOp::Copy);
};

}  // namespace tutti::cpu
