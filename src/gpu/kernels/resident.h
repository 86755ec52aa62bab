// The kernels for ranks with a GPU each. They stay resident, and follow a Schedule over links in each other's arenas.
//
// Each thread block is a channel, with links of its own, and takes every n-th pass. A link holds kLinkDepth slots: the
// sender publishes a message with a release store of its count, and the receiver returns the slot in the same way. A
// block that sees the communicator fail sets `gaveUp` and poisons the call's output; no later wait then succeeds.
#pragma once

#include "gpu/kernels/combine.h"

namespace tutti::gpu::device {

// Reads `gaveUp` at the first poll, and the failed word every kPollsPerFailureCheck polls after that.
TUTTI_DEVICE bool mustGiveUp(const ResidentLinks& links, unsigned polls) {
  if (polls % kPollsPerFailureCheck != 0) return false;
  if (polls == 0) return loadRelaxed(links.gaveUp) != 0;
  if (loadRelaxed(links.failed) == 0) return false;
  storeRelease(links.gaveUp, 1);
  return true;
}

// False on failure. The condition and the failure are checked together, so that their loads overlap.
template <class Condition>
TUTTI_DEVICE bool await(const ResidentLinks& links, Condition condition) {
  for (unsigned polls = 0;; ++polls, relax()) {
    const bool givesUp = mustGiveUp(links, polls);
    const bool ready = condition();
    if (givesUp || ready) return !givesUp;
  }
}

// It poisons the whole output, since other blocks may have finished their shares. In place that is also their input,
// so a release comes first: a block that reads poison is then sure to find `gaveUp` set.
TUTTI_DEVICE void giveUp(const ResidentLinks& links, const Call& call) {
  storeRelease(links.gaveUp, 1);
  poison(poisonRangesOf(call, links.rank, links.ranks), blockThreads());
}

// The block's last thread has the least to do.
TUTTI_DEVICE void reportPosition(const ResidentLinks& links, std::uint32_t state) {
  if (blockIndex() == 0 && rowIndex() == 0 && threadIndex() == threadCount() - 1)
    storeRelaxed(links.position.flag, state);
}

// This block's links to one peer. Each side of it is used by one thread at a time.
class Link {
 public:
  TUTTI_DEVICE static LinkCounts& keptCounts(const ResidentLinks& links, int peer) {
    return links.counts[blockIndex() * links.ranks + peer];
  }

  TUTTI_DEVICE Link(const ResidentLinks& links, int peer, LinkCounts& counts)
      : links_(links), peer_(peer), counts_(counts) {}
  TUTTI_DEVICE Link(const ResidentLinks& links, int peer) : Link(links, peer, keptCounts(links, peer)) {}

  TUTTI_DEVICE bool hasFreeSlot() const {
    return counts_.sent < kLinkDepth || loadAcquire(&words(links_.rank, peer_).released) + kLinkDepth > counts_.sent;
  }

  // A message of a different call never counts as arrived: the watchdog finds the report and fails the communicator.
  TUTTI_DEVICE bool hasArrived(const Shape& shape, std::uint64_t number) const {
    if (loadAcquire(&incoming().published) != counts_.received + 1) return false;
    const bool sameCall = incoming().collective == number || incoming().collective == 0 || number == 0;
    if (sameCall && incoming().shape == shape.signature()) return true;
    if (blockIndex() == 0) reportMismatch(shape, number);
    return false;
  }

  TUTTI_DEVICE std::byte* slotToWrite() const { return slot(peer_, links_.rank, counts_.sent); }
  TUTTI_DEVICE const std::byte* slotToRead() const { return slot(links_.rank, peer_, counts_.received); }
  TUTTI_DEVICE ScalarBits factor() const { return incoming().factor; }

  // This and release() follow a barrier, so they cover the whole block's writes and reads.
  TUTTI_DEVICE void publish(const Shape& shape, ScalarBits factor, std::uint64_t collective) const {
    std::uint64_t* const published = writeHeader(shape, factor, collective);
    storeRelease(published, ++counts_.sent);
  }
  // The values that were read from the slot have been used by now, so this needs no fence.
  TUTTI_DEVICE void release() const { storeUnfenced(&words(peer_, links_.rank).released, ++counts_.received); }
  TUTTI_DEVICE bool allAreReleased() const { return loadAcquire(&words(links_.rank, peer_).released) == counts_.sent; }

