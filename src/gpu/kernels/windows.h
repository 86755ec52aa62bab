// A collective between GPUs in which each rank makes its part of the CopyReduceOps straight on all ranks' windows.
//
// Block b of a rank works with block b of every other. Each sends the other an offer, which says where its buffers are,
// and releases the other's offer once it has finished with those buffers. Unless the offers name the same windows on
// all ranks, they follow the schedule instead.
//
// A failed call's output must stay poisoned, and its buffers are the program's again. So with its offer a block
// sends a claim, which says that it may start on the peer's buffers. A block that cannot start cancels, which tells its
// peers not to start either, and then waits for those that have claimed. Once it has started, a block waits for nothing
// until it releases the offers, so that wait is short. The last block to end writes the poison.
#pragma once

#include "gpu/kernels/resident.h"

namespace tutti::gpu::device {

class WindowBlock {
 public:
  enum class Outcome { Done, Failed, LeftToSchedule };

  // Of every rank.
  struct Buffers {
    std::array<const std::byte*, kMaxGpuRanks> inputs;
    std::array<std::byte*, kMaxGpuRanks> outputs;
  };

  TUTTI_DEVICE WindowBlock(const WindowCollectiveWork& work, Addresses& table, Buffers& buffers)
      : work_(work),
        call_(work.overLinks.scheduled.call),
        links_(work.overLinks.links),
        table_(table),
        buffers_(buffers),
        shape_(call_.shape) {
    shape_.isOffer = true;
  }

  TUTTI_DEVICE Outcome run() {
    if (!syncBlockAll(exchangeOffers())) {
      cancel();
      return Outcome::Failed;
    }
    const bool usesWindows = syncBlockAll(agrees_);
    if (usesWindows) makeOwnPart();
    forEachPeer(Duty::AwaitData, [&](int /*peer*/, const Link& link) {
      if (usesWindows) fenceSystem();  // The release also tells the peer that this block's writes have arrived.
      link.release();
    });
    bool succeeded = true;
    if (usesWindows)
      forEachPeer(Duty::AwaitSlot, [&](int peer, const Link& link) { succeeded &= awaitEnd(peer, link); });
    if (!syncBlockAll(succeeded)) return Outcome::Failed;
    return usesWindows ? Outcome::Done : Outcome::LeftToSchedule;
  }

 private:
  static constexpr std::size_t kPartAlignment = 512;

  template <class Visit>
  TUTTI_DEVICE void forEachPeer(Duty duty, Visit visit) const {
    forEachRank(links_, duty, [&](int rank) {
      if (rank != links_.rank) visit(rank, Link(links_, rank));
    });
  }

  TUTTI_DEVICE bool exchangeOffers() {
    const ScalarBits factor = readFactor(call_.factor, shape_.type);
    bool healthy = true;
    forEachPeer(Duty::AwaitSlot, [&](int peer, const Link& link) {
      if (!(healthy = healthy && await(links_, [&] { return link.hasFreeSlot(); }))) return;
      *reinterpret_cast<WindowOffer*>(link.slotToWrite()) = work_.offer;
      if (work_.offer.isEmpty()) return link.publish(shape_, factor, call_.number);
      offeredTo_ |= std::uint64_t{1} << peer;
      healthy = link.publishWithClaim(shape_, factor, call_.number);
    });
    forEachRank(links_, Duty::AwaitData, [&](int rank) {
      if (rank == links_.rank) return enter(rank, work_.offer, factor);
      const Link link(links_, rank);
      if ((healthy = healthy && await(links_, [&] { return link.hasArrived(shape_, call_.number); })))
        enter(rank, offerIn(link.slotToRead()), link.factor());
    });
    return healthy;
  }

  TUTTI_DEVICE void cancel() const {
    forEachPeer(Duty::AwaitSlot, [](int /*peer*/, const Link& link) { link.cancel(); });
    fenceSystem();
    forEachPeer(Duty::AwaitSlot, [&](int peer, const Link& link) {
      if ((offeredTo_ >> peer & 1) != 0 && link.peerHasClaimed()) awaitEnd(peer, link);
    });
    syncBlock();
  }

  // Returns once the peer's block will not touch this rank's buffers again, and gives whether it made its part.
  TUTTI_DEVICE bool awaitEnd(int peer, const Link& link) const {
    for (unsigned polls = 1;; ++polls, relax()) {
      if (link.allAreReleased()) return true;
      if (polls % kPollsPerFailureCheck != 0) continue;
      if (link.peerHasCancelled() || (loadAcquire(work_.endedRanks) >> peer & 1) != 0) return link.allAreReleased();
    }
  }

