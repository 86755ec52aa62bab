// For several GPUs of which some are shared. It follows the same schedules as the host, and no kernel waits.
#include "gpu/memory/arenas.h"
#include "gpu/paths/path.h"
#include "gpu/proxy/link_proxy.h"

namespace tutti::gpu {
namespace {

constexpr std::size_t kDeviceLaneBytes = 12 * kMiB;
constexpr std::size_t kHostLaneBytes = 4 * kMiB;  // Pinning is slow.

// A round is dear, so chunks are as large as they can be.
Fabric fabricFor(int ranks, std::size_t laneBytes) {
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
    Region(Carver& carver, const Layout& layout)
        : control(carver, layout.ranks()),
          notices(carver.take<Arenas::Notice>(layout.ranks())),
          hostArenas(carver.takePages(layout.ranks() * 2 * kHostLaneBytes)) {}

    LinkControl control;
    std::span<Arenas::Notice> notices;
    std::span<std::byte> hostArenas;
  };

  PacedPath(Station& station, const Region& region, const Barrier& barrier)
      : station_(station),
        arenas_(Arenas::tryOnDevices(station, region.notices, 2 * kDeviceLaneBytes, 0, barrier)),
        pacer_(station, region.control, fabricFor(station.ranks(), arenas_ ? kDeviceLaneBytes : kHostLaneBytes)) {
    if (!arenas_) arenas_.emplace(station, region.hostArenas);
    for (int rank = 0; rank < station.ranks(); ++rank) pacer_.attach(rank, arenas_->of(rank));
  }

  void begin(std::span<const Call> batch) override {
    PacedJob job{{batch.begin(), batch.end()}, {}};
    byHand() ? pacer_.beginByHand(std::move(job)) : pacer_.begin(std::move(job));
  }

  Progress advance(Duration /*stalled*/) override {
    if (byHand()) return pacer_.advanceByHand();
    return pacer_.enqueueSome() ? Progress::Done : Progress::Moved;
  }

  MemoryUse memoryUse() const override { return arenas_->memoryUse(); }

 private:
  bool byHand() const { return sharesContext_ && station_.capture == 0; }

  const Station& station_;
  bool sharesContext_ = station_.ranksInContext() > 1;
  std::optional<Arenas> arenas_;
  Pacer pacer_;
};

}  // namespace

PathMaker pacedPath() { return makerOf<PacedPath>(); }

}  // namespace tutti::gpu
