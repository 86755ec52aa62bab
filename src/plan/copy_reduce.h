// A collective where buffers can be read directly, so that no message is needed.
#pragma once

#include <algorithm>

#include "base/arithmetic.h"
#include "plan/call.h"

namespace tutti {

// For one kernel that can read and write every rank's buffers. Each op reduces one block of some ranks' inputs into one
// block of some ranks' outputs. The ops are independent, unless Shape::overwritesSources() and a rank is in place.
struct CopyReduceOp {
  constexpr CopyReduceOp plus(const CopyReduceOp& step, int times) const {
    return {firstSource + times * step.firstSource,
            sourceCount + times * step.sourceCount,
            inputBlock + times * step.inputBlock,
            firstDestination + times * step.firstDestination,
            destinationCount + times * step.destinationCount,
            outputBlock + times * step.outputBlock};
  }

  int firstSource;
  int sourceCount;
  int inputBlock;
  int firstDestination;
  int destinationCount;
  int outputBlock;
};

constexpr int copyReduceCount(const Shape& shape, int ranks) {
  if (shape.is<Family::Prefix>()) return receiversOf(shape, 0, ranks).count();
  const Extent widest = widestExtentOf(shape, ranks);
  return widest.inputBlocks * widest.outputBlocks;
}

// A prefix reduction starts at the last rank, whose input no other op reads. So in place its ops can run in order.
constexpr CopyReduceOp copyReduceOf(const Shape& shape, int ranks, int index) {
  if (shape.is<Blocks::Both>()) return {index / ranks, 1, index % ranks, index % ranks, 1, index / ranks};
  if (shape.is<Family::Prefix>())
    return {0, ranks - index - (shape.is<From::BelowReceiver>() ? 1 : 0), 0, ranks - 1 - index, 1, 0};
  const RankRange from = shape.is<From::Root>() ? RankRange::only(shape.peer) : RankRange{0, ranks};
  if (shape.is<Blocks::Input>()) return {from.first, from.count(), index, index, 1, 0};
  const RankRange to = shape.is<To::Root>() ? RankRange::only(shape.peer) : RankRange{0, ranks};
  if (shape.is<Blocks::Output>()) return {index, 1, 0, to.first, to.count(), index};
  return {from.first, from.count(), 0, to.first, to.count(), 0};
}

struct ByteRange {
  // One of `count` nearly equal parts. The last ones may be empty.
  constexpr ByteRange part(int index, int count, std::size_t alignment) const {
    const std::size_t each = roundUp(divideUp(bytes, count), alignment);
    const std::size_t skipped = std::min(index * each, bytes);
    return {start + skipped, std::min(each, bytes - skipped)};
  }

  std::size_t start;
  std::size_t bytes;
};

// For ranks that each make a part of the ops of a collective with no root, on all ranks' buffers: the window kernel. A
// write to a peer needs no reply, so a copy is made by its source. A reduction is made by its destination, and one that
// goes to all ranks is split among them.
struct RankPart {
  CopyReduceOp op;
  ByteRange range;  // Of the op's blocks.
};

constexpr bool partsReadPeers(const Shape& shape) { return shape.is<Data::Reduced>(); }
constexpr bool partsWritePeers(const Shape& shape) { return shape.is<Data::Copied>() || shape.is<Family::Tree>(); }

constexpr int rankPartCount(const Shape& shape, int rank, int ranks) {
  return shape.is<Blocks::Both>() ? ranks : std::min(1, extentOf(shape, rank, ranks).outputBlocks);
}

constexpr RankPart rankPartOf(const Shape& shape, int rank, int ranks, int index, std::size_t partAlignment) {
  const ByteRange block{0, shape.bytes};
  if (shape.is<Family::Tree>()) return {copyReduceOf(shape, ranks, 0), block.part(rank, ranks, partAlignment)};
  // Each rank starts with itself and goes round, so that not all write to the same peer at once.
  if (shape.is<Blocks::Both>()) return {copyReduceOf(shape, ranks, rank * ranks + (rank + index) % ranks), block};
  return {copyReduceOf(shape, ranks, shape.is<Family::Prefix>() ? ranks - 1 - rank : rank), block};
}

// For ranks that can read each other's buffers but write only their own: the zero-copy path. A rank fills its output by
// a list of reads, each of which reduces a range of some ranks' buffers, or copies one rank's.
struct PeerRead {
  RankRange sources;
  bool ofResult;  // It copies from the source's output, and must wait until the source's read 0 has written that.
  std::size_t blockOffset;   // Where `range` is measured from in the sources,
  std::size_t outputOffset;  // and in the output.
  ByteRange range;
};

// Where all ranks get the same reduction, each reduces one part into its own output and then copies the others' parts.
// That is safe in place too: a rank overwrites a part of its input only once that part's owner has read it.
constexpr bool readsInTwoShots(const Shape& shape) { return shape.is<Family::Tree>() && !shape.hasRoot(); }

constexpr int peerReadCount(const Shape& shape, int rank, int ranks) {
  return readsInTwoShots(shape) ? ranks : extentOf(shape, rank, ranks).outputBlocks;
}

// Each rank starts with itself and goes round, so that not all read the same peer at once.
constexpr PeerRead peerReadOf(const Shape& shape, int rank, int ranks, int index, std::size_t partAlignment) {
  const int owner = rank + index - (rank + index < ranks ? 0 : ranks);
  const ByteRange block{0, shape.bytes};
  PeerRead read{sourcesOf(shape, rank, ranks), false, shape.hasInputBlocks() ? rank * shape.bytes : 0, 0, block};
  if (readsInTwoShots(shape)) {
    read.ofResult = index != 0;
    read.range = block.part(owner, ranks, partAlignment);
  }
  if (shape.hasOutputBlocks()) read.outputOffset = owner * shape.bytes;
  if (shape.hasOutputBlocks() || read.ofResult) read.sources = RankRange::only(owner);
  return read;
}

}  // namespace tutti
