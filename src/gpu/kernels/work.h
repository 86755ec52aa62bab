// The kernels' parameters. Addresses are as the launching device sees them.
#pragma once

#include <algorithm>
#include <array>

#include "base/arithmetic.h"
#include "plan/call.h"
#include "plan/copy_reduce.h"
#include "plan/layout.h"
#include "plan/schedule.h"

namespace tutti::gpu {

inline constexpr std::size_t kVectorBytes = 16;
inline constexpr std::size_t kMostParameterBytes = 4096;

// Nonzero once the communicator has failed. A kernel behind a released wait must not touch its peers' buffers.
using FailedWord = const std::uint64_t*;

// Ends a collective that the leader launched for all ranks on its GPU, by writing the flags that the others' streams
// wait for. Only a success writes Done, so that after a failure they wait until their outputs have been poisoned.
struct CompletionWork {
  FailedWord failed;  // Null if no wait came before, and so no stream needs releasing.
  std::uint8_t* firstFlag;
  std::uint32_t flagStride;
  std::uint32_t ranks;  // A bit for each to release.
  std::uint8_t state;
  std::uint8_t positionState;
  std::uint8_t* position;     // The leader's own. It is written either way.
  PoisonRanges poisonRanges;  // The leader's own, if it has no gate.
};

// A whole collective, for ranks that share a GPU. Each row of the grid runs one CopyReduceOp.
struct CopyReduceWork {
  struct Buffers {
    const std::byte* input;
    std::byte* output;
    std::size_t stride;  // Between blocks.
    Factor factor;

    constexpr void skip(std::size_t bytes) {
      if (input != nullptr) input += bytes;
      if (output != nullptr) output += bytes;
    }
  };

  // A prefix reduction in place overwrites the inputs that the ops of higher ranks read, so its ops must run in order.
  bool runsInOrder() const {
    return shape.is<Family::Prefix>() && std::any_of(buffers.begin(), buffers.begin() + ranks,
                                                     [](const Buffers& of) { return of.input == of.output; });
  }

  Shape shape;
  int ranks;
  CompletionWork completion;  // A grid of one block does it, and a larger one is followed by a kernel that does.
  std::array<Buffers, kMaxRanksOnOneGpu> buffers;
};

// The same for copies and sums of floats, where every address and size is a multiple of kVectorBytes. Each thread moves
// one vector, so the card goes through its memory in order, which is quickest.
struct VectorWork {
  // A thread runs so few instructions that deriving its op from the traits would slow a copy by 6%. Except in an
  // all-to-all, each row's op differs from the one before by the same amounts, so the CPU works those out.
  constexpr CopyReduceOp opOf(int row) const {
    if (shape.is<Blocks::Both>()) return copyReduceOf({.bytes = 0, .collective = Collective::AllToAll}, ranks, row);
    return firstOp.plus(opStep, row);
  }

  CopyReduceOp firstOp;
  CopyReduceOp opStep;
  Shape shape;
  int ranks;
  unsigned tileThreads;  // If not 0, this many threads copy a tile to each destination in turn.
  bool skipsSource;      // With tiles: the source is in place, so it is no destination.
  FailedWord failed;     // In the FetchedWords, or null.
  std::array<const std::byte*, kMaxRanksOnOneGpu> inputs;
  std::array<std::byte*, kMaxRanksOnOneGpu> outputs;
};

// Several small collectives, of which none touches what another writes. Each row of the grid takes one, and its blocks
// share out the pieces of that one's CopyReduceOps.
struct FusedWork {
  static constexpr std::size_t kMostCalls = 64;
  static constexpr std::size_t kMostBuffers = 191;
  static constexpr std::size_t kPieceBytes = 16 * kKiB;

  struct Buffers {
    const std::byte* input;
    std::byte* output;
  };

  static constexpr std::size_t piecesOf(const Shape& shape) { return divideUp(shape.bytes, kPieceBytes); }

