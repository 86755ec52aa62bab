// The path for ranks with a GPU each, as in NCCL: one resident kernel on each rank follows the Schedule and spins on
// its peers. The links are in the receiver's device memory (`peer`), or in pinned host memory (`staged`). Collectives
// and transfers have separate links, called lanes, and each thread block has its own in each lane, called a channel.
#include <algorithm>
#include <bit>

#include "gpu/memory/arenas.h"
#include "gpu/paths/launch_delay.h"
#include "gpu/paths/path.h"
#include "link/slots.h"
#include "link/work_queue.h"

namespace tutti::gpu {
namespace {

struct LaneBudget {
  std::size_t bytes;
  std::size_t leastSlotBytes;  // With smaller slots, more channels would only add synchronisation.
  std::size_t mostSlotBytes;
  int mostChannels;
  bool hasRows = false;  // Its kernel has several rows of channels, each for some of the peers.
};

struct Budget {
  LaneBudget collectives;
  LaneBudget transfers;
};

// Together they keep a rank within 32 MiB. That gives a transfer 64 channels among 2 ranks, 32 among 4 and 16 among 8.
constexpr Budget kInPeerMemory{{16 * kMiB, 16 * kKiB, 64 * kKiB, 64}, {14 * kMiB, 32 * kKiB, 64 * kKiB, 64, true}};
constexpr Budget kInHostMemory{{6 * kMiB, 16 * kKiB, 64 * kKiB, 16}, {2 * kMiB, 16 * kKiB, 64 * kKiB, 8, true}};

struct LaneGeometry {
  LaneGeometry(const LaneBudget& budget, int ranks, int blocks) {
    const std::size_t peers = ranks - 1;
    const auto affordable = static_cast<int>(budget.bytes / (peers * kLinkDepth * budget.leastSlotBytes));
    channels = std::max(1, std::min({blocks, budget.mostChannels, affordable}));
    // Whole rows should leave no blocks over.
    if (budget.hasRows) channels = std::max(1, blocks / static_cast<int>(divideUp(blocks, channels)));
    // A block moves a power of two in each turn, so a slot that is a little larger would take a whole turn more.
    slotBytes = std::bit_floor(slotBytesWithin(budget.bytes, channels * peers, budget.mostSlotBytes));
    links = static_cast<std::size_t>(channels) * ranks;
    payloadBytes = channels * peers * kLinkDepth * slotBytes;
  }

  int channels;
  std::size_t slotBytes;
  std::size_t links;
  std::size_t payloadBytes;
};

// An arena holds both lanes' words, and then both lanes' slots.
struct Geometry {
  Geometry(const Budget& budget, const Layout& layout)
      : collectives(budget.collectives, layout.ranks(), layout.residentBlocks()),
        transfers(budget.transfers, layout.ranks(), layout.residentBlocks()),
        wordsBytes((collectives.links + transfers.links) * sizeof(LinkWords)),
        arenaBytes(roundUp(wordsBytes + collectives.payloadBytes + transfers.payloadBytes, kPageBytes)) {}

  LaneGeometry collectives;
  LaneGeometry transfers;
  std::size_t wordsBytes;
  std::size_t arenaBytes;
};

// In device memory.
struct KernelCounters {
  std::uint64_t gaveUp;
  std::uint64_t endedBlocks;
};

class ResidentPath final : public Path {
 public:
  struct Region {
    Region(BumpAllocator& allocator, const Layout& layout)
        : arenaInfos(allocator.take<Arenas::Info>(layout.ranks())),
          hostArenas(allocator.takePages(layout.ranks() * Geometry(kInHostMemory, layout).arenaBytes)) {}

    std::span<Arenas::Info> arenaInfos;
    std::span<std::byte> hostArenas;
  };

  ResidentPath(StreamWriter& writer, const Region& region, const Barrier& barrier)
      : writer_(writer), launchDelay_(writer), chains_(context_.ranks()) {
    Geometry geometry(kInPeerMemory, context_.layout);
    auto arenas = Arenas::tryOnDevices(context_, region.arenaInfos, geometry.arenaBytes, geometry.wordsBytes, barrier);
    if (!arenas) {
      geometry = Geometry(kInHostMemory, context_.layout);
      arenas.emplace(context_, region.arenaInfos, region.hostArenas);
    }
    describeLinks(geometry, *arenas);
    geometry_ = {.ranks = context_.ranks(),
                 .collectiveSlotBytes = geometry.collectives.slotBytes,
                 .transferSlotBytes = geometry.transfers.slotBytes,
                 .multicastSlotBytes = 0,
                 .mostOneShotBytes = (arenas->memoryUse().stagesThroughHost ? 64 * kKiB : 2 * kMiB) / context_.ranks(),
                 .leastChunkBytes = 8 * kKiB,
                 .wantedPasses = static_cast<std::size_t>(geometry.collectives.channels)};
    transferGeometry_ = geometry_;
    // A transfer that takes fewer channels leaves more blocks for the group's other peers.
    transferGeometry_.leastChunkBytes = kInPeerMemory.transfers.leastSlotBytes;
    transferGeometry_.wantedPasses = geometry.transfers.channels;
  }