  // For the window kernel. A rank claims and then looks for a cancellation, and its peer cancels and then looks for a
  // claim. With a fence between the two steps on both sides, at least one of them sees the other.
  TUTTI_DEVICE bool publishWithClaim(const Shape& shape, ScalarBits factor, std::uint64_t collective) const {
    std::uint64_t* const published = writeHeader(shape, factor, collective);
    storeUnfenced(&words(peer_, links_.rank).claimed, ++counts_.sent);
    fenceSystem();
    storeUnfenced(published, counts_.sent);
    return !peerHasCancelled();
  }
  TUTTI_DEVICE bool peerHasClaimed() const {
    return loadAcquire(&words(links_.rank, peer_).claimed) > counts_.received;
  }
  TUTTI_DEVICE void cancel() const { storeRelease(&words(peer_, links_.rank).cancelled, 1); }
  TUTTI_DEVICE bool peerHasCancelled() const { return loadAcquire(&words(links_.rank, peer_).cancelled) != 0; }

 private:
  TUTTI_DEVICE LinkWords& words(int owner, int other) const {
    return reinterpret_cast<LinkWords*>(links_.arenas[owner] + links_.wordsOffset)[blockIndex() * links_.ranks + other];
  }

  // Gives the word that publishes it.
  TUTTI_DEVICE std::uint64_t* writeHeader(const Shape& shape, ScalarBits factor, std::uint64_t collective) const {
    LinkWords::Header& header = words(peer_, links_.rank).headers[counts_.sent % kLinkDepth];
    header.shape = shape.signature();
    header.factor = factor;
    header.collective = collective;
    return &header.published;
  }

  TUTTI_DEVICE const LinkWords::Header& incoming() const {
    return words(links_.rank, peer_).headers[counts_.received % kLinkDepth];
  }

  TUTTI_DEVICE std::byte* slot(int receiver, int sender, std::uint64_t message) const {
    const std::size_t link = blockIndex() * (links_.ranks - 1) + sender - (sender > receiver ? 1 : 0);
    return links_.arenas[receiver] + links_.payloadOffset +
           (link * kLinkDepth + message % kLinkDepth) * links_.slotBytes;
  }

  TUTTI_DEVICE void reportMismatch(const Shape& shape, std::uint64_t number) const {
    MismatchReport& report = links_.mismatches[peer_];
    if (loadRelaxed(&report.made) != 0) return;
    report.ours = shape;
    report.number = number;
    report.theirs = incoming().shape;
    storeRelease(&report.made, 1);
  }

  const ResidentLinks& links_;
  int peer_;
  LinkCounts& counts_;
};

// Each duty takes a microsecond or two of loads or of a fence, so each has warps of its own and they all overlap.
enum class Duty { AwaitData, AwaitSlot, Publish, Release };

template <class Visit>
TUTTI_DEVICE void forEachRank(const ResidentLinks& links, Duty duty, Visit visit) {
  constexpr int kDuties = 4;
  const int first = threadIndex() - static_cast<int>(duty) * (threadCount() / kDuties);
  TUTTI_KEEP_ROLLED for (int rank = first; rank >= 0 && rank < links.ranks; rank += threadCount()) visit(rank);
}

// A rank's place among a stage's operands, which are in rank order.
TUTTI_DEVICE int positionOf(int rank, const Ends& ends, int self) {
  const int peersBefore = std::max(0, std::min<int>(rank, ends.peers.end) - ends.peers.first);
  const auto isSkippedBefore = [&](int other) {
    return other >= ends.peers.first && other < ends.peers.end && other < rank;
  };
  return peersBefore - (isSkippedBefore(ends.peers.except) ? 1 : 0) -
         (self != ends.peers.except && isSkippedBefore(self) ? 1 : 0) + (ends.local && self < rank ? 1 : 0);
}

class CollectiveBlock {
 public:
  // A step is opened while the one before is still being closed, so each of the two has counts of its own.
  struct Shared {
    Addresses table;
    std::array<LinkCounts, kMaxGpuRanks> opened;
    std::array<LinkCounts, kMaxGpuRanks> closed;
  };

