// For ranks that all share one GPU. No kernel waits, and none needs another to run at the same time.
#include <algorithm>

#include "gpu/lifetime/deferred_freer.h"
#include "gpu/paths/path.h"
#include "gpu/shared/collectives.h"
#include "gpu/shared/transfers.h"

namespace tutti::gpu {
namespace {

class SharedPath final : public Path {
 public:
  struct Region {
    Region(Carver& carver, const Layout& layout)
        : notices(carver.take<Arenas::Notice>(layout.ranks())),
          exports(carver.take<ExportTable>(layout.ranks())),
          collectives(carver, layout.ranks()),
          transfers(carver, layout.ranks()) {}

    std::span<Arenas::Notice> notices;
    std::span<ExportTable> exports;
    CollectiveBoard collectives;
    TransferBoard transfers;
  };

  SharedPath(Station& station, const Region& region, const Barrier& barrier)
      : gpu_{station, Exporter(station, region.exports[station.rank]), Importer(station, region.exports),
             Patience(station)},
        collectives_(gpu_, region.collectives),
        transfers_(gpu_, region.transfers) {
    if (station.layout.oneProcess()) return;
    gpu_.arenas.emplace(station, region.notices, 2 * kStagingBytes, 0);
    avoidUnmappingInCalls(region.exports, barrier);
    Custodian::get().addChore(this, [this] {
      const DeviceScope scope(gpu_.station.device());
      gpu_.exporter.retireFreed();
      gpu_.importer.discardRetired();
    });
  }

  ~SharedPath() override { Custodian::get().removeChore(this); }

  void prepare() override {
    if (gpu_.arenas && gpu_.importer.discardRetired() && gpu_.station.capture == 0) Custodian::get().collect();
  }

  bool takesSeries() const override { return true; }

  void begin(std::span<const Call> batch) override {
    isTransfer_ = batch[0].shape.isTransfer();
    isTransfer_ ? inChain([&] { transfers_.begin(batch); }) : collectives_.begin(batch);
  }

  Progress advance(Duration stalled) override {
    if (!isTransfer_) return collectives_.advance(stalled);
    Progress progress = Progress::Blocked;
    inChain([&] { progress = transfers_.advance(stalled); });
    return progress;
  }

  bool waitsForThreads(Duration stalled) const override {
    return !isTransfer_ && collectives_.waitsForThreads(stalled);
  }

  const Event* ending() const override { return isTransfer_ ? nullptr : collectives_.ending(); }

  void abandon() noexcept override {
    gpu_.patience.stopWaiting();
    collectives_.abandon();
  }

  MemoryUse memoryUse() const override {
    return {.deviceBytes = gpu_.arenas ? gpu_.arenas->memoryUse().deviceBytes : 0,
            .hostBytes = measure<Region>(gpu_.station.layout) / gpu_.station.ranks()};
  }

 private:
  // Only where a process has had several ranks, since the owners then have to stage some buffers.
  void avoidUnmappingInCalls(std::span<ExportTable> tables, const Barrier& barrier) {
    const Station& station = gpu_.station;
    tables[station.rank].ownerMayHaveSiblings = Station::anyHasHadSiblings();
    barrier();
    if (std::ranges::none_of(tables, &ExportTable::ownerMayHaveSiblings)) return;
    gpu_.exporter.spareImporters();
    for (int rank = 0; tables[station.rank].ownerMayHaveSiblings && rank < station.ranks(); ++rank)
      gpu_.arenas->of(rank);
    barrier();
  }

  template <class Enqueue>
  void inChain(Enqueue enqueue) {
    Station& station = gpu_.station;
    if (station.capture == 0 || !station.hasSiblings) return enqueue();
    station.site->followChain(station.stream, station.capture, Patience::thisThread());
    enqueue();
    station.flush();
    station.site->extendChain(station.rank, station.stream, station.capture, Patience::thisThread());
  }

  SharedGpu gpu_;
  SharedCollectives collectives_;
  SharedTransfers transfers_;
  bool isTransfer_ = false;
};

}  // namespace

PathMaker sharedPath() { return makerOf<SharedPath>(); }

}  // namespace tutti::gpu