  bool takesSeries() const override { return true; }

  void begin(std::span<const Call> batch) override {
    batch_ = batch;
    collectivesLeft_ = batch[0].shape.isTransfer() ? batch.first(0) : batch;
    if (collectivesLeft_.size() > 1) launchDelay_.announce(collectivesLeft_.size());
    cursors_.clear();
    if (batch[0].shape.isTransfer()) {
      chains_.link(batch);
      cursors_ = chains_.heads();
    }
    prepareKernel();
  }

  Progress advance(Duration stalled) override {
    const bool launchesNow = !launched_;
    if (launchesNow) {
      if (!launchDelay_.mayLaunch(stalled)) return Progress::Blocked;
      launchKernel();
    }
    if (!launchDelay_.mayGoOn(launchesNow ? Duration::zero() : stalled))
      return launchesNow ? Progress::Moved : Progress::Blocked;
    if (!hasCallsLeft()) return Progress::Done;
    prepareKernel();
    return Progress::Moved;
  }

  bool waitsForSiblings(Duration stalled) const override { return launchDelay_.waitsForSiblings(stalled); }
  void abandon() noexcept override { launchDelay_.abandon(); }
  MemoryUse memoryUse() const override { return use_; }
  void useWindows(const WindowFinder& find) override { findWindow_ = find; }

 private:
  bool hasCallsLeft() const { return !cursors_.empty() || !collectivesLeft_.empty(); }

  void prepareKernel() {
    inKernel_.clear();
    batch_[0].shape.isTransfer() ? prepareTransfers() : prepareCollectives();
    launchDelay_.arrive(inKernel_);
    launched_ = false;
  }

  void launchKernel() {
    const PositionWork position = writer_.takePosition(hasCallsLeft() ? batch_.first(0) : batch_);
    if (batch_[0].shape.isTransfer()) {
      transfers_.links.position = position;
      writer_.launch(Kernel::ResidentTransfers, grid_, &transfers_);
    } else if (inKernel_.size() > 1) {
      series_.links.position = position;
      writer_.launch(Kernel::ResidentSeries, grid_, &series_);
    } else {
      collective_.links.position = position;
      suitsWindows(inKernel_[0].shape) ? launchOnWindows()
                                       : writer_.launch(Kernel::ResidentCollective, grid_, &collective_);
    }
    launchDelay_.didLaunch(inKernel_);
    launched_ = true;
  }

  // All ranks must decide alike. The window kernel takes two rounds of messages, where a small call takes one. A rooted
  // collective is better off with the schedule, which shares out the root's work.
  bool suitsWindows(const Shape& shape) const {
    const std::size_t bytes = shape.bytes * (shape.is<Blocks::Neither>() ? 1 : context_.ranks());
    return findWindow_ && bytes > geometry_.mostOneShotBytes && !shape.hasRoot();
  }

  void launchOnWindows() {
    const Call& call = collective_.scheduled.call;
    const Shape& shape = call.shape;
    const Extent extent = widestExtentOf(shape, context_.ranks());
    const auto find = [&](bool peersUseIt, const std::byte* buffer, std::size_t blocks) {
      return peersUseIt ? findWindow_({buffer, blocks * shape.bytes}) : WindowLocation{};
    };
    const WindowLocation input = find(partsReadPeers(shape), call.input, extent.inputBlocks);
    const WindowLocation output = find(partsWritePeers(shape), call.output, extent.outputBlocks);
    const WindowOffer offer{{input.number, input.offset}, {output.number, output.offset}};
    // Some collectives in place would overwrite input that peers have yet to read.
    const bool declines = (partsReadPeers(shape) && input.number == 0) ||
                          (partsWritePeers(shape) && output.number == 0) ||
                          (shape.overwritesSources() && call.input == call.output);
    const WindowCollectiveWork work{
        .overLinks = collective_,
        .offer = declines ? WindowOffer{} : offer,
        .inputs = {input.firstRanksStart, input.bytesApart},
        .outputs = {output.firstRanksStart, output.bytesApart},
        .fellBack = offer.isEmpty() ? nullptr : context_.onDevice(&context_.ownFlags().windowsFellBack),
        .endedRanks = context_.onDevice(context_.flags.endedRanks),
        .endedBlocks = &kernelCounters_->endedBlocks};
    writer_.launch(Kernel::WindowCollective, grid_, &work);
  }

  ScheduledCall scheduleNext() const {
    ScheduledCall next{collectivesLeft_[0], scheduleFor(collectivesLeft_[0].shape, context_.rank, geometry_)};
    if (writer_.capture() != 0) next.call.number = 0;
    return next;
  }

  void takeNext(const ScheduledCall& next) {
    series_.calls[inKernel_.size()] = next;
    inKernel_.push_back(collectivesLeft_[0]);
    collectivesLeft_ = collectivesLeft_.subspan(1);
    series_.count = static_cast<int>(inKernel_.size());
  }

