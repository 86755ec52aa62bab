#include "gpu/executor.h"

#include <algorithm>
#include <optional>

#include "gpu/failure/poisoner.h"
#include "gpu/lifetime/deferred_freer.h"
#include "gpu/memory/pageable.h"
#include "gpu/paths/path.h"
#include "gpu/rma/network_one_sided.h"
#include "gpu/rma/one_sided.h"
#include "gpu/stream/host_wait_policy.h"
#include "gpu/stream/ordering.h"

namespace tutti::gpu {
namespace {

PathMaker makerFor(const Layout& layout) {
  if (layout.gpuPath() == GpuPath::Shared) return sharedPath();
  return layout.gpuPath() == GpuPath::Paced ? pacedPath() : residentPath();
}

// The calls at the front that go to the path together.
std::span<const Call> firstBatch(std::span<const Call> calls, bool asSeries) {
  const Shape& first = calls[0].shape;
  const auto joins = [&](const Call& call) {
    if (first.isTransfer()) return call.shape.isTransfer() && call.shape.uneven == first.uneven;
    return asSeries && first.isCollective() && call.shape.isCollective();
  };
  return {calls.begin(), std::find_if_not(calls.begin() + 1, calls.end(), joins)};
}

// Declared before what it collects, so that it is destroyed after.
struct CollectAfterwards {
  CollectAfterwards() = default;
  CollectAfterwards(const CollectAfterwards&) = delete;
  CollectAfterwards& operator=(const CollectAfterwards&) = delete;
  ~CollectAfterwards() { DeferredFreer::get().tryFree(); }
};

class GpuExecutor final : public Executor, FailureHandler, WindowSupport {
 public:
  using MakePath = std::function<std::unique_ptr<Path>(RankContext&)>;

  GpuExecutor(const Membership& member, const Membership& world, BumpAllocator& allocator, const MakePath& makePath,
              std::unique_ptr<Layout> ownLayout = nullptr)
      : ownLayout_(std::move(ownLayout)),
        context_(member, world, Flags(allocator, member.layout.ranks())),
        ordering_(context_),
        pageable_(context_),
        oneSided_(context_),
        poisoner_(context_) {
    driver().loadKernels();
    if (context_.worldRanks > 1) path_ = makePath(context_);
    // Freeing waits for the whole device, which a program expects here and not between its later calls.
    DeferredFreer::get().tryFree();
  }

  void spanHosts(const Membership& world, const cluster::ControlCallbacks& controlCallbacks) {
    network_.emplace(context_, world, controlCallbacks);
  }

  void check(std::span<const Call> calls) override {
    const DeviceScope scope(context_.device());
    ordering_.choose(calls);
    if (network_) network_->check(calls);
  }

  void begin(std::span<Call> calls) override {
    const DeviceScope scope(context_.device());
    context_.ownFlags().thread.store(HostWaitPolicy::thisThread(), std::memory_order_relaxed);
    if (path_) path_->prepare();
    launch_.emplace();
    context_.calls = {};
    ordering_.open();
    pageable_.substitute(calls);
    remaining_ = context_.calls = calls;
    phase_ = Phase::BetweenBatches;
  }

  Progress advance(Duration stalled) override {
    if (phase_ == Phase::InBatch && path_->waitsForSiblings(stalled)) return Progress::Blocked;
    const DeviceScope scope(context_.device());
    if (phase_ == Phase::Computing || phase_ == Phase::CopyingBack) return awaitPageableOutputs();
    while (phase_ == Phase::BetweenBatches && !remaining_.empty()) {
      if (!remaining_[0].shape.isOneSided()) {
        startBatch();
        continue;
      }
      const Progress progress = advanceOneSided(remaining_[0], stalled);
      if (progress != Progress::Done) return progress;
      remaining_ = remaining_.subspan(1);
    }
    if (phase_ == Phase::InBatch) {
      const Progress progress = path_->advance(stalled);
      if (progress != Progress::Done) return progress;
      phase_ = Phase::BetweenBatches;
      if (!remaining_.empty()) {
        context_.flush();
        return Progress::Moved;
      }
      if (pageable_.empty()) return finish(path_->ending());
    }
    if (pageable_.empty()) return finish();
    if (context_.capture != 0) {
      context_.endGroup();  // So that poison is copied back too.
      pageable_.copyOutputsBack();
      return finish();
    }
    ordering_.close();
    phase_ = Phase::Computing;
    return Progress::Moved;
  }

  void abandon() noexcept override {
    if (!launch_) return;
    if (path_) path_->abandon();
    if (network_) network_->remote().abandon();
    pageable_.poisonOutputs();
    try {
      const DeviceScope scope(context_.device());
      context_.failGroup();
      finish();
    } catch (const std::exception&) {  // The first error is the one to report.
    }
    launch_.reset();
  }

  FailureHandler& failureHandler() override { return *this; }
  WindowSupport& windowSupport() override { return *this; }

  bool streamsIdle() override {
    const DeviceScope scope(context_.device());
    return context_.processResources->idle(context_.rank);
  }

  StreamPosition inspect() override {
    for (int peer = 0; peer < context_.ranks(); ++peer) {
      MismatchReport& report = context_.ownFlags().mismatches[peer];
      if (std::atomic_ref(report.made).load() == 0) continue;
      throw mismatch(report.number, context_.rank, report.ours, peer, report.theirs);
    }
    context_.helperFault.check();
    StreamPosition position = context_.inFlightTracker->position();
    oneSided_.amend(position);
    // A one-sided call across hosts waits for a peer only once the stream is idle.
    const StreamPosition remote = network_ ? network_->remote().position() : StreamPosition{};
    return remote.waitsIn != 0 ? remote : position;
  }

