// One call of the API, with its arguments checked and resolved.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "numeric/types.h"
#include "plan/collective.h"

namespace tutti {

class Error;

// What the ranks of a call must agree on. Calls that only move data are all Uint8 and Copy.
struct alignas(8) Shape {
  static constexpr int kMostZeroCounts = 63;

  std::uint64_t bytes;  // Of one rank's block, in a collective whose buffer holds a block for each.
  Collective collective;
  DataType type = DataType::Uint8;
  ReduceOp op = ReduceOp::Copy;
  bool uneven : 1 = false;          // It is part of a collective with uneven counts that is made of transfers.
  bool isOffer : 1 = false;         // On the message in which a window kernel says where its buffers are.
  std::uint8_t zeroCounts : 6 = 0;  // Collectives of no elements since the one before this. It wraps round to 1.
  std::int16_t peer = 0;            // The root, or a transfer's other end.
  std::uint16_t label = 0;          // The caller's own number: tuttiCall_t::label.

  template <auto... Traits>
  constexpr bool is() const {
    return tutti::is<Traits...>(collective);
  }
  constexpr bool isTransfer() const { return is<Family::Transfer>(); }
  constexpr bool isOneSided() const { return is<Family::OneSided>(); }
  constexpr bool isCollective() const { return is<To::All, To::Root>(); }
  constexpr bool hasRoot() const { return is<From::Root, To::Root>(); }
  constexpr bool hasInputBlocks() const { return is<Blocks::Input, Blocks::Both>(); }
  constexpr bool hasOutputBlocks() const { return is<Blocks::Output, Blocks::Both>(); }
  // Whether a rank can finish this collective before every other has begun it.
  constexpr bool mayEndEarly() const { return is<From::Root, To::Root, Family::Prefix>(); }
  // Whether a rank that calls in place overwrites input that another rank's result is made from.
  constexpr bool overwritesSources() const { return is<Blocks::Both, Family::Prefix>(); }
  // Whether a failed call in place poisons its input too. Otherwise the call only reads those bytes, and they stay.
  constexpr bool poisonsInput() const { return op != ReduceOp::Copy || is<Blocks::Both>(); }

