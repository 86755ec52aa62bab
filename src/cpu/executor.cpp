#include "cpu/executor.h"

#include "cpu/eager_calls.h"
#include "cpu/one_sided.h"
#include "cpu/poll_backoff.h"
#include "cpu/zero_copy_collectives.h"
#include "cpu/zero_copy_transfers.h"
#include "link/links.h"
#include "simd/copy.h"

namespace tutti::host {
namespace {

constexpr int kQuickPolls = 64;

// Where ranks share cores, each runs as far ahead as its links allow before it gives way. Memory limits the depth.
std::size_t headerDepthFor(int ranks) { return ranks <= 32 ? 64 : kLeastHeaderDepth; }

struct Region {
  Region(Carver& carver, const Fabric& fabric)
      : control(carver, fabric.ranks, headerDepthFor(fabric.ranks)),
        readers(carver, fabric.ranks),
        notices(carver.take<DirectCollectives::Notice>(fabric.ranks)),
        offers(carver.take<DirectTransfers::Offer>(std::size_t{1} * fabric.ranks * fabric.ranks)),
        signals(carver.take<std::atomic<std::uint64_t>>(offers.size())),
        arenaBytes(roundUp(ArenaMap(fabric).bytes(), kPageBytes)),
        arenas(carver.takePages(arenaBytes * fabric.ranks)) {}

  LinkControl control;
  Reader::Board readers;
  std::span<DirectCollectives::Notice> notices;
  std::span<DirectTransfers::Offer> offers;
  std::span<std::atomic<std::uint64_t>> signals;
  std::size_t arenaBytes;
  std::span<std::byte> arenas;
};

class HostExecutor final : public Executor {
 public:
  HostExecutor(const Membership& member, const Fabric& fabric, const Region& region)
      : memory_(member.memory),
        links_(member, region.control, fabric, true),
        agenda_(member.rank, fabric),
        reader_(member, region.readers),
        directCollectives_(reader_, region.notices),
        directTransfers_(reader_, region.offers, kLinkDepth * fabric.transferSlotBytes),
        writers_(fabric.ranks),
        brief_(member, fabric, links_, writers_, directTransfers_),
        oneSided_(member, region.signals),
        hostBytes_(measure<Region>(fabric) / fabric.ranks),
        quickPolls_(member.layout.crowdingOf(member.rank) == Crowding::None ? kQuickPolls : 1) {
    for (int rank = 0; rank < fabric.ranks; ++rank) links_.attach(rank, &region.arenas[rank * region.arenaBytes]);
  }

  // A call that was started may never have been waited for.
  ~HostExecutor() override { abandon(); }

  void begin(std::span<Call> calls) override {
    const auto isBrief = [&](const Call& call) {
      return brief_.suits(call.shape) && (calls.size() == 1 || call.factor.address == nullptr);
    };
    const bool areBrief =
        std::all_of(calls.begin(), calls.end(), isBrief) && (calls.size() == 1 || !agenda_.haveDependencies(calls));
    way_ = !areBrief ? Way::Schedules : calls.size() == 1 ? Way::LoneBrief : Way::BriefGroup;
    if (way_ == Way::LoneBrief) {
      fetchFactor(calls[0]);
      lone_ = calls.data();
      loneIsSent_ = brief_.trySend(*lone_);
      justExchanged_ = loneIsSent_ && lone_->shape.isCollective() && !lone_->shape.hasRoot();
    } else if (way_ == Way::BriefGroup) {
      if (!tryBeginExchange(calls)) brief_.load(calls);
    } else {
      scheduled_ = calls;
      agenda_.load(calls);
    }
  }

  Progress advance(Duration /*stalled*/) override {
    if (way_ == Way::LoneBrief) return advanceLone();
    if (way_ == Way::BriefGroup) return advanceBriefGroup();
    bool moved = false;
    // A rank that received first would keep its peer waiting, and the two would then take turns.
    for (const bool receives : {false, true}) {
      for (Run& run : agenda_.runs()) {
        if ((run.call->shape.collective == Collective::Recv) == receives) moved |= takeTurn(run);
      }
    }
    if (!moved) return Progress::Blocked;
    return agenda_.renew() ? Progress::Moved : Progress::Done;
  }

