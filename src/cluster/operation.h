// Runs one call across hosts, by walking its TreePlan.
//
// A call is cut into passes, each of which moves one chunk of every block of its buffers. Every pass goes through the
// rounds of the plan. To post a round is to queue its sends and receives on the endpoints; to complete it is to run its
// reductions once those have finished. Passes are pipelined, so that one can use the network while another is reduced.
// Each pass in flight has a slot, with its own part of the scratch memory and of the staging buffer. For a GPU rank a
// pass is first staged in, and at the end staged out. It is then retired, which frees its slot.
//
// Invariants: every rank posts the rounds in the order of one Pipeline, whatever the timing, so both ends of a
// connection queue their messages in the same order. A pass is posted only once it is staged in and the pass that had
// its slot is retired, so retired <= completed <= retired + depth.
#pragma once

#include "plan/schedule.h"
#include "plan/tree_plan.h"
#include "simd/combine.h"
#include "transport/endpoint_table.h"

namespace tutti::cluster {

// What the operations of a rank share.
class SharedState {
 public:
  SharedState(const Membership& member, const RingBuffers& rings, ControlCallbacks callbacks);

  // Plans are cached, since programs repeat their calls.
  std::shared_ptr<const TreePlan> treePlan(const Shape& shape, std::size_t bytes);
  // Only collectives use it, and only one is under way at a time.
  std::byte* scratch(std::size_t bytes);
  std::size_t scratchBytes() const { return scratchBytes_; }

  const int rank;
  const Layout& layout;
  const HostTree tree;
  const Chunking chunking;
  std::vector<simd::WideBuffer> operands;

 private:
  struct Key {
    bool operator==(const Key&) const = default;
    Shape shape;
    std::size_t bytes;
  };
  struct Hash {
    std::size_t operator()(const Key& key) const;
  };
  struct alignas(kFalseSharingBytes) ScratchBlock {
    std::array<std::byte, kFalseSharingBytes> bytes;
  };

  std::unordered_map<Key, std::shared_ptr<const TreePlan>, Hash> treePlans_;
  std::size_t sendRecvsKept_ = 0;
  std::vector<ScratchBlock> scratch_;
  std::atomic<std::size_t> scratchBytes_ = 0;
  std::shared_ptr<void> scratchMemoryHandle_;

 public:
  EndpointTable endpoints;  // Last, so that nothing is written to the scratch once that is gone.
};

// Blocks that a GPU is to copy between a call's buffer and host memory.
struct Staging {
  static constexpr int kMostBlocks = 256;

  const std::byte* from;
  std::byte* to;
  std::size_t fromStride;
  std::size_t toStride;
  std::size_t bytes;
  int blocks;
};

// How a call is cut into passes. `stagingShare` is its share of the staging memory, or 0 if it needs none.
struct Passes {
  Passes(const Shape& shape, const SharedState& shared, std::size_t stagingShare);

  std::size_t bytesOf(std::size_t pass) const { return std::min(chunkBytes, totalBytes - pass * chunkBytes); }
  std::size_t stagingCount() const;

  std::size_t totalBytes;
  std::size_t chunkBytes;
  std::size_t count;
  Extent staged;
};

class Operation {
 public:
  // It keeps its memory from one call to the next.
  void start(const Call& call, SharedState& shared, std::span<std::byte> staging);
  const Call& call() const { return *call_; }
  bool done() const { return retired_ == passes_->count; }

  // Posts and completes all the rounds that it can. Returns whether there were any.
  bool advance();
  // What the GPU should copy next. It gives the same until finishStaging().
  std::optional<Staging> nextStaging();
  void finishStaging();

 private:
  struct Slot {
    int outstanding = 0;
    int roundsDone = 0;
    std::vector<ScalarBits> factors;
  };

  Slot& slotOf(std::size_t pass) { return slots_[pass % depth_]; }
  const Round& roundAt(const Pipeline& cursor) const;
  std::byte* stagingArea(std::size_t pass, BufferSlice::Area area) const;
  simd::WideBuffer locate(const BufferSlice& slice, std::size_t pass) const;
  bool canPost();
  void post();
  void complete();
  void reduce(const Reduction& step, std::size_t pass);

  const Call* call_ = nullptr;
  SharedState* shared_ = nullptr;
  std::optional<Passes> passes_;
  std::shared_ptr<const TreePlan> fullPlan_;
  std::shared_ptr<const TreePlan> lastPlan_;
  std::size_t depth_ = 0;
  std::vector<Slot> slots_;
  std::byte* scratch_ = nullptr;
  std::size_t scratchStride_ = 0;
  std::byte* stagingBuffer_ = nullptr;
  bool mayBeOnGpu_ = false;
  bool copiesInput_ = false;  // Into the scratch memory, a pass at a time.
  Pipeline posting_;
  Pipeline completing_;
  std::size_t roundsUnderWay_ = 0;

  // Counts of passes.
  std::size_t stagedIn_ = 0;
  std::size_t completed_ = 0;
  std::size_t retired_ = 0;
  int blocksStaged_ = 0;
  bool stagesInput_ = false;
};

}  // namespace tutti::cluster