  // The same at both ends of a transfer.
  constexpr Shape signature() const {
    return isTransfer() ? Shape{.bytes = bytes, .collective = Collective::Send, .uneven = uneven, .label = label}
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
static_assert(sizeof(Shape) == 16);

// The ranks from `first` to before `end`.
struct RankRange {
  static constexpr RankRange only(int rank) { return {rank, rank + 1}; }

  constexpr int count() const { return end - first; }
  constexpr bool contains(int rank) const { return rank >= first && rank < end; }

  int first = 0;
  int end = 0;
};

// The ranks whose inputs make up this rank's output. There are none if it has no output.
constexpr RankRange sourcesOf(const Shape& shape, int rank, int ranks) {
  if (shape.is<To::Peer, To::Nobody>() || (shape.is<To::Root>() && rank != shape.peer)) return {};
  if (shape.is<From::All>()) return {0, ranks};
  if (shape.is<From::Root, From::Peer>()) return RankRange::only(shape.peer);
  return {shape.is<From::Self>() ? rank : 0, shape.is<From::BelowReceiver>() ? rank : rank + 1};
}

constexpr bool hasInput(const Shape& shape, int rank) {
  return !shape.is<From::Peer>() && (!shape.is<From::Root>() || rank == shape.peer);
}

// The ranks into whose outputs this rank's input goes.
constexpr RankRange receiversOf(const Shape& shape, int rank, int ranks) {
  if (!hasInput(shape, rank)) return {};
  if (!shape.is<To::All>()) return RankRange::only(shape.is<To::Self>() ? rank : shape.peer);
  return {shape.is<From::UpToReceiver>() ? rank : shape.is<From::BelowReceiver>() ? rank + 1 : 0, ranks};
}

// How many blocks of Shape::bytes a rank's buffers hold; 0 for a buffer that it does not use.
struct Extent {
  int inputBlocks;
  int outputBlocks;
};

// The most that any rank of a collective has.
constexpr Extent widestExtentOf(const Shape& shape, int ranks) {
  return {shape.hasInputBlocks() ? ranks : 1, shape.hasOutputBlocks() ? ranks : 1};
}

constexpr Extent extentOf(const Shape& shape, int rank, int ranks) {
  const Extent widest = widestExtentOf(shape, ranks);
  return {hasInput(shape, rank) ? widest.inputBlocks : 0,
          sourcesOf(shape, rank, ranks).count() != 0 ? widest.outputBlocks : 0};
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
  std::uint64_t number = 0;                  // Among this rank's collectives, or among its transfers.
  std::uint32_t signals = 0;                 // That a WaitSignal takes.
  Collective partOf = Collective::AllToAll;  // For the local copy of an uneven collective.
  std::uint16_t signalIndex = 0;             // Which of the signals between the two ranks a one-sided call uses.
};

// The memory that a rank's call reads and writes, or the ranges around what several calls do.
struct Footprint {
  struct Range {
    constexpr bool isEmpty() const { return start == end; }
    // An empty buffer overlaps nothing, wherever it points.
    constexpr bool overlaps(const Range& other) const {
      return start < other.end && other.start < end && !isEmpty() && !other.isEmpty();
    }
    constexpr void enclose(const Range& part) {
      if (!part.isEmpty()) *this = isEmpty() ? part : Range{std::min(start, part.start), std::max(end, part.end)};
    }

    const std::byte* start;
    const std::byte* end;
  };

  // Whether the result would depend on which of the two calls ran first.
  constexpr bool clashesWith(const Footprint& other) const {
    return written.overlaps(other.written) || written.overlaps(other.read) || written.overlaps(other.factor) ||
           read.overlaps(other.written) || factor.overlaps(other.written);
  }
  constexpr void enclose(const Footprint& other) {
    read.enclose(other.read);
    written.enclose(other.written);
    factor.enclose(other.factor);
  }

  Range read;
  Range written;
  Range factor;
};

constexpr Footprint footprintOf(const Call& call, int rank, int ranks) {
  const Extent extent = extentOf(call.shape, rank, ranks);
  const std::byte* factor = call.factor.address;
  return {{call.input, call.input + extent.inputBlocks * call.shape.bytes},
          {call.output, call.output + extent.outputBlocks * call.shape.bytes},
          {factor, factor + (factor != nullptr ? elementBytes(call.shape.type) : 0)}};
}

// What a rank is in the middle of, as bits, for the watchdog.
using CallKinds = std::uint8_t;
inline constexpr CallKinds kInCollective = 1;
inline constexpr CallKinds kInTransfer = 2;
inline constexpr CallKinds kInExchange = 4;  // Making a communicator.
inline constexpr CallKinds kInGraph = 8;     // The calls are replayed, so their numbers mean nothing.
inline constexpr CallKinds kInSignal = 16;
inline constexpr CallKinds kInKernel = 32;    // One of the program's own, through the device API.
inline constexpr CallKinds kInRequests = 64;  // The calls are requests, so another thread may start more.
inline constexpr CallKinds kInPut = 128;      // One that a peer cannot accept yet.

constexpr CallKinds kindOf(const Shape& shape) {
  if (shape.collective == Collective::WaitSignal) return kInSignal;
  return shape.isTransfer() ? kInTransfer : shape.isCollective() ? kInCollective : 0;
}

// How far a GPU rank's streams have come.
struct StreamPosition {
  CallKinds waitsIn = 0;
  bool moved = false;               // Since the watchdog last asked.
  std::uint64_t peers = 0;          // A bit for each rank in the calls that it waits in.
  std::uint64_t firstTransfer = 0;  // The number of the first transfer among those calls.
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
  if (call.shape.poisonsInput()) return {{{{call.output, bytes}, {}}}};
  const auto offsetOf = [&](const std::byte* address) {
    return address < call.output           ? 0
           : address < call.output + bytes ? static_cast<std::size_t>(address - call.output)
                                           : bytes;
  };
  const std::size_t afterInput = offsetOf(call.input + extent.inputBlocks * call.shape.bytes);
  return {{{{call.output, offsetOf(call.input)}, {call.output + afterInput, bytes - afterInput}}}};
}

// For calls on a CPU rank.
void poisonOutputs(std::span<const Call> calls, int rank, int ranks);

std::string describe(const Shape& shape);
// Says what two ranks that should have agreed each passed. `number` is that of the first one's call, or 0.
Error mismatch(std::uint64_t number, int rank, const Shape& shape, int otherRank, Shape other);

}  // namespace tutti