  FailedWord failed;  // In the FetchedWords, or null.
  int ranks;
  std::array<Shape, kMostCalls> shapes;
  std::array<Buffers, kMostBuffers> buffers;  // By call, then rank.
};
static_assert(sizeof(FusedWork) <= kMostParameterBytes);

struct Copy {
  const std::byte* from;
  std::byte* to;
  std::size_t bytes;
};

// One copy for each row of the grid.
struct CopyWork {
  FailedWord failed;
  std::array<Copy, kMaxRanksOnOneGpu> copies;
};

// In pinned memory: what the host asks of the kernel that poisons outputs from a spare stream.
struct FillRequests {
  PoisonRanges::Part output;
  std::uint64_t asked;  // Two counts, which differ while `output` is to be poisoned.
  std::uint64_t done;
  std::uint64_t standsBy;  // Nonzero while the kernel is to wait for more.
  std::uint64_t running;   // The kernel clears it as it ends.
  std::uint64_t probe;     // For a stream to write to.
};

struct FillWork {
  FillRequests* requests;
};

// Poisons a group's outputs from its own stream, if the gate before it was opened with `failedBit`.
struct PoisonWork {
  std::uint64_t* gate;  // Null to poison in any case.
  std::uint32_t failedBit;
  std::uint8_t stateAfter;  // For the gate's low byte, unless it is 0.
  int count;
  std::array<PoisonRanges::Part, 32> outputs;
};

// One step of `tutti run --check-streams`, with a row of the grid for each range.
struct CheckWork {
  static constexpr std::size_t kMostRanges = 128;

  enum class Step {
    Copy,  // From `other`.
    Poison,
    Sum,    // Adds a checksum to the word at `other`.
    Drain,  // Moves words from `other`, and leaves zeros there.
  };

  struct Range {
    std::byte* start;
    std::size_t bytes;
    std::byte* other;
  };

  Step step;
  std::array<Range, kMostRanges> ranges;
};
static_assert(sizeof(CheckWork) <= kMostParameterBytes);

// The work of a kernel that was enqueued before its work was known. The proxy thread fills it in.
struct WorkDescriptor {
  static constexpr int kMostMoves = 256;
  static constexpr int kMostAddresses = 3 * kMostMoves;

  // For a reduction that is one step of several. Its results so far may be wide: see wideBytes().
  struct Partial {
    std::uint16_t divisor;      // For Avg. It is 0 if the move is a whole reduction.
    std::uint16_t wideSources;  // A bit for each.
    bool writesWide;
  };

  struct alignas(8) Move {
    std::uint64_t bytes;         // Of the type.
    std::uint16_t firstAddress;  // Its sources, then its destinations.
    std::uint8_t sourceCount;
    std::uint8_t destinationCount;
    DataType type;
    ReduceOp op;
    Partial partial;
  };

  struct alignas(8) Counts {
    std::uint16_t moves;
    std::uint16_t addresses;
    std::uint16_t factors;
    bool endsOp;  // For a kernel that runs one descriptor after another.
  };

  Counts counts;
  std::array<Move, kMostMoves> moves;
  std::array<std::byte*, kMostAddresses> addresses;
  std::array<ScalarBits, kMaxGpuRanks> factors;  // All its PreMulSums have the same.
};

// Reads of one word of host memory take about a microsecond each, one after another. So before a kernel of many blocks,
// one block copies what they all need into device memory.
struct FetchedWords {
  std::uint64_t failed;
  std::array<ScalarBits, kMaxRanksOnOneGpu> factors;
  WorkDescriptor descriptor;
};

struct FetchWork {
  FetchedWords* fetched;
  FailedWord failed;
  const ScalarBits* factors;         // Null if not wanted.
  const WorkDescriptor* descriptor;  // Likewise.
};

struct DescribedWork {
  const WorkDescriptor* descriptor;
  FailedWord failed;
};

// What a resident kernel writes to its rank's position flag, as it starts and as it ends.
struct PositionWork {
  std::uint32_t* flag;
  std::uint32_t inside;
  std::uint32_t after;
};

// A whole op of the proxy thread. The kernel makes the stream's side of each handshake itself.
struct ProxiedWork {
  // In device memory. Block 0 writes a word for each other block, which clears it once it has obeyed.
  struct Orders {
    static constexpr std::uint64_t kRun = 1;
    static constexpr std::uint64_t kExit = 2;
    static constexpr int kMostBlocks = 32;

    std::array<std::uint64_t, kMostBlocks> ofBlock;
    std::uint64_t gaveUp;  // 1 once a kernel has seen the communicator fail.
  };

