// The kernels for aligned buffers on one GPU. Their blocks are short, so they have no tables to fill and no barrier.
// There are three because each case costs every thread registers, and memory is only kept busy by many threads.
#pragma once

#include "gpu/kernels/combine.h"

namespace tutti::gpu::device {

// Calls `move` with the offsets of this thread's vector, if it has one.
template <class Move>
TUTTI_DEVICE void withOwnVector(const VectorWork& work, unsigned block, const CopyReduceOp& copyReduce, Move move) {
  const std::size_t bytes = work.shape.bytes;
  const std::size_t at = (std::size_t{block} * threadCount() + threadIndex()) * kVectorBytes;
  if (at >= bytes || (work.failed != nullptr && *work.failed != 0)) return;
  move({&work.inputs[copyReduce.firstSource], &work.outputs[copyReduce.firstDestination], nullptr, bytes,
        copyReduce.sourceCount, copyReduce.destinationCount},
       copyReduce.inputBlock * bytes + at, copyReduce.outputBlock * bytes + at);
}

TUTTI_DEVICE void copyVectors(const VectorWork& work) {
  CopyReduceOp copyReduce = work.opOf(rowIndex());
  unsigned block = blockIndex();
  if (work.tileThreads != 0) {
    const unsigned tileBlocks = work.tileThreads / threadCount();
    const unsigned turn = block / tileBlocks;
    const unsigned destinations = copyReduce.destinationCount - (work.skipsSource ? 1 : 0);
    block = turn / destinations * tileBlocks + block % tileBlocks;
    copyReduce.firstDestination += static_cast<int>(turn % destinations);
    if (work.skipsSource && copyReduce.firstDestination >= copyReduce.firstSource) ++copyReduce.firstDestination;
    copyReduce.destinationCount = 1;
  }
  withOwnVector(work, block, copyReduce,
                [](const Operands& operands, std::size_t inputOffset, std::size_t outputOffset) {
                  const std::byte* source = operands.sources[0] + inputOffset;
                  const auto value = loadPayload<Vector, Caching::Usual>(source);
                  TUTTI_KEEP_ROLLED for (int to = 0; to < operands.destinationCount; ++to) {
                    std::byte* destination = operands.destinations[to] + outputOffset;
                    if (destination != source) storePayload(destination, value);
                  }
                });
}

template <bool OfFp8>
TUTTI_DEVICE void sumVectors(const VectorWork& work) {
  const CopyReduceOp copyReduce = work.opOf(rowIndex());
  withOwnVector(work, blockIndex(), copyReduce,
                [&](const Operands& operands, std::size_t inputOffset, std::size_t outputOffset) {
                  const ReduceOp op = work.shape.op == ReduceOp::Avg ? ReduceOp::Avg : ReduceOp::Sum;
                  Vector result{};
                  withElement(work.shape.type, [&](auto element) {
                    using T = decltype(element);
                    if constexpr (!std::is_integral_v<T> && (sizeof(T) == 1) == OfFp8) {
                      result = reduceAt<T, kVectorBytes / sizeof(T), Caching::Usual>(operands, op, inputOffset);
                    }
                  });
                  storeToAll(operands, outputOffset, result);
                });
}

}  // namespace tutti::gpu::device
