// A collective as one party that can reach every rank's buffers would run it: independent crossings, each of which
// combines one block of some ranks' inputs into one block of some ranks' outputs.
#pragma once

#include "plan/call.h"

namespace tutti {

struct CopyReduceOp {
  int firstSource;
  int sourceCount;
  int inputBlock;
  int firstDestination;
  int destinationCount;
  int outputBlock;
};

constexpr int copyReduceCount(const Shape& shape, int ranks) {
  const Extent atRoot = extentOf(shape, shape.peer, ranks);
  return atRoot.inputBlocks * atRoot.outputBlocks;
}

constexpr CopyReduceOp copyReduceOf(const Shape& shape, int ranks, int index) {
  switch (shape.collective) {
    case Collective::Reduce:
      return {0, ranks, 0, shape.peer, 1, 0};
    case Collective::ReduceScatter:
      return {0, ranks, index, index, 1, 0};
    case Collective::Broadcast:
      return {shape.peer, 1, 0, 0, ranks, 0};
    case Collective::AllGather:
      return {index, 1, 0, 0, ranks, index};
    case Collective::AllToAll:
      return {index / ranks, 1, index % ranks, index % ranks, 1, index / ranks};
    case Collective::Gather:
      return {index, 1, 0, shape.peer, 1, index};
    case Collective::Scatter:
      return {shape.peer, 1, index, index, 1, 0};
    default:
      return {0, ranks, 0, 0, ranks, 0};
  }
}

}  // namespace tutti
