// The path for a communicator that spans hosts or also has CPU ranks. The proxy thread runs the same cluster::Engine as
// a CPU rank, and the GPU makes the moves. So the GPU does every reduction, the ranks of a host exchange through each
// other's arenas, and only what goes to other hosts is staged.
#include <algorithm>

#include "base/log.h"
#include "cluster/engine.h"
#include "cluster/planner.h"
#include "gpu/memory/arenas.h"
#include "gpu/memory/pass_memory.h"
#include "gpu/paths/path.h"
#include "gpu/proxy/engine_op.h"

namespace tutti::gpu {
namespace {

// Below this, registering a buffer costs more than staging it.
constexpr std::size_t kLeastRegisteredBytes = 256 * kKiB;
// The chains of a batch share this many messages, for one pass of each.
constexpr std::size_t kMessagesInTransferPasses = 16;

// A kernel that waits keeps its process's time slice, and can keep a sibling's kernel from starting. Other virtual
// GPUs may share the card without being in this communicator.
Proxy::Mode modeFor(const RankContext& context) {
  if (context.sharesContext) return Proxy::Mode::Inline;
  const PeerInfo& own = context.layout[context.rank];
  const bool mayWait = own.forcedPath ? own.forcedPath != GpuPath::Paced : !context.takesTurns && own.virtualGpu < 0;
  return mayWait ? Proxy::Mode::Resident : Proxy::Mode::InRounds;
}

// A running kernel on an AMD GPU is sure to see a NIC's writes only in fine-grained memory, which Tutti does not use.
cluster::ControlCallbacks withNicOrdering(cluster::ControlCallbacks callbacks, int device) {
  callbacks.locality.seesNicWrites = driver().facts(device).seesAdaptersWrites;
  callbacks.locality.seesFlushedNicWrites = findDriver().backEnd.kind != GpuBackEnd::Hip;
  return callbacks;
}

class ClusterPath final : public Path {
 public:
  ClusterPath(StreamWriter& writer, const Membership& world, const ClusterRegion& region,
              cluster::ControlCallbacks controlCallbacks, const Barrier& barrier)
      : context_(writer.context),
        worldLayout_(world.layout),
        engine_(world, makeLinks(world, region, barrier),
                withNicOrdering(std::move(controlCallbacks), context_.device())),
        planner_(world.layout, world.rank, engine_),
        memory_(context_, engine_.endpoints()),
        proxy_(writer, modeFor(context_)) {
    // An allocation or a registration can wait for a sibling that is blocked in the driver, while that sibling's kernel
    // waits for this rank. Nothing orders the calls of two threads, so only init is a safe time. An inline call leaves
    // no kernel.
    if (context_.hasSiblings && proxy_.mode() != Proxy::Mode::Inline) memory_.reserve(planner_.mostStagingBytes());
  }

  void reserve(std::span<const Call> batch) override { prepareOp(batch, false); }
  void begin(std::span<const Call> batch) override {
    proxy_.begin(batch, proxyOpOf(prepareOp(batch, true), engine_, context_.ownFlags(), proxy_.mode()));
  }

  Progress advance(Duration stalled) override { return proxy_.advance(stalled); }
  void abandon() noexcept override { proxy_.endInline(); }
  void flush() noexcept override { engine_.endpoints().flush(); }

  MemoryUse memoryUse() const override {
    const MemoryUse ofPasses = memory_.memoryUse();
    return {ofLinks_.deviceBytes + ofPasses.deviceBytes, ofLinks_.hostBytes + ofPasses.hostBytes,
            ofLinks_.stagesThroughHost};
  }

 private:
  EngineOp prepareOp(std::span<const Call> batch, bool registersBuffers) {
    if (batch[0].shape.isTransfer()) return prepareTransfers(batch, registersBuffers);
    std::shared_ptr<const CallPlan> plan = planner_.planFor(batch[0].shape, Reach::Staging, 1);
    if (!jobHasGpuDirect_) jobHasGpuDirect_ = engine_.endpoints().allTakeGpuMemory();
    const bool direct =
        *jobHasGpuDirect_ && plan->stagingStride != 0 && plan->smallestMessage >= cluster::kLeastZeroCopyBytes;
    return {.assignments = {memory_.assign(std::move(plan), direct)}, .registrations = {}};
  }

