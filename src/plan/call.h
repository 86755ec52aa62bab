// One call of the API, with its arguments checked and resolved.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include "numeric/types.h"

namespace tutti {

enum class Collective : std::uint8_t {
  AllReduce,
  Reduce,
  ReduceScatter,
  Broadcast,
  AllGather,
  AllToAll,
  Gather,
  Scatter,
  Send,
  Recv,
  Local,  // Involves no other rank: a send to oneself, or any call on a communicator of one.
};

// What the ranks of a call must agree on. Calls that only move data are all Uint8 and Copy.
struct alignas(8) Shape {
  std::uint64_t bytes;  // Of one rank's block, in a collective whose buffer holds a block for each.
  Collective collective;
  DataType type = DataType::Uint8;
  ReduceOp op = ReduceOp::Copy;
  bool uneven = false;    // A transfer that is part of an all-to-all with uneven counts.
  std::int32_t peer = 0;  // The root, or a transfer's other end.

  constexpr bool isTransfer() const { return collective == Collective::Send || collective == Collective::Recv; }
  constexpr bool isCollective() const { return collective < Collective::Send; }

  // The same at both ends of a transfer.
  constexpr Shape signature() const {
    return isTransfer() ? Shape{.bytes = bytes, .collective = Collective::Send, .uneven = uneven} : *this;
  }

  friend constexpr bool operator==(const Shape& left, const Shape& right) {
    struct Words {
      std::uint64_t low, high;
    };
    const auto first = std::bit_cast<Words>(left);
    const auto second = std::bit_cast<Words>(right);
    return first.low == second.low && first.high == second.high;
  }
};

// How many blocks of Shape::bytes a rank's buffers hold; 0 for a buffer that it does not use.
struct Extent {
  int inputBlocks;
  int outputBlocks;
};

constexpr Extent extentOf(const Shape& shape, int rank, int ranks) {
  const int root = shape.peer == rank ? 1 : 0;
  switch (shape.collective) {
    case Collective::Reduce:
      return {1, root};
    case Collective::ReduceScatter:
      return {ranks, 1};
    case Collective::Broadcast:
      return {root, 1};
    case Collective::AllGather:
      return {1, ranks};
    case Collective::AllToAll:
      return {ranks, ranks};
    case Collective::Gather:
      return {1, root * ranks};
    case Collective::Scatter:
      return {root * ranks, 1};
    case Collective::Send:
      return {1, 0};
    case Collective::Recv:
      return {0, 1};
    default:
      return {1, 1};
  }
}

// A rank's PreMulSum factor: these bits, or whatever is at the address when the call runs.
struct Factor {
  ScalarBits bits = 0;
  const std::byte* address = nullptr;
};

struct Call {
  Shape shape;
  const std::byte* input = nullptr;
  std::byte* output = nullptr;
  void* stream = nullptr;
  Factor factor{};
};

const char* nameOf(Collective collective);
std::string describe(const Shape& shape);
// Says what two ranks that should have agreed each passed.
std::string describeMismatch(int rank, const Shape& shape, int otherRank, const Shape& other);

}  // namespace tutti
