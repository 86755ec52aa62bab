// An all-to-all in place on a shared GPU. The copy from one rank to another overwrites the source of the copy back, so
// the two run as one: a thread loads the same bytes of both blocks before it stores either.
#pragma once

#include "gpu/kernels/combine.h"

namespace tutti::gpu::device {

template <class Buffers>
TUTTI_DEVICE bool needsExchange(const Shape& shape, const CopyReduceOp& copyReduce, const Buffers& from,
                                const Buffers& to) {
  return shape.is<Blocks::Both>() && copyReduce.firstSource != copyReduce.firstDestination &&
         (from.input == from.output || to.input == to.output);
}

template <class Unit>
TUTTI_DEVICE void exchangeBody(const Operands& operands, Body body, ThreadGroup threads) {
  TUTTI_KEEP_ROLLED for (std::size_t at = body.first + threads.member * sizeof(Unit); at < body.end;
                         at += threads.size * sizeof(Unit)) {
    const auto first = loadPayload<Unit>(operands.sources[0] + at);
    const auto second = loadPayload<Unit>(operands.sources[1] + at);
    storePayload(operands.destinations[0] + at, first);
    storePayload(operands.destinations[1] + at, second);
  }
}

// Copies each of two sources to its own destination.
TUTTI_DEVICE_CALLED void exchangeBytes(const Operands operands, ThreadGroup threads) {
  Body body = bodyOf(operands, kVectorBytes);
  if (body.first != body.end) {
    exchangeBody<Vector>(operands, body, threads);
  } else {
    body = bodyOf(operands, sizeof(std::uint32_t));
    exchangeBody<std::uint32_t>(operands, body, threads);
  }
  TUTTI_KEEP_ROLLED for (int side = 0; side < 2; ++side) {
    exchangeBody<std::uint8_t>(operands, side == 0 ? Body{0, body.first} : Body{body.end, operands.bytes}, threads);
  }
}

struct ExchangeEnd {
  const std::byte* input;
  std::byte* output;
  std::size_t stride;  // Between blocks.
};

// The op that copies back calls it too, with as many threads, and the two share the bytes.
TUTTI_DEVICE void exchange(const CopyReduceOp& copyReduce, ExchangeEnd from, ExchangeEnd to, std::size_t offset,
                           std::size_t bytes, ThreadGroup threads) {
  const std::size_t atSender = copyReduce.inputBlock * from.stride + offset;
  const std::size_t atReceiver = copyReduce.outputBlock * to.stride + offset;
  const std::array<const std::byte*, 2> sources = {from.input + atSender, to.input + atReceiver};
  const std::array<std::byte*, 2> destinations = {to.output + atReceiver, from.output + atSender};
  const unsigned firstMember = copyReduce.firstSource < copyReduce.firstDestination ? 0 : threads.size;
  exchangeBytes({sources.data(), destinations.data(), nullptr, bytes, 2, 2},
                {firstMember + threads.member, 2 * threads.size});
}

}  // namespace tutti::gpu::device
