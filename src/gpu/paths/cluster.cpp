// For a communicator that spans hosts, or has CPU ranks too. Paced kernels copy each pass between the buffers and
// pinned memory, and the pacing thread takes it through the same itinerary as a CPU rank does. A transfer whose
// buffer the wire can reach needs no kernel, only the gate.
#include <algorithm>

#include "cluster/engine.h"
#include "gpu/paths/path.h"
#include "gpu/proxy/proxy.h"

namespace tutti::gpu {
namespace {

static_assert(cluster::Staging::kMostBlocks <= Order::kMostMoves);

class ClusterPath final : public Path {
 public:
  ClusterPath(Station& station, const Membership& world, const cluster::Rings& rings, cluster::Liaison liaison)
      : station_(station),
        worldMemory_(world.memory),
        engine_(world, rings, std::move(liaison)),
        windows_(station.site->allocatePinned(engine_.stagingBytes())),
        gatekeeper_(station) {
    engine_.stageThrough({windows_.onHost, engine_.stagingBytes()});
    for (int peer = 0; peer < world.layout.ranks(); ++peer) {
      sharesContext_ |= peer != world.rank && world.layout.sameProcess(peer, world.rank) && world.layout[peer].onGpu &&
                        world.layout[peer].device == station.device();
    }
  }

  void begin(std::span<const Call> batch) override {
    cluster::Engine::Enrolments enrolments = engine_.enrolBuffers(batch, seesAdaptersWrites_);
    Script script{{batch.begin(), batch.end()}, engine_.countStagings(batch, enrolments)};
    // A few blocks fill the bus, and one alone needs no kernel before it.
    constexpr std::size_t kBytesThatFillTheBus = 256 * kKiB;
    for (const Call& call : batch) script.largestBytes = std::max<std::size_t>(script.largestBytes, call.shape.bytes);
    script.largestBytes = std::min(script.largestBytes, kBytesThatFillTheBus);
    script.start = [this, enrolments = std::move(enrolments)](std::span<const Call> calls) {
      return std::make_unique<Stagehand>(*this, calls, enrolments);
    };
    byHand() ? gatekeeper_.beginByHand(std::move(script)) : gatekeeper_.begin(std::move(script));
  }

  Progress advance(Duration stalled) override {
    if (byHand()) return gatekeeper_.advanceByHand(stalled);
    return gatekeeper_.enqueueSome() ? Progress::Done : Progress::Moved;
  }

  void abandon() noexcept override { gatekeeper_.endByHand(); }
  void flush() noexcept override { engine_.flush(); }
  MemoryUse memoryUse() const override { return {.hostBytes = engine_.hostBytes() + engine_.stagingBytes()}; }

 private:
  class Stagehand final : public Act {
   public:
    Stagehand(ClusterPath& path, std::span<const Call> calls, const cluster::Engine::Enrolments& enrolments)
        : path_(path), engine_(path.engine_) {
      engine_.load(calls, enrolments);
      path_.station_.ownSignals().wireHasBuffers =
          std::ranges::any_of(enrolments, [](const auto& one) { return one != nullptr; });
    }
    ~Stagehand() override {
      if (wasDone_) return;
      engine_.abandon();
      takeBuffersBack();
    }

    bool takeWhatIsReady() override {
      const std::optional<cluster::Staging> staging = engine_.takeStaging();
      for (int block = 0; staging && block < staging->blocks; ++block) {
        const std::byte* from = path_.onDevice(staging->from + block * staging->fromStride);
        std::byte* to = path_.onDevice(staging->to + block * staging->toStride);
        addMove(path_.station_.ownSignals().order, {&from, &to, nullptr, 1, 1}, staging->bytes, DataType::Uint8,
                ReduceOp::Copy);
      }
      return staging.has_value();
    }

    void completeTaken() override {
      engine_.finishStaging();
      advanceOnHost({});
    }

    bool finished() const override { return wasDone_; }

    bool advanceOnHost(Duration stalled) override {
      const bool moved = engine_.advance();
      if (!wasDone_ && engine_.done()) takeBuffersBack();
      wasDone_ = engine_.done();
      if (!moved && stalled != Duration::zero()) engine_.whileBlocked();
      return moved;
    }

   private:
    void takeBuffersBack() {
      RankSignals& signals = path_.station_.ownSignals();
      signals.wireHasBuffers = false;
      signals.releaseGateIfFailed();
    }

    ClusterPath& path_;
    cluster::Engine& engine_;
    bool wasDone_ = false;
  };

  bool byHand() const { return sharesContext_ && station_.capture == 0; }

  std::byte* onDevice(const std::byte* address) const {
    const std::uintptr_t offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(windows_.onHost);
    return offset < engine_.stagingBytes() ? windows_.onDevice + offset : const_cast<std::byte*>(address);
  }

  Station& station_;
  std::shared_ptr<std::byte> worldMemory_;
  cluster::Engine engine_;
  Site::Pinned windows_;
  bool sharesContext_ = false;
  bool seesAdaptersWrites_ = driver().facts(station_.device()).seesAdaptersWrites;
  Gatekeeper gatekeeper_;
};

}  // namespace

std::unique_ptr<Path> makeClusterPath(Station& station, const Membership& world, cluster::Liaison liaison) {
  Carver carver(world.memory.get());
  return std::make_unique<ClusterPath>(station, world, cluster::carveRings(carver, world.layout, world.rank),
                                       std::move(liaison));
}

}  // namespace tutti::gpu
