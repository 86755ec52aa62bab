// The path for several GPUs of which some are shared. Ranks on one GPU cannot count on their kernels running together,
// so no kernel waits: the proxy thread follows the same Schedule as a CPU rank, and kernels only copy and reduce.
#include "gpu/memory/arenas.h"
#include "gpu/paths/path.h"
#include "gpu/proxy/link_proxy.h"

namespace tutti::gpu {
namespace {

constexpr std::size_t kDeviceLaneBytes = 12 * kMiB;
constexpr std::size_t kHostLaneBytes = 4 * kMiB;  // Pinning is slow.

// Each round costs a kernel and a handshake with the proxy thread, so chunks are as large as they can be.
LinkGeometry geometryFor(int ranks, std::size_t laneBytes) {
  const std::size_t slotBytes = slotBytesWithin(laneBytes, ranks - 1, laneBytes);
  return {.ranks = ranks,
          .collectiveSlotBytes = slotBytes,
          .transferSlotBytes = slotBytes,
          .multicastSlotBytes = 0,
          .wholeMessageBytes = slotBytes,
          .leastChunkBytes = slotBytes,
          .wantedPasses = 1};
}

class PacedPath final : public Path {
 public:
  struct Region {
    Region(BumpAllocator& allocator, const Layout& layout)
        : control(allocator, layout.ranks()),
          notices(allocator.take<Arenas::Info>(layout.ranks())),
          hostArenas(allocator.takePages(layout.ranks() * 2 * kHostLaneBytes)) {}

    LinkControl control;
    std::span<Arenas::Info> notices;
    std::span<std::byte> hostArenas;
  };

  PacedPath(RankContext& context, const Region& region, const Barrier& barrier)
      : context_(context),
        arenas_(Arenas::tryOnDevices(context, region.notices, 2 * kDeviceLaneBytes, 0, barrier)),
        linkProxy_(context, region.control, geometryFor(context.ranks(), arenas_ ? kDeviceLaneBytes : kHostLaneBytes)) {
    if (!arenas_) arenas_.emplace(context, region.hostArenas);
    for (int rank = 0; rank < context.ranks(); ++rank) linkProxy_.attach(rank, arenas_->of(rank));
  }

  void begin(std::span<const Call> batch) override {
    LinkJob job{{batch.begin(), batch.end()}, {}};
    byHand() ? linkProxy_.beginByHand(std::move(job)) : linkProxy_.begin(std::move(job));
  }

  Progress advance(Duration /*stalled*/) override {
    if (byHand()) return linkProxy_.advanceByHand();
    return linkProxy_.enqueueSome() ? Progress::Done : Progress::Moved;
  }

  MemoryUse memoryUse() const override { return arenas_->memoryUse(); }

 private:
  bool byHand() const { return sharesContext_ && context_.capture == 0; }

  const RankContext& context_;
  bool sharesContext_ = context_.ranksInContext() > 1;
  std::optional<Arenas> arenas_;
  LinkProxy linkProxy_;
};

}  // namespace

PathMaker pacedPath() { return makerOf<PacedPath>(); }

}  // namespace tutti::gpu