  void prepareCollectives() {
    const auto needsOneBlock = [&](const ScheduledCall& next) {
      return next.schedule.passes == 1 && !suitsWindows(next.call.shape);
    };
    const ScheduledCall& first = collective_.scheduled = scheduleNext();
    grid_ = {static_cast<int>(std::min<std::size_t>(collective_.links.channels, first.schedule.passes))};
    takeNext(first);
    if (collectivesLeft_.empty() || !needsOneBlock(first)) return;
    const std::size_t most = std::min(series_.calls.size(), launchDelay_.mostTogether());
    while (!collectivesLeft_.empty() && inKernel_.size() < most) {
      const ScheduledCall next = scheduleNext();
      if (!needsOneBlock(next)) break;
      takeNext(next);
    }
  }

  void describeLinks(const Geometry& geometry, Arenas& arenas) {
    const std::size_t countsBytes = (geometry.collectives.links + geometry.transfers.links) * sizeof(LinkCounts);
    const std::size_t privateBytes = countsBytes + sizeof(KernelCounters);
    std::byte* privateMemory = context_.processResources->hold(driver().allocate(privateBytes, privateBytes));
    kernelCounters_ = reinterpret_cast<KernelCounters*>(privateMemory + countsBytes);
    use_ = arenas.memoryUse();
    use_.deviceBytes += privateBytes;
    ResidentLinks& links = collective_.links;
    links = {.rank = context_.rank,
             .ranks = context_.ranks(),
             .channels = geometry.collectives.channels,
             .wordsOffset = 0,
             .payloadOffset = geometry.wordsBytes,
             .slotBytes = geometry.collectives.slotBytes,
             .counts = reinterpret_cast<LinkCounts*>(privateMemory),
             .failed = context_.failedWord(),
             .gaveUp = &kernelCounters_->gaveUp,
             .position = {},
             .mismatches = context_.onDevice(context_.ownFlags().mismatches.data()),
             .arenas = {}};
    for (int rank = 0; rank < context_.ranks(); ++rank) links.arenas[rank] = arenas.of(rank);
    transfers_.links = series_.links = links;
    transfers_.links.channels = geometry.transfers.channels;
    transfers_.links.wordsOffset += geometry.collectives.links * sizeof(LinkWords);
    transfers_.links.payloadOffset += geometry.collectives.payloadBytes;
    transfers_.links.slotBytes = geometry.transfers.slotBytes;
    transfers_.links.counts += geometry.collectives.links;
  }

  // A kernel's parameters hold only so many transfers. A chain is those with one peer in one direction. Taking equally
  // many from every chain keeps the oldest unfinished transfer in the running kernel at both its ends: no deadlock.
  void prepareTransfers() {
    const std::size_t share = ResidentTransfersWork::kMostTransfers / cursors_.size();
    const bool allFit = batch_.size() <= ResidentTransfersWork::kMostTransfers;
    std::uint8_t count = 0;
    std::size_t mostPasses = 1;
    transfers_.chains = 0;
    for (int& cursor : cursors_) {
      transfers_.heads[transfers_.chains++] = count;
      for (std::size_t taken = 0; (allFit || taken < share) && cursor != Chains::kEnd; ++taken) {
        const Call& call = inKernel_.emplace_back(batch_[cursor]);
        const Schedule schedule = scheduleFor(call.shape, context_.rank, transferGeometry_);
        const bool sends = call.shape.collective == Collective::Send;
        mostPasses = std::max(mostPasses, schedule.passes);
        if (taken > 0) transfers_.transfers[count - 1].next = count;
        transfers_.labels[count] = call.shape.label;
        transfers_.transfers[count++] = {sends ? const_cast<std::byte*>(call.input) : call.output,
                                         call.shape.bytes,
                                         ResidentTransfersWork::kEnd,
                                         static_cast<std::uint32_t>(call.number),
                                         static_cast<std::uint32_t>(schedule.chunkBytes),
                                         static_cast<std::uint8_t>(call.shape.peer),
                                         sends,
                                         call.shape.uneven};
        cursor = chains_.after(cursor);
      }
    }
    std::erase(cursors_, Chains::kEnd);
    const auto channels = static_cast<int>(std::min<std::size_t>(transfers_.links.channels, mostPasses));
    grid_ = {channels, std::clamp(context_.layout.residentBlocks() / channels, 1, transfers_.chains)};
  }

  StreamWriter& writer_;
  const RankContext& context_ = writer_.context;
  LaunchDelay launchDelay_;
  std::vector<Call> inKernel_;
  Grid grid_{};
  bool launched_ = false;
  LinkGeometry geometry_{};
  LinkGeometry transferGeometry_{};
  MemoryUse use_;
  KernelCounters* kernelCounters_ = nullptr;
  WindowFinder findWindow_;
  ResidentCollectiveWork collective_{};
  ResidentSeriesWork series_{};
  ResidentTransfersWork transfers_{};
  std::span<const Call> batch_;
  std::span<const Call> collectivesLeft_;
  Chains chains_;
  std::vector<int> cursors_;
};

}  // namespace

PathMaker residentPath() { return makerOf<ResidentPath>(); }

}  // namespace tutti::gpu