  std::uint64_t* flag;
  std::uint32_t ready;
  std::uint64_t doneBits;
  std::uint64_t releasedBits;
  const WorkDescriptor* descriptor;
  WorkDescriptor* fetched;
  Orders* orders;
  PositionWork position;
  PoisonWork poison;  // For a failure.
};

// Between GPUs every thread block has a link of its own to each peer: a channel. A link's slots and headers are in
// the receiver's arena and its credit is in the sender's, so that a rank only ever writes to others.
struct alignas(128) LinkWords {
  struct Header {
    std::uint64_t published;
    Shape shape;
    ScalarBits factor;
    std::uint64_t collective;  // Its number, or 0 for a transfer or in a graph.
  };

  std::array<Header, kLinkDepth> headers;  // Of the link from the peer.
  std::uint64_t released;                  // Of the link to the peer.
  std::uint64_t claimed;                   // The peer's latest message after which it may touch this rank's windows.
  std::uint64_t cancelled;  // 1 once the peer's block has given up, and will not touch this rank's windows again.
};

// In device memory, so that a replayed graph carries on from where the last call ended.
struct LinkCounts {
  std::uint64_t sent;
  std::uint64_t received;
};

// Where a kernel reports a message that belongs to a different call.
struct MismatchReport {
  std::uint64_t made;
  Shape ours;
  Shape theirs;
  std::uint64_t number;
};

struct ResidentLinks {
  int rank;
  int ranks;
  int channels;
  std::size_t wordsOffset;    // In every arena: LinkWords by channel, then peer.
  std::size_t payloadOffset;  // In every arena: slots by channel, then peer.
  std::size_t slotBytes;
  LinkCounts* counts;
  FailedWord failed;
  std::uint64_t* gaveUp;  // In device memory. The links are out of step from then on.
  PositionWork position;
  MismatchReport* mismatches;  // One for each peer.
  std::array<std::byte*, kMaxGpuRanks> arenas;
};

struct ScheduledCall {
  Call call;
  Schedule schedule;
};

struct ResidentCollectiveWork {
  ScheduledCall scheduled;
  ResidentLinks links;
};

// Collectives of one pass each, which one block runs in turn. Their messages are the same as if each had a kernel.
struct ResidentSeriesWork {
  ResidentLinks links;
  int count;
  std::array<ScheduledCall, (kMostParameterBytes - sizeof links - sizeof(std::uint64_t)) / sizeof(ScheduledCall)> calls;
};
static_assert(sizeof(ResidentSeriesWork) <= kMostParameterBytes);

// Where a rank's buffers are, for its peers. It offers only those that their parts of the call touch.
struct WindowOffer {
  struct Buffer {
    std::uint64_t window;  // Its number, which is the same on all ranks; 0 for none.
    std::uint64_t offset;
  };

  constexpr bool isEmpty() const { return input.window == 0 && output.window == 0; }

  Buffer input;
  Buffer output;
};

struct WindowCollectiveWork {
  struct Rows {
    constexpr std::byte* of(int rank) const { return first + rank * bytesApart; }

    std::byte* first;
    std::size_t bytesApart;
  };

  ResidentCollectiveWork overLinks;
  WindowOffer offer;
  Rows inputs;  // Where the offer's windows are.
  Rows outputs;
  std::uint32_t* fellBack;  // Set if the links are used after all. Null if this rank's buffers are in no window.
  const std::uint64_t* endedRanks;  // Flags::endedRanks.
  std::uint64_t* endedBlocks;       // A counter in device memory, which is 0 between kernels.
};

struct ResidentTransfersWork {
  static constexpr int kMostTransfers = 128;
  static constexpr std::uint8_t kEnd = 0xff;

  struct Transfer {
    std::byte* buffer;
    std::uint64_t bytes : 56;
    std::uint64_t next : 8;  // For the same peer and direction.
    std::uint32_t number;
    std::uint32_t chunkBytes : 22;
    std::uint32_t peer : 8;
    std::uint32_t sends : 1;
    std::uint32_t uneven : 1;
  };

  ResidentLinks links;
  int chains;
  std::array<std::uint8_t, kMostTransfers> heads;
  std::array<Transfer, kMostTransfers> transfers;
  std::array<std::uint16_t, kMostTransfers> labels;  // Apart, since padding would break the limit below.
};
static_assert(sizeof(ResidentTransfersWork) <= kMostParameterBytes);

}  // namespace tutti::gpu