  TUTTI_DEVICE static WindowOffer offerIn(const std::byte* slot) {
    const auto* words = reinterpret_cast<const std::uint64_t*>(slot);
    return {{loadRelaxed(words), loadRelaxed(words + 1)}, {loadRelaxed(words + 2), loadRelaxed(words + 3)}};
  }

  TUTTI_DEVICE void enter(int rank, const WindowOffer& offer, ScalarBits factor) {
    const WindowOffer& own = work_.offer;
    agrees_ &= !own.isEmpty() && offer.input.window == own.input.window && offer.output.window == own.output.window;
    const bool isOwn = rank == links_.rank;
    buffers_.inputs[rank] = isOwn ? call_.input : work_.inputs.of(rank) + offer.input.offset;
    buffers_.outputs[rank] = isOwn ? call_.output : work_.outputs.of(rank) + offer.output.offset;
    table_.factors[rank] = factor;
  }

  // The sources of a reduction start at rank 0, as the table of factors does.
  TUTTI_DEVICE void makeOwnPart() {
    const Shape& shape = call_.shape;
    TUTTI_KEEP_ROLLED for (int index = 0; index < rankPartCount(shape, links_.rank, links_.ranks); ++index) {
      const auto [op, range] = rankPartOf(shape, links_.rank, links_.ranks, index, kPartAlignment);
      for (int at = threadIndex(); at < links_.ranks; at += threadCount()) {
        if (at < op.sourceCount)
          table_.sources[at] = buffers_.inputs[op.firstSource + at] + op.inputBlock * shape.bytes + range.start;
        if (at >= op.destinationCount) continue;
        // Each rank starts with itself and goes round, so that not all write to the same peer at once.
        const int rank = op.firstDestination + (links_.rank + at) % op.destinationCount;
        table_.destinations[at] = buffers_.outputs[rank] + op.outputBlock * shape.bytes + range.start;
      }
      syncBlock();
      combine(table_.operands(range.bytes, op.sourceCount, op.destinationCount), shape.type, shape.op, rowThreads());
      syncBlock();
    }
  }

  const WindowCollectiveWork& work_;
  const Call& call_;
  const ResidentLinks& links_;
  Addresses& table_;
  Buffers& buffers_;
  Shape shape_;                  // Of an offer.
  std::uint64_t offeredTo_ = 0;  // By this thread: a bit for each rank.
  bool agrees_ = true;
};

struct BlockEnd {
  bool isLast = false;
  bool anyFailed = false;  // Only the last block learns this.
};

// So that one atomic operation does, the blocks that failed are counted in the counter's upper half.
TUTTI_DEVICE BlockEnd countEndedBlock(std::uint64_t* counter, bool failed) {
  constexpr std::uint64_t kFailed = std::uint64_t{1} << 32;
  const std::uint64_t own = failed ? kFailed + 1 : 1;
  const std::uint64_t total = fetchAndAdd(counter, own) + own;
  if (static_cast<int>(total % kFailed) != blockCount()) return {};
  *counter = 0;
  return {true, total >= kFailed};
}

TUTTI_DEVICE void runWindowCollective(const WindowCollectiveWork& work) {
  TUTTI_BLOCK_SHARED CollectiveBlock::Shared shared;
  TUTTI_BLOCK_SHARED WindowBlock::Buffers buffers;
  const ResidentLinks& links = work.overLinks.links;
  reportPosition(links, links.position.inside);
  const WindowBlock::Outcome outcome = WindowBlock(work, shared.table, buffers).run();
  if (outcome == WindowBlock::Outcome::LeftToSchedule) {
    if (work.fellBack != nullptr && blockIndex() == 0 && threadIndex() == 0) storeRelaxed(work.fellBack, 1);
    CollectiveBlock(work.overLinks.scheduled, links, shared).run();
    syncBlock();
  }
  // Peers touch no buffer that has not been offered, so the blocks then need not wait for each other.
  if (work.offer.isEmpty()) {
    if (outcome == WindowBlock::Outcome::Failed) giveUp(links, work.overLinks.scheduled.call);
    return reportPosition(links, links.position.after);
  }
  const bool failed = outcome == WindowBlock::Outcome::Failed;
  const BlockEnd end = threadIndex() == 0 ? countEndedBlock(work.endedBlocks, failed) : BlockEnd{};
  if (!syncBlockAll(!end.anyFailed)) {
    giveUp(links, work.overLinks.scheduled.call);
    syncBlock();
  }
  if (end.isLast) storeRelaxed(links.position.flag, links.position.after);
}

}  // namespace tutti::gpu::device
