// One call of the API, with its arguments checked and resolved.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "numeric/types.h"

namespace tutti {

class Error;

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
  // One-sided. The first copies to a peer's window, and the second has a count of signals for its bytes.
  PutSignal,
  WaitSignal,
};

// A label is a number of the caller's that the ranks must agree on. This bit tells a collective's from a count.
inline constexpr std::uint16_t kLabelled = 0x8000;

// What the ranks of a call must agree on. Calls that only move data are all Uint8 and Copy.
struct alignas(8) Shape {
  std::uint64_t bytes;  // Of one rank's block, in a collective whose buffer holds a block for each.
  Collective collective;
  DataType type = DataType::Uint8;
  ReduceOp op = ReduceOp::Copy;
  bool uneven = false;           // A transfer that is part of an all-to-all with uneven counts.
  std::int16_t peer = 0;         // The root, or a transfer's other end.
  std::uint16_t zeroCounts = 0;  // Collectives of no elements since the one before this, plus any label.

  constexpr bool isTransfer() const { return collective == Collective::Send || collective == Collective::Recv; }
  constexpr bool isCollective() const { return collective < Collective::Send; }
  constexpr bool hasRoot() const {
    using enum Collective;
    return collective == Reduce || collective == Broadcast || collective == Gather || collective == Scatter;
  }
  constexpr bool isOneSided() const { return collective > Collective::Local; }

  // The same at both ends of a transfer.
  constexpr Shape signature() const {
    return isTransfer()
               ? Shape{.bytes = bytes, .collective = Collective::Send, .uneven = uneven, .zeroCounts = zeroCounts}
               : *this;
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
    case Collective::PutSignal:
      return {1, 0};
    case Collective::WaitSignal:
      return {0, 0};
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
  std::uint64_t number = 0;  // Among this rank's collectives, or among its transfers.
};

// The memory that a rank's call reads and writes.
struct Footprint {
  struct Range {
    constexpr bool overlaps(const Range& other) const { return start < other.end && other.start < end; }

    const std::byte* start;
    const std::byte* end;
  };

  // Whether the result would depend on which of the two calls ran first.
  constexpr bool clashesWith(const Footprint& other) const {
    return written.overlaps(other.written) || written.overlaps(other.read) || read.overlaps(other.written);
  }

  Range read;
  Range written;
};

constexpr Footprint footprintOf(const Call& call, int rank, int ranks) {
  const Extent extent = extentOf(call.shape, rank, ranks);
  return {{call.input, call.input + extent.inputBlocks * call.shape.bytes},
          {call.output, call.output + extent.outputBlocks * call.shape.bytes}};
}

// What a rank is in the middle of.
using CallKinds = std::uint8_t;
inline constexpr CallKinds kInCollective = 1;
inline constexpr CallKinds kInTransfer = 2;
inline constexpr CallKinds kInExchange = 4;  // Making a communicator.
inline constexpr CallKinds kInGraph = 8;     // The calls are replayed, so their numbers mean nothing.
inline constexpr CallKinds kInSignal = 16;
inline constexpr CallKinds kInKernel = 32;    // One of the program's own, through the device API.
inline constexpr CallKinds kInRequests = 64;  // The calls are requests, so another thread may start more.
inline constexpr CallKinds kInPut = 128;      // One that a peer has no room for yet.

constexpr CallKinds kindOf(const Shape& shape) {
  if (shape.collective == Collective::WaitSignal) return kInSignal;
  return shape.isTransfer() ? kInTransfer : shape.isCollective() ? kInCollective : 0;
}

// How far a GPU rank's streams have come.
struct StreamPosition {
  CallKinds waitsIn = 0;
  bool moved = false;               // Since the last time of asking.
  std::uint64_t peers = 0;          // A bit for each rank in the calls that it waits in.
  std::uint64_t firstTransfer = 0;  // Among them.
  std::uint64_t collectivesReached = UINT64_MAX;
  int signaller = -1;  // The rank that its one-sided call or kernel waits for, if that is known.
};

// A NaN in every floating-point type.
inline constexpr std::byte kPoison{0xff};

// The bytes that a failed call poisons: its output, less any input that it only reads.
struct PoisonRanges {
  struct Part {
    std::byte* start;
    std::size_t bytes;
  };

  std::array<Part, 2> parts;
};

constexpr PoisonRanges poisonRangesOf(const Call& call, int rank, int ranks) {
  const Extent extent = extentOf(call.shape, rank, ranks);
  const std::size_t bytes = extent.outputBlocks * call.shape.bytes;
  if (call.shape.op != ReduceOp::Copy || call.shape.collective == Collective::AllToAll) {
    return {{{{call.output, bytes}, {}}}};
  }
  const auto offsetOf = [&](const std::byte* address) {
    return address < call.output           ? 0
           : address < call.output + bytes ? static_cast<std::size_t>(address - call.output)
                                           : bytes;
  };
  const std::size_t afterInput = offsetOf(call.input + extent.inputBlocks * call.shape.bytes);
  return {{{{call.output, offsetOf(call.input)}, {call.output + afterInput, bytes - afterInput}}}};
}

// For calls on host memory.
void poisonOutputs(std::span<const Call> calls, int rank, int ranks);

const char* nameOf(Collective collective);
std::string describe(const Shape& shape);
// Says what two ranks that should have agreed each passed. `number` is that of the first one's call, or 0.
Error mismatch(std::uint64_t number, int rank, const Shape& shape, int otherRank, Shape other);

}  // namespace tutti
