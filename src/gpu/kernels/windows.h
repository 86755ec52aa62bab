// A collective between GPUs in which each rank reads its peers' windows, and the links carry only word of how far it
// is.
//
// Block b of a rank works with block b of every other. They first tell each other where their buffers are. Unless those
// are in the same windows on all ranks, they follow the schedule instead.
#pragma once

#include "gpu/kernels/resident.h"

namespace tutti::gpu::device {

class WindowBlock {
 public:
  // Of every rank.
  struct Buffers {
    std::array<const std::byte*, kMaxGpuRanks> inputs;
    std::array<const std::byte*, kMaxGpuRanks> outputs;
  };

  TUTTI_DEVICE WindowBlock(const WindowCollectiveWork& work, Addresses& table, Buffers& buffers)
      : work_(work),
        call_(work.overLinks.scheduled.call),
        links_(work.overLinks.links),
        table_(table),
        buffers_(buffers) {}

  // False if the schedule has to do it.
  TUTTI_DEVICE bool run() {
    bool healthy = barrier(true);
    if (healthy && !syncBlockAll(agrees_)) return false;
    if (healthy) healthy = call_.shape.collective == Collective::AllReduce ? allReduce() : readBlocks();
    // A peer that gives up takes its buffers back, so a second meeting shows that none had while they were being read.
    if (!healthy || !barrier(false) || !barrier(false)) giveUp(links_, call_);
    return true;
  }

 private:
  struct Slice {
    std::size_t start;
    std::size_t bytes;
  };

  TUTTI_DEVICE static Slice sliceOf(Slice whole, int index, int count) {
    constexpr std::size_t kAlignment = 512;
    const std::size_t each = (whole.bytes / count + kAlignment) / kAlignment * kAlignment;
    const std::size_t start = std::min(index * each, whole.bytes);
    return {whole.start + start, std::min(each, whole.bytes - start)};
  }

  // Returns once this block of every rank has come as far, or false on failure. One thread deals with each rank.
  TUTTI_DEVICE bool barrier(bool first) {
    Shape shape = call_.shape;
    shape.uneven = true;  // So that no rank could take it for data.
    const ScalarBits factor = first ? readFactor(call_.factor, shape.type) : 0;
    bool healthy = true;
    syncBlock();
    for (int rank = threadIndex(); rank < links_.ranks; rank += threadCount()) {
      if (rank == links_.rank) continue;
      const Link link(links_, rank);
      if (!(healthy = healthy && await(links_, [&] { return link.hasRoom(); }))) continue;
      if (first) *reinterpret_cast<WindowOffer*>(link.slotToWrite()) = work_.offer;
      link.publish(shape, factor, call_.number);
    }
    for (int rank = threadIndex(); rank < links_.ranks; rank += threadCount()) {
      if (rank == links_.rank) {
        if (first) enter(rank, work_.offer, factor);
        continue;
      }
      const Link link(links_, rank);
      if (!(healthy = healthy && await(links_, [&] { return link.hasArrived(shape, call_.number); }))) continue;
      if (first) enter(rank, offerIn(link.slotToRead()), link.factor());
      link.release();
    }
    return syncBlockAll(healthy);
  }

  TUTTI_DEVICE static WindowOffer offerIn(const std::byte* slot) {
    const auto* words = reinterpret_cast<const std::uint64_t*>(slot);
    return {{loadRelaxed(words), loadRelaxed(words + 1)}, {loadRelaxed(words + 2), loadRelaxed(words + 3)}};
  }

  TUTTI_DEVICE void enter(int rank, const WindowOffer& offer, ScalarBits factor) {
    const WindowOffer& own = work_.offer;
    agrees_ &=
        own.input.window != 0 && offer.input.window == own.input.window && offer.output.window == own.output.window;
    const bool isOwn = rank == links_.rank;
    buffers_.inputs[rank] = isOwn ? call_.input : work_.inputs.of(rank) + offer.input.offset;
    buffers_.outputs[rank] = work_.outputs.of(rank) + offer.output.offset;
    table_.factors[rank] = factor;
  }

  TUTTI_DEVICE void reduce(std::size_t inputOffset, Slice output) {
    for (int rank = threadIndex(); rank < links_.ranks; rank += threadCount()) {
      table_.sources[rank] = buffers_.inputs[rank] + inputOffset + output.start;
      table_.destinations[rank] = call_.output + output.start;
    }
    syncBlock();
    combine(table_.operands(output.bytes, links_.ranks, 1), call_.shape.type, call_.shape.op, blockTeam());
  }

  TUTTI_DEVICE static void copy(const std::byte* from, std::byte* to, Slice slice) {
    from += slice.start;
    to += slice.start;
    if (from != to) copyBytes({&from, &to, nullptr, slice.bytes, 1, 1}, blockTeam());
  }

  // Each rank reduces one part into its own output, and then fetches the others.
  TUTTI_DEVICE bool allReduce() {
    const auto shareOf = [&](int rank) {
      return sliceOf(sliceOf({0, call_.shape.bytes}, rank, links_.ranks), blockIndex(), blockCount());
    };
    reduce(0, shareOf(links_.rank));
    if (!barrier(false)) return false;
    for (int distance = 1; distance < links_.ranks; ++distance) {
      const int rank = (links_.rank + distance) % links_.ranks;
      copy(buffers_.outputs[rank], call_.output, shareOf(rank));
    }
    return true;
  }

  // A reduce-scatter, an all-gather or an all-to-all.
  TUTTI_DEVICE bool readBlocks() {
    const std::size_t bytes = call_.shape.bytes;
    const Slice share = sliceOf({0, bytes}, blockIndex(), blockCount());
    const std::size_t inputOffset = call_.shape.collective == Collective::AllGather ? 0 : links_.rank * bytes;
    if (call_.shape.collective == Collective::ReduceScatter) {
      reduce(inputOffset, share);
      return true;
    }
    for (int distance = 0; distance < links_.ranks; ++distance) {
      const int rank = (links_.rank + distance) % links_.ranks;
      copy(buffers_.inputs[rank] + inputOffset, call_.output + rank * bytes, share);
    }
    return true;
  }

  const WindowCollectiveWork& work_;
  const Call& call_;
  const ResidentLinks& links_;
  Addresses& table_;
  Buffers& buffers_;
  bool agrees_ = true;
};

TUTTI_DEVICE void runWindowCollective(const WindowCollectiveWork& work) {
  TUTTI_BLOCK_SHARED CollectiveBlock::Shared shared;
  TUTTI_BLOCK_SHARED WindowBlock::Buffers buffers;
  const ResidentLinks& links = work.overLinks.links;
  tellPosition(links, links.stateInside);
  if (!WindowBlock(work, shared.table, buffers).run()) CollectiveBlock(work.overLinks.scheduled, links, shared).run();
  tellPosition(links, links.stateAfter);
}

}  // namespace tutti::gpu::device