  TUTTI_DEVICE CollectiveBlock(const ScheduledCall& scheduled, const ResidentLinks& links, Shared& shared)
      : call_(scheduled.call),
        schedule_(scheduled.schedule),
        links_(links),
        table_(shared.table),
        shared_(shared),
        factor_(readFactor(call_.factor, call_.shape.type)) {}

  // The blocks take the passes in turn.
  TUTTI_DEVICE void run() {
    forEachRank(links_, Duty::AwaitData, [&](int rank) {
      shared_.closed[rank].received = shared_.opened[rank].received = Link::keptCounts(links_, rank).received;
    });
    forEachRank(links_, Duty::AwaitSlot, [&](int rank) {
      shared_.closed[rank].sent = shared_.opened[rank].sent = Link::keptCounts(links_, rank).sent;
    });
    const std::size_t passes = (schedule_.passes - blockIndex() + blockCount() - 1) / blockCount();
    for (Pipeline pipeline(schedule_.stageCount, passes); !pipeline.done(); pipeline.next()) {
      const Stage& stage = schedule_.stages[pipeline.stage()];
      const std::size_t pass = pipeline.pass() * blockCount() + blockIndex();
      if (!syncBlockAll(open(stage, pass))) return giveUp(links_, call_);
      if (stage.fan == Fan::None) {
        runWhole(stage, pass);
      } else {
        runFanned(stage, pass);
      }
      // If another block has given up, this step may have read its poison, which a peer must not take for input, or
      // have written over it.
      if (!syncBlockAll(blockCount() == 1 || loadRelaxed(links_.gaveUp) == 0)) return giveUp(links_, call_);
      close(stage);
    }
  }

 private:
  // Waits for the links, and enters their slots in the table. Gives false on failure.
  TUTTI_DEVICE bool open(const Stage& stage, std::size_t pass) {
    const int self = links_.rank;
    const bool fanned = stage.fan != Fan::None;
    bool healthy = true;
    forEachRank(links_, Duty::AwaitData, [&](int rank) {
      const int source = fanned ? rank : positionOf(rank, stage.from, self);
      if (rank == self && !fanned) {
        enterBuffers(schedule_.step(stage, pass, self), source, positionOf(rank, stage.to, self));
      }
      if (!stage.from.peers.has(rank, self)) return;
      const Link link(links_, rank, shared_.opened[rank]);
      healthy = healthy && await(links_, [&] { return link.hasArrived(call_.shape, call_.number); });
      table_.sources[source] = link.slotToRead();
      if (healthy) table_.factors[source] = link.factor();
      ++shared_.opened[rank].received;
    });
    forEachRank(links_, Duty::AwaitSlot, [&](int rank) {
      if (!stage.to.peers.has(rank, self)) return;
      const Link link(links_, rank, shared_.opened[rank]);
      healthy = healthy && await(links_, [&] { return link.hasFreeSlot(); });
      table_.destinations[fanned ? rank : positionOf(rank, stage.to, self)] = link.slotToWrite();
      ++shared_.opened[rank].sent;
    });
    return healthy;
  }

  TUTTI_DEVICE void enterBuffers(const Step& step, int source, int destination) {
    if (step.from.local) {
      table_.sources[source] = call_.input + step.inputOffset;
      table_.factors[source] = factor_;
    }
    if (step.to.local) table_.destinations[destination] = call_.output + step.outputOffset;
  }

  TUTTI_DEVICE void runWhole(const Stage& stage, std::size_t pass) const {
    const int sources = positionOf(links_.ranks, stage.from, links_.rank);
    const int destinations = positionOf(links_.ranks, stage.to, links_.rank);
    Operands operands = table_.operands(schedule_.step(stage, pass, links_.rank).bytes, sources, destinations);
    operands.ownDestination = stage.to.local ? positionOf(links_.rank, stage.to, links_.rank) : destinations;
    combine(operands, call_.shape.type, stage.reduces ? call_.shape.op : ReduceOp::Copy, blockThreads());
  }