  std::shared_ptr<void> openToPuts(std::span<std::byte> window) override {
    return network_ ? network_->remote().rmaReceiver().open(window) : nullptr;
  }

  void useWindows(const WindowFinder& find) override {
    if (path_) path_->useWindows(find);
  }

  DevCommFlags devCommFlags() const override { return oneSided_.devCommFlags(); }

  void startPoisoning() override { poisoner_.start(); }

  void flush() noexcept override {
    if (path_) path_->flush();
  }

  void awaitPoisoning() noexcept override { poisoner_.awaitStreams(); }

  MemoryUse memoryUse() const override {
    MemoryUse use = path_ ? path_->memoryUse() : MemoryUse{};
    use.heldByGraphs = ordering_.hasCaptured();
    use.deviceBytes += sizeof(Mirror);
    use.hostBytes += sizeof(RankFlags);
    return use;
  }

 private:
  enum class Phase { BetweenBatches, InBatch, Computing, CopyingBack };

  Progress advanceOneSided(const Call& call, Duration stalled) {
    if (network_) return network_->advance(call);
    return oneSided_.tryEnqueue(call, stalled) ? Progress::Done : Progress::Blocked;
  }

  void startBatch() {
    const std::span<const Call> batch = firstBatch(remaining_, path_ && path_->takesSeries());
    remaining_ = remaining_.subspan(batch.size());
    const Call& call = batch[0];
    if (call.shape.collective != Collective::Local) {
      path_->begin(batch);
      phase_ = Phase::InBatch;
    } else if (call.input != call.output || call.shape.op != ReduceOp::Copy) {
      CopyReduceWork work{call.shape, 1, {}, {{{call.input, call.output, 0, call.factor}}}};
      context_.launchServe(work, false);
    }
  }

  // A copy to pageable memory blocks inside the driver until the stream gets to it, where no failure could end the
  // wait. So it starts only once the stream is idle.
  Progress awaitPageableOutputs() {
    if (!context_.processResources->idle(context_.rank)) return Progress::Blocked;
    if (phase_ == Phase::CopyingBack) return finish();
    context_.health.check();
    pageable_.copyOutputsBack();
    ordering_.close();
    phase_ = Phase::CopyingBack;
    return Progress::Moved;
  }

  Progress finish(const Event* ending = nullptr) {
    pageable_.release();
    ordering_.close(ending);
    launch_.reset();
    return Progress::Done;
  }

  CollectAfterwards collectAfterwards_;
  std::unique_ptr<Layout> ownLayout_;
  RankContext context_;
  Ordering ordering_;
  PageableBuffers pageable_;
  std::unique_ptr<Path> path_;
  OneSided oneSided_;
  std::optional<NetworkOneSided> network_;  // Replaces `oneSided_` where there are several hosts.
  Poisoner poisoner_;

  std::optional<DeferredFreer::Launch> launch_;
  std::span<const Call> remaining_;
  Phase phase_ = Phase::BetweenBatches;
};

// Ranks of one process need no memory that others can map, so they can do without registering the shared memory.
struct ExecutorMemory {
  explicit ExecutorMemory(const Membership& member)
      : processResources(ProcessResources::of(member.memory, member.layout.ranks(), member.layout[member.rank].device)),
        allocator(member.memory.get()) {
    if (!member.layout.oneProcess()) return;
    allocator = BumpAllocator(
        processResources->pinOrReplace(Flags(allocator, member.layout.ranks()).pages, sharedBytes(member.layout)));
  }

  std::shared_ptr<ProcessResources>
      processResources;  // Keeps the deferred freer off it until the RankContext holds it.
  BumpAllocator allocator;
};

}  // namespace

std::size_t sharedBytes(const Layout& layout) {
  BumpAllocator allocator;
  static_cast<void>(Flags(allocator, layout.ranks()));
  if (layout.ranks() > 1) makerFor(layout).reserve(allocator, layout);
  return allocator.used();
}

std::unique_ptr<Executor> makeExecutor(const Membership& member, const Barrier& barrier) {
  const DeviceScope scope(member.layout[member.rank].device);
  ExecutorMemory memory(member);
  BumpAllocator& allocator = memory.allocator;
  auto executor = std::make_unique<GpuExecutor>(member, member, allocator, [&](RankContext& context) {
    return makerFor(member.layout).make(allocator, context, barrier);
  });
  // Memory can be freed only after the peers that mapped it have collected too.
  barrier();
  DeferredFreer::get().tryFree();
  return executor;
}

std::unique_ptr<Executor> makeClusterExecutor(const Membership& world,
                                              const cluster::ControlCallbacks& controlCallbacks) {
  const DeviceScope scope(world.layout[world.rank].device);
  auto layout = std::make_unique<Layout>(std::vector{world.layout[world.rank]});
  const Membership alone{0, *layout, world.health, world.doorbells.subspan(world.rank, 1),
                         makePrivatePages(sharedBytes(*layout))};
  ExecutorMemory memory(alone);
  const auto makePath = [&](RankContext& context) { return makeClusterPath(context, world, controlCallbacks); };
  auto executor = std::make_unique<GpuExecutor>(alone, world, memory.allocator, makePath, std::move(layout));
  if (controlCallbacks.connectionManager != nullptr) executor->spanHosts(world, controlCallbacks);
  return executor;
}

}  // namespace tutti::gpu
