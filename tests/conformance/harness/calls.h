// One call of the API as a value: what each rank passes, and what it must get.
#pragma once

#include <tutti.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "reference.h"

namespace conformance {

enum class Kind {
  AllReduce,
  Reduce,
  Scan,
  Exscan,
  ReduceScatter,
  ReduceScatterv,
  Broadcast,
  Bcast,
  AllGather,
  AllGatherv,
  AlltoAll,
  AlltoAllv,
  Gather,
  Scatter,
  Shift,    // every rank sends to the one `root` places after it
  Message,  // `root` sends to `peer`
  Barrier,
};

// All kinds in which every rank takes part and data moves.
std::vector<Kind> allCollectives();
bool reduces(Kind kind);
// Whether one side's buffer has a block for each rank.
bool hasBlocks(Kind kind);
bool isUneven(Kind kind);
inline bool isScan(Kind kind) { return kind == Kind::Scan || kind == Kind::Exscan; }
inline bool isTransfer(Kind kind) { return kind == Kind::Shift || kind == Kind::Message; }

// How a call uses a buffer of the call before it.
enum class Reuse { None, ReadsOutput, OverwritesInput };
using BufferOfEachRank = std::shared_ptr<const std::vector<std::vector<std::byte>>>;

struct Call {
  Kind kind = Kind::AllReduce;
  ncclDataType_t type = ncclFloat32;
  Op op = Op::Sum;
  size_t count = 0;  // for uneven collectives, the largest that a block may be
  int root = 0;
  int peer = 0;
  bool inPlace = false;          // where the kind has such a form
  uint64_t outOfPlaceRanks = 0;  // a bit for each rank that is not in place all the same
  bool misaligned = false;       // buffers start 0 to 15 elements late, differently on each rank
  bool withConfig = false;       // through the entry point that takes an ncclCollConfig_t, where there is one
  uint64_t seed = 0;
  int round = 0;                  // changes what buffers hold and nothing else, so that a captured call can be replayed
  std::vector<int> members = {};  // the job's ranks in the call's communicator, if that is not simply the world
  Reuse reuse = Reuse::None;
  BufferOfEachRank inputs = {};  // if they are not random
};

constexpr int kUntouched = 0xa5;  // what outputs hold before a call

// The outputs of a call that has `members`.
BufferOfEachRank resultsOf(const Call& call);

std::string describe(const Call& call);

// Inputs repeat after this many elements, which keeps the reference cheap. It is prime, so that misplaced data shows.
constexpr size_t kPeriod = 1021;

// Halves of a send and receive, so that ranks can issue them in different orders. A collective counts as Sends.
enum class Half { Both, Sends, Receives };

// A rank's part in a call. Lengths and positions are in elements.
class Part {
 public:
  Part(const Call& call, int rank, int size);

  const Call& call() const { return call_; }
  size_t sendLength() const { return sendLength_; }
  size_t recvLength() const { return recvLength_; }
  // In place, where the two sides start within their common buffer.
  bool inPlace() const { return inPlace_; }
  size_t sendStart() const { return sendStart_; }
  size_t recvStart() const { return recvStart_; }
  // How far from an aligned address each side's buffer should be put.
  size_t misalignment(bool ofSend) const;

  // These write to host memory. The result leaves alone what the call must not touch.
  void writeInput(std::byte* send) const;
  void writeScalar(std::byte* scalar) const;
  void writeResult(std::byte* recv) const;

  // A side of length 0 is passed as null.
  ncclResult_t issue(const void* send, void* recv, void* deviceScalar, ncclComm_t comm, cudaStream_t stream,
                     Half half = Half::Both) const;
  // The same for tuttiStart and tuttiEnqueue, which take neither uneven counts nor, here, a PreMulSum.
  std::vector<tuttiCall_t> descriptions(const void* send, void* recv) const;

 private:
  // Output that comes from a position in the input of one rank, or of all.
  struct Piece {
    size_t at;
    size_t count;
    std::optional<int> source;
    size_t from;
  };
  struct Blocks {
    std::vector<size_t> counts;
    std::vector<size_t> starts;
    size_t length = 0;
    const size_t* displacements(bool packed) const { return packed ? nullptr : starts.data(); }
  };

  void planEven();
  void planUneven();
  int ranksReduced() const { return !isScan(call_.kind) ? size_ : call_.kind == Kind::Scan ? rank_ + 1 : rank_; }
  bool packed() const { return call_.seed % 2 == 0; }
  Blocks blocksOf(int rank, bool ofSend) const;
  Bits inputAt(int rank, size_t position) const;
  Bits scalarOf(int rank) const;
  ncclResult_t issueCollective(const void* send, void* recv, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream) const;
  ncclResult_t issueMessages(const void* send, void* recv, ncclComm_t comm, cudaStream_t stream, Half half) const;

  Call call_;
  int rank_;
  int size_;
  size_t sendLength_ = 0;
  size_t recvLength_ = 0;
  bool inPlace_ = false;
  size_t sendStart_ = 0;
  size_t recvStart_ = 0;
  std::optional<int> sendsTo_;
  std::vector<Piece> pieces_;
};

ncclRedOp_t builtInOp(Op op);

// Describes the first element that differs, counting from `origin`, or returns nothing. A reduction may give any NaN.
std::string firstDifference(const std::byte* got, const std::byte* expected, size_t count, ncclDataType_t type,
                            bool anyNan, size_t origin = 0);

}  // namespace conformance