  // The steps are small, so each gets a few warps and they all run at once.
  TUTTI_DEVICE void runFanned(const Stage& stage, std::size_t pass) const {
    const int peers = links_.ranks - 1;
    const int warps = threadCount() / warpWidth();
    const int warpGroups = std::min(peers, warps);
    const int groupThreads = warps / warpGroups * warpWidth();
    const int warpGroup = threadIndex() / groupThreads;
    for (int index = warpGroup; warpGroup < warpGroups && index < peers; index += warpGroups) {
      const int owner = (links_.rank + 1 + index) % links_.ranks;
      if (!stage.fanned().has(owner, links_.rank)) continue;
      const Step step = schedule_.step(stage, pass, owner);
      const bool sends = stage.fan == Fan::PerDestination;
      const std::byte* source = sends ? call_.input + step.inputOffset : table_.sources[owner];
      std::byte* output = step.to.local ? call_.output + step.outputOffset : nullptr;
      const std::array<std::byte*, 2> destinations = {sends ? table_.destinations[owner] : output, output};
      copyBytes({&source, destinations.data(), nullptr, step.bytes, 1, sends && step.to.local ? 2 : 1, sends ? 1 : 0},
                {static_cast<unsigned>(threadIndex() % groupThreads), static_cast<unsigned>(groupThreads)});
    }
  }

  TUTTI_DEVICE void close(const Stage& stage) const {
    forEachRank(links_, Duty::Publish, [&](int rank) {
      if (!stage.to.peers.has(rank, links_.rank)) return;
      Link(links_, rank, shared_.closed[rank]).publish(call_.shape, factor_, call_.number);
      Link::keptCounts(links_, rank).sent = shared_.closed[rank].sent;
    });
    forEachRank(links_, Duty::Release, [&](int rank) {
      if (!stage.from.peers.has(rank, links_.rank)) return;
      Link(links_, rank, shared_.closed[rank]).release();
      Link::keptCounts(links_, rank).received = shared_.closed[rank].received;
    });
  }

  const Call& call_;
  const Schedule& schedule_;
  const ResidentLinks& links_;
  Addresses& table_;
  Shared& shared_;
  ScalarBits factor_;
};

TUTTI_DEVICE void runCollective(const ResidentCollectiveWork& work) {
  TUTTI_BLOCK_SHARED CollectiveBlock::Shared shared;
  reportPosition(work.links, work.links.position.inside);
  CollectiveBlock(work.scheduled, work.links, shared).run();
  reportPosition(work.links, work.links.position.after);
}

TUTTI_DEVICE void runSeries(const ResidentSeriesWork& work) {
  TUTTI_BLOCK_SHARED CollectiveBlock::Shared shared;
  TUTTI_KEEP_ROLLED for (int index = 0; index < work.count; ++index) {
    reportPosition(work.links, work.links.position.inside);  // So that the calls' waits do not count as one stall.
    CollectiveBlock(work.calls[index], work.links, shared).run();
    syncBlock();  // The next call reads the counts that this one kept.
  }
  reportPosition(work.links, work.links.position.after);
}

// A chain is the transfers of one peer and direction, in order. A row of blocks runs some of the chains, and never
// waits for one of them while another can move.
class TransferBlock {
 public:
  struct Cursor {
    std::size_t offset;
    std::uint8_t transfer;
  };

  struct Shared {
    std::array<Cursor, ResidentTransfersWork::kMostTransfers> cursors;
    const std::byte* from;
    std::byte* to;
    std::size_t bytes;
  };

  TUTTI_DEVICE TransferBlock(const ResidentTransfersWork& work, Shared& shared) : work_(work), shared_(shared) {}