  std::function<Progress()> beginApart(const Call& transfer) override {
    if (brief_.suits(transfer.shape)) {
      return [this, &transfer] {
        return brief_.trySend(transfer) && brief_.tryReceive(transfer) ? Progress::Done : Progress::Blocked;
      };
    }
    if (apart_.empty()) apart_.resize(Chains::countFor(reader_.ranks()));
    std::optional<Run>& place = apart_[Chains::chainOf(transfer.shape)];
    return [this, &run = place.emplace(agenda_.runOf(transfer))] {
      return !takeTurn(run) ? Progress::Blocked : run.pipeline.done() ? Progress::Done : Progress::Moved;
    };
  }

  void abandon() noexcept override {
    directCollectives_.abandon();
    directTransfers_.abandon();
    oneSided_.abandon();
  }

  StreamPosition inspect() override { return oneSided_.position(); }
  MemoryUse memoryUse() const override { return {.hostBytes = hostBytes_}; }

 private:
  enum class Way { LoneBrief, BriefGroup, Schedules };

  // A bounded turn keeps one long message from holding up the others, or an abort.
  bool takeTurn(Run& run) {
    if (run.call->factor.address != nullptr) fetchFactor(scheduled_[run.call - scheduled_.data()]);
    if (const std::optional<Progress> progress = bypassLinks(run)) {
      if (progress == Progress::Done) run.pipeline = {};
      return progress != Progress::Blocked;
    }
    int turn = 0;
    for (; turn < kLinkDepth && !run.pipeline.done() && links_.ready(run); ++turn) {
      run.forEachStep([&](const Step& step) { execute(run, step); });
      run.pipeline.next();
    }
    return turn != 0;
  }

  // Nothing for a call that goes through the links.
  std::optional<Progress> bypassLinks(const Run& run) {
    const Call& call = *run.call;
    if (call.shape.isOneSided()) return oneSided_.advance(call);
    if (call.shape.collective == Collective::Send) return directTransfers_.send(call);
    if (call.shape.collective == Collective::Recv) {
      if (!directTransfers_.hasOfferFrom(call.shape.peer) || links_.ready(run)) return std::nullopt;
      return directTransfers_.receive(call);
    }
    return directCollectives_.suits(call.shape) ? directCollectives_.advance(call) : std::nullopt;
  }

  // The commonest group is a send and a receive. Once the send is away, what is left is a lone call.
  bool tryBeginExchange(std::span<const Call> calls) {
    if (calls.size() != 2) return false;
    const std::size_t send = calls[0].shape.collective == Collective::Send ? 0 : 1;
    const Call& receive = calls[1 - send];
    loneIsSent_ = calls[send].shape.collective == Collective::Send && receive.shape.collective == Collective::Recv &&
                  brief_.trySend(calls[send]);
    if (!loneIsSent_) return false;
    way_ = Way::LoneBrief;
    lone_ = &receive;
    justExchanged_ = true;
    return true;
  }

  Progress advanceLone() {
    loneIsSent_ = loneIsSent_ || brief_.trySend(*lone_);
    if (!loneIsSent_) return Progress::Blocked;
    if (std::exchange(justExchanged_, false) && quickPolls_ > 1) {
      headStart_.give();
      const bool isDone = brief_.tryReceive(*lone_);
      headStart_.noteFirstLook(isDone);
      if (isDone) return Progress::Done;
    }
    // A peer on another core usually answers within a few polls, which are quicker here than through the caller.
    for (int poll = 0; poll < quickPolls_; ++poll) {
      if (brief_.tryReceive(*lone_)) return Progress::Done;
    }
    return Progress::Blocked;
  }

