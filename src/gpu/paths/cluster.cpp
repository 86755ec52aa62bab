// The path for a communicator that spans hosts or also has CPU ranks. The proxy thread runs the same cluster::Engine
// as a CPU rank, on a staging buffer in pinned memory, and the proxy's kernels copy each pass to and from that buffer.
// A transfer whose buffer is registered with the transport (GPUDirect) needs no kernel, only the proxy's handshake.
#include <algorithm>

#include "cluster/engine.h"
#include "gpu/paths/path.h"
#include "gpu/proxy/proxy.h"

namespace tutti::gpu {
namespace {

static_assert(cluster::Staging::kMostBlocks <= WorkDescriptor::kMostMoves);

class ClusterPath final : public Path {
 public:
  ClusterPath(StreamWriter& writer, const Membership& world, const cluster::RingBuffers& rings,
              cluster::ControlCallbacks controlCallbacks)
      : context_(writer.context),
        worldMemory_(world.memory),
        engine_(world, rings, std::move(controlCallbacks)),
        staging_(context_.processResources->allocatePinned(engine_.stagingBytes())),
        proxy_(writer, context_.sharesContext) {
    engine_.stageThrough({staging_.onHost, engine_.stagingBytes()});
  }

  void begin(std::span<const Call> batch) override {
    cluster::Engine::MemoryHandles memoryHandles = engine_.registerBuffers(batch, seesAdaptersWrites_);
    ProxyOp op{{batch.begin(), batch.end()}, engine_.countStagings(batch, memoryHandles)};
    // `largestBytes` sizes the grid. A few blocks saturate PCIe, and a grid of one block needs no Fetch kernel first.
    constexpr std::size_t kBytesThatFillTheBus = 256 * kKiB;
    for (const Call& call : batch) op.largestBytes = std::max<std::size_t>(op.largestBytes, call.shape.bytes);
    op.largestBytes = std::min(op.largestBytes, kBytesThatFillTheBus);
    op.start = [this, memoryHandles = std::move(memoryHandles)](std::span<const Call> calls) {
      return std::make_unique<StagingOpState>(*this, calls, memoryHandles);
    };
    proxy_.begin(std::move(op));
  }

  Progress advance(Duration stalled) override { return proxy_.advance(stalled); }
  void abandon() noexcept override { proxy_.endInline(); }
  void flush() noexcept override { engine_.flush(); }
  MemoryUse memoryUse() const override { return {.hostBytes = engine_.hostBytes() + engine_.stagingBytes()}; }

 private:
  class StagingOpState final : public ProxyOpState {
   public:
    StagingOpState(ClusterPath& path, std::span<const Call> calls, const cluster::Engine::MemoryHandles& memoryHandles)
        : path_(path) {
      engine_.load(calls, memoryHandles);
      path_.context_.ownFlags().transportHasBuffers =
          std::ranges::any_of(memoryHandles, [](const auto& one) { return one != nullptr; });
    }
    ~StagingOpState() override {
      if (wasDone_) return;
      engine_.abandon();
      takeBuffersBack();
    }

    bool takeWhatIsReady() override {
      const std::optional<cluster::Staging> staging = engine_.takeStaging();
      for (int block = 0; staging && block < staging->blocks; ++block) {
        const std::byte* from = path_.onDevice(staging->from + block * staging->fromStride);
        std::byte* to = path_.onDevice(staging->to + block * staging->toStride);
        addMove(path_.context_.ownFlags().descriptor, {&from, &to, nullptr, 1, 1}, staging->bytes, DataType::Uint8,
                ReduceOp::Copy);
      }
      return staging.has_value();
    }

    void completeTaken() override {
      engine_.finishStaging();
      advanceOnCpu({});
    }

    bool finished() const override { return wasDone_; }

    bool advanceOnCpu(Duration stalled) override {
      const bool moved = engine_.advance();
      if (!wasDone_ && engine_.done()) takeBuffersBack();
      wasDone_ = engine_.done();
      if (!moved && stalled != Duration::zero()) engine_.whileBlocked();
      return moved;
    }

   private:
    void takeBuffersBack() {
      RankFlags& flags = path_.context_.ownFlags();
      flags.transportHasBuffers = false;
      flags.releaseProxyIfFailed();
    }

    ClusterPath& path_;
    cluster::Engine& engine_ = path_.engine_;
    bool wasDone_ = false;
  };

  std::byte* onDevice(const std::byte* address) const {
    const std::uintptr_t offset =
        reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(staging_.onHost);
    return offset < engine_.stagingBytes() ? staging_.onDevice + offset : const_cast<std::byte*>(address);
  }

  const RankContext& context_;
  std::shared_ptr<std::byte> worldMemory_;
  cluster::Engine engine_;
  ProcessResources::Pinned staging_;
  bool seesAdaptersWrites_ = driver().facts(context_.device()).seesAdaptersWrites;
  Proxy proxy_;
};

}  // namespace

std::unique_ptr<Path> makeClusterPath(StreamWriter& writer, const Membership& world,
                                      cluster::ControlCallbacks controlCallbacks) {
  BumpAllocator allocator(world.memory.get());
  return std::make_unique<ClusterPath>(writer, world, cluster::allocateRingBuffers(allocator, world.layout, world.rank),
                                       std::move(controlCallbacks));
}

}  // namespace tutti::gpu