  // Thread 0 picks the chunks, and the whole block copies them.
  TUTTI_DEVICE void run() {
    const bool leads = threadIndex() == 0;
    if (leads) {
      for (int chain = rowIndex(); chain < work_.chains; chain += rowCount()) {
        ++unfinished_;
        enter(chain, work_.heads[chain]);
      }
    }
    while (syncBlockAll(!leads || pickChunk())) {
      copyBytes({&shared_.from, &shared_.to, nullptr, shared_.bytes, 1, 1}, blockThreads());
      syncBlock();
      if (leads) finishChunk();
    }
    if (!syncBlockAll(!leads || unfinished_ == 0)) poisonUnfinished();
  }

 private:
  using Transfer = ResidentTransfersWork::Transfer;
  static constexpr std::uint8_t kEnd = ResidentTransfersWork::kEnd;

  TUTTI_DEVICE Shape shapeOf(std::uint8_t index) const {
    const Transfer& transfer = work_.transfers[index];
    return {.bytes = transfer.bytes,
            .collective = transfer.sends ? Collective::Send : Collective::Recv,
            .uneven = transfer.uneven != 0,
            .peer = static_cast<std::int16_t>(transfer.peer),
            .label = work_.labels[index]};
  }

  TUTTI_DEVICE void poisonUnfinished() const {
    for (int chain = rowIndex(); chain < work_.chains; chain += rowCount()) {
      for (std::uint8_t index = shared_.cursors[chain].transfer; index != kEnd; index = work_.transfers[index].next) {
        const Transfer& transfer = work_.transfers[index];
        if (!transfer.sends) poison(transfer.buffer, transfer.bytes, blockThreads());
      }
    }
  }

  // Moves a chain on to its next transfer with a chunk for this block. Block 0 has one even of an empty transfer.
  TUTTI_DEVICE void enter(int chain, std::uint8_t transfer) {
    for (; transfer != kEnd; transfer = work_.transfers[transfer].next) {
      shared_.cursors[chain].offset = std::size_t{work_.transfers[transfer].chunkBytes} * blockIndex();
      if (blockIndex() == 0 || shared_.cursors[chain].offset < work_.transfers[transfer].bytes) break;
    }
    shared_.cursors[chain].transfer = transfer;
    if (transfer == kEnd) --unfinished_;
  }

  TUTTI_DEVICE bool pickChunk() {
    for (unsigned polls = 0; unfinished_ > 0 && !mustGiveUp(work_.links, polls); ++polls) {
      chain_ = chain_ + rowCount() < work_.chains ? chain_ + rowCount() : rowIndex();
      const Cursor& cursor = shared_.cursors[chain_];
      if (cursor.transfer == kEnd) continue;
      const Transfer& transfer = work_.transfers[cursor.transfer];
      const Link link(work_.links, transfer.peer);
      if (transfer.sends ? link.hasFreeSlot() : link.hasArrived(shapeOf(cursor.transfer), transfer.number)) {
        shared_.from = transfer.sends ? transfer.buffer + cursor.offset : link.slotToRead();
        shared_.to = transfer.sends ? link.slotToWrite() : transfer.buffer + cursor.offset;
        shared_.bytes = std::min<std::size_t>(transfer.chunkBytes, transfer.bytes - cursor.offset);
        return true;
      }
      relax();
    }
    return false;
  }

  TUTTI_DEVICE void finishChunk() {
    Cursor& cursor = shared_.cursors[chain_];
    const Transfer& transfer = work_.transfers[cursor.transfer];
    const Link link(work_.links, transfer.peer);
    transfer.sends ? link.publish(shapeOf(cursor.transfer), 0, 0) : link.release();
    cursor.offset += std::size_t{transfer.chunkBytes} * work_.links.channels;
    if (cursor.offset >= transfer.bytes) enter(chain_, transfer.next);
  }

  const ResidentTransfersWork& work_;
  Shared& shared_;
  int chain_ = rowIndex();
  int unfinished_ = 0;
};

TUTTI_DEVICE void runTransfers(const ResidentTransfersWork& work) {
  TUTTI_BLOCK_SHARED TransferBlock::Shared shared;
  reportPosition(work.links, work.links.position.inside);
  TransferBlock(work, shared).run();
  reportPosition(work.links, work.links.position.after);
}

}  // namespace tutti::gpu::device