  // Chains run side by side, so each has its own part of the pinned memory.
  EngineOp prepareTransfers(std::span<const Call> batch, bool registersBuffers) {
    EngineOp op;
    std::map<int, std::size_t> chains;  // First the bytes that each needs, and then where they start.
    for (const Call& call : batch) chains[Chains::chainOf(call.shape)];
    const std::size_t messagesInPass =
        std::bit_floor(std::max<std::size_t>(1, kMessagesInTransferPasses / chains.size()));
    for (const Call& call : batch) {
      const std::shared_ptr<void> registration = registersBuffers ? registerBuffer(call) : nullptr;
      if (registration) op.registrations.push_back(registration);
      const auto plan = planner_.planFor(call.shape, registration ? Reach::Buffers : Reach::Staging, messagesInPass);
      op.assignments.push_back({plan});
      std::size_t& needed = chains[Chains::chainOf(call.shape)];
      needed = std::max(needed, plan->depth * plan->stagingStride);
    }
    std::size_t total = 0;
    for (auto& [chain, bytes] : chains) bytes = std::exchange(total, total + bytes);
    const ProcessResources::Pinned pinned = memory_.pinned(total);
    for (std::size_t index = 0; index < batch.size(); ++index) {
      const std::size_t start = chains[Chains::chainOf(batch[index].shape)];
      op.assignments[index].staging = pinned.onHost + start;
      op.assignments[index].stagingOnDevice = pinned.onDevice + start;
    }
    return op;
  }

  // A CPU rank cannot reach a GPU's memory, so on a host that has one the links stay in host memory.
  cluster::HostLinks makeLinks(const Membership& world, const ClusterRegion& region, const Barrier& barrier) {
    const cluster::LinkRegion& links = region.links;
    if (links.ranks == 1) return {world, links, links.memory, {}};
    if (links.ranks == context_.ranks()) {
      const std::size_t bytes = ArenaMap(cluster::linkGeometryFor(links.ranks, cluster::LinkMemory::Device)).bytes();
      if (auto arenas = Arenas::tryOnDevices(context_, region.arenaInfos, bytes, 0, barrier)) {
        ofLinks_ = arenas->memoryUse();
        return {world, links, cluster::LinkMemory::Device, [&](int index) { return arenas->of(index); }};
      }
    }
    ofLinks_ = {.hostBytes = links.arenaBytes, .stagesThroughHost = true};
    std::byte* const arenas = context_.processResources->pin(links.arenas);
    return {world, links, links.memory, [&](int index) { return arenas + index * links.arenaBytes; }};
  }

  // A transfer whose buffer the transport can reach needs no staging, and so no kernel.
  std::shared_ptr<void> registerBuffer(const Call& call) const {
    const Shape& shape = call.shape;
    if (!shape.isTransfer() || shape.bytes < kLeastRegisteredBytes) return nullptr;
    const bool sends = shape.collective == Collective::Send;
    const bool endsInShortMessage = (shape.bytes - 1) % kLeastMessageBytes + 1 < cluster::kLeastZeroCopyBytes;
    if (worldLayout_.sameHost(shape.peer, context_.worldRank) || endsInShortMessage ||
        (!sends && !engine_.endpoints().callbacks().locality.seesNicWrites))
      return nullptr;
    std::shared_ptr<void> registration =
        engine_.endpoints().registerGpuBuffer({sends ? call.input : call.output, shape.bytes}, shape.peer);
    if (registration && log::enabled(log::Topic::P2p)) {
      log::info(log::Topic::P2p, text("rank {} {} {} bytes with no staging", context_.worldRank,
                                      sends ? "sends" : "receives", shape.bytes));
    }
    return registration;
  }

  const RankContext& context_;
  const Layout& worldLayout_;
  MemoryUse ofLinks_;
  cluster::Engine engine_;
  cluster::Planner planner_;
  PassMemory memory_;
  std::optional<bool> jobHasGpuDirect_;  // What the peers offer is not known until init has ended.
  Proxy proxy_;
};

}  // namespace

std::unique_ptr<Path> makeClusterPath(StreamWriter& writer, const Membership& world, const ClusterRegion& region,
                                      cluster::ControlCallbacks controlCallbacks, const Barrier& barrier) {
  return std::make_unique<ClusterPath>(writer, world, region, std::move(controlCallbacks), barrier);
}

}  // namespace tutti::gpu
