#include "host/executor.h"

#include <cstring>

#include "link/links.h"
#include "simd/combine.h"

namespace tutti::host {
namespace {

size_t tune(const char* name, size_t value) {
  const char* e = getenv(name);
  return e ? atol(e) : value;
}

struct Region {
  Region(Carver& carver, const Fabric& fabric)
      : control(carver, fabric.ranks),
        arenaBytes(roundUp(ArenaMap(fabric).bytes(), kPageBytes)),
        arenas(carver.takePages(arenaBytes * fabric.ranks)) {}

  LinkControl control;
  std::size_t arenaBytes;
  std::span<std::byte> arenas;
};

class HostExecutor final : public Executor {
 public:
  HostExecutor(const Membership& member, const Fabric& fabric, const Region& region)
      : memory_(member.memory),
        links_(member, region.control, fabric, kInlineBytes),
        agenda_(member.rank, fabric),
        hostBytes_(measure<Region>(fabric) / fabric.ranks) {
    for (int rank = 0; rank < fabric.ranks; ++rank) links_.attach(rank, &region.arenas[rank * region.arenaBytes]);
  }

  void begin(std::span<Call> calls) override {
    for (Call& call : calls) {
      if (call.factor.address != nullptr) {
        std::memcpy(&call.factor.bits, call.factor.address, elementBytes(call.shape.type));
      }
    }
    agenda_.load(calls);
  }

  Progress advance(Duration /*stalled*/) override {
    bool moved = false;
    for (Run& run : agenda_.runs()) {
      // A bounded turn keeps one long message from holding up the others, or an abort.
      for (int turn = 0; turn < kLinkDepth && !run.pipeline.done() && links_.ready(run); ++turn) {
        run.forEachStep([&](const Step& step) { execute(run, step); });
        run.pipeline.next();
        moved = true;
      }
    }
    if (!moved) return Progress::Blocked;
    return agenda_.renew() ? Progress::Moved : Progress::Done;
  }

  MemoryUse memoryUse() const override { return {.hostBytes = hostBytes_}; }

 private:
  void execute(const Run& run, const Step& step) {
    const Move move = links_.open(run, step);
    if (step.bytes != 0 && move.destinationCount != 0) {
      const Shape& shape = run.call->shape;
      // An output this large would leave the cache before it is read, and take the links' slots with it.
      const bool stream =
          shape.bytes >= streamBytes_ && step.to.local && move.destinations[0] == run.call->output + step.outputOffset;
      const simd::Combiner combine = step.reduces ? simd::combinerFor(shape.type, shape.op) : copy_;
      combine(
          {move.sources, move.destinations, move.factors, step.bytes, move.sourceCount, move.destinationCount, stream});
    }
    links_.close(run, step);
  }

  std::shared_ptr<std::byte> memory_;
  Links links_;
  Agenda agenda_;
  std::size_t hostBytes_;
  std::size_t streamBytes_ = tune("T_STREAM", 8 * kMiB);
  simd::Combiner copy_ = simd::combinerFor(DataType::Uint8, ReduceOp::Copy);
};

}  // namespace

Fabric fabricFor(const Layout& layout) {
  const int peers = layout.ranks() - 1;
  const std::size_t most = tune("T_SLOT", 128 * kKiB);
  return {.ranks = layout.ranks(),
          .collectiveSlotBytes = slotBytesWithin(12 * kMiB, peers, most),
          .transferSlotBytes = slotBytesWithin(8 * kMiB, peers, most),
          .multicastSlotBytes = most,
          .wholeMessageBytes = tune("T_WHOLE", 32 * kKiB / layout.ranks()),
          .leastChunkBytes = tune("T_LEAST", 32 * kKiB),
          .wantedPasses = tune("T_PASSES", 2)};
}

std::size_t sharedBytes(const Layout& layout) { return measure<Region>(fabricFor(layout)); }

std::unique_ptr<Executor> makeExecutor(const Membership& member) {
  const Fabric fabric = fabricFor(member.layout);
  Carver carver(member.memory.get());
  return std::make_unique<HostExecutor>(member, fabric, Region(carver, fabric));
}

}  // namespace tutti::host