  Progress advanceBriefGroup() {
    Progress progress = brief_.advanceGroup();
    for (int poll = 1; poll < quickPolls_ && progress != Progress::Done; ++poll) {
      progress = std::max(progress, brief_.advanceGroup());
    }
    return progress;
  }

  void execute(const Run& run, const Step& step) {
    const Move move = links_.open(run, step);
    const Shape& shape = run.call->shape;
    const bool writesOutput =
        move.destinationCount != 0 && step.to.local && move.destinations[0] == run.call->output + step.outputOffset;
    int destinations = step.bytes == 0 ? 0 : move.destinationCount;
    if (!step.reduces && destinations == (writesOutput ? 2 : 1)) {
      writeSlot(run, step, move.sources[0], move.destinations[--destinations]);
    }
    const bool streams = writesOutput && reader_.streams(shape);
    if (!step.reduces && !streams && destinations == 1) {
      simd::copy(move.sources[0], step.bytes, move.destinations[0]);
    } else if (destinations != 0) {
      const simd::Combiner combine = step.reduces ? simd::combinerFor(shape.type, shape.op) : copy_;
      combine({move.sources, move.destinations, move.factors, step.bytes, move.sourceCount, destinations, streams});
    }
    links_.close(run, step);
  }

  void writeSlot(const Run& run, const Step& step, const std::byte* from, std::byte* slot) {
    const Ends& to = step.to;
    // A request's slot was last read here, as the reply to an earlier one, so streaming cannot pay.
    if (to.route == Route::Request) {
      simd::copy(from, step.bytes, slot);
      return;
    }
    const int rank = reader_.member.rank;
    const int writer = to.route == Route::Multicast ? rank : to.peers.first + (to.peers.first == rank ? 1 : 0);
    writers_[writer].write(from, slot, step.bytes, links_.placementOf(run.schedule.chunkBytes));
  }

  std::shared_ptr<std::byte> memory_;
  Links links_;
  Agenda agenda_;
  std::span<Call> scheduled_;
  std::vector<std::optional<Run>> apart_;  // By chain.
  Reader reader_;
  DirectCollectives directCollectives_;
  DirectTransfers directTransfers_;
  std::vector<SlotWriter> writers_;  // By peer. The rank's own is for its multicasts.
  BriefCalls brief_;
  OneSided oneSided_;
  std::size_t hostBytes_;
  int quickPolls_;
  Way way_ = Way::Schedules;
  const Call* lone_ = nullptr;
  bool loneIsSent_ = false;
  bool justExchanged_ = false;  // The peers are sending at this same moment.
  HeadStart headStart_;
  simd::Combiner copy_ = simd::combinerFor(DataType::Uint8, ReduceOp::Copy);
};

}  // namespace

Fabric fabricFor(const Layout& layout) {
  const int peers = layout.ranks() - 1;
  constexpr std::size_t kMostSlotBytes = 128 * kKiB;
  // A collective uses all links at once, and their slots should stay in the cache together.
  const std::size_t cachedSlotBytes = std::max(32 * kKiB, slotBytesWithin(kMiB, peers, kMostSlotBytes));
  return {.ranks = layout.ranks(),
          .collectiveSlotBytes = slotBytesWithin(12 * kMiB, peers, cachedSlotBytes),
          .transferSlotBytes = slotBytesWithin(8 * kMiB, peers, kMostSlotBytes),
          .multicastSlotBytes = kMostSlotBytes,
          .wholeMessageBytes = std::min(16 * kKiB, 128 * kKiB / layout.ranks()),
          .leastChunkBytes = 32 * kKiB,
          .wantedPasses = 2,
          .sharesCores = layout.crowded()};
}

std::size_t sharedBytes(const Layout& layout) { return measure<Region>(fabricFor(layout)); }

std::unique_ptr<Executor> makeExecutor(const Membership& member) {
  const Fabric fabric = fabricFor(member.layout);
  Carver carver(member.memory.get());
  return std::make_unique<HostExecutor>(member, fabric, Region(carver, fabric));
}

}  // namespace tutti::host
