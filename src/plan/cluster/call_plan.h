// What one rank does for one call across hosts: the plans of its passes, and the order in which their stages run.
//
// A link's slot is smaller than a pass, so a stage runs in chunks. A step is one chunk of one stage of one pass. It
// makes the parts of the stage's moves that go through that chunk of the links, and the first also makes the moves that
// use no link. Time is counted in ticks. Each stage takes one step a tick, and runs a fixed number of ticks behind the
// stage before it: one if it only reads that stage's links, and some whole passes if it awaits the network.
//
// So a step needs only what peers did in earlier ticks, which rules out a deadlock. The steps of one tick are
// independent, and a GPU runs them together. Hosts may differ in their chunks, but a lag of whole passes gives both
// ends of a connection the same order of messages.
#pragma once

#include "plan/cluster/pass_plan.h"
#include "plan/cluster/passes.h"

namespace tutti {

// What a plan depends on, besides the call.
struct PlanContext {
  const HostTree& tree;
  int rank;
  bool anyOnGpu;
  // Of the host's links. They change how a plan is cut into steps, but not what it moves.
  std::size_t collectiveSlotBytes = kMiB;
  std::size_t transferSlotBytes = kMiB;
  // What a rank must have on the network at once to fill the job's longest link. It is the same on every rank.
  std::size_t bytesInFlight = 0;
  bool isLoopback = false;  // All hosts are in one network namespace.
  int mostRanksOnOneGpu = 1;
};

PassPlan planPass(const Shape& shape, const Passes& passes, Passes::Pass pass, const PlanContext& context, Reach reach);

class CallPlan {
 public:
  static constexpr int kMostStages = 2 * HostTree::kMostLevels + 1;

  CallPlan(const Shape& shape, const PlanContext& context, Reach reach, std::size_t messagesInTransferPass = 1);

  const PassPlan& planOf(std::size_t pass) const {
    const Passes::Pass which = passes[pass];
    return plans_[(which.bytes == passes[0].bytes ? 0 : passes.rotations) + which.rotation];
  }
  // The part of a move that belongs to a chunk, as offsets from the move's start. Nothing if no part does.
  std::optional<std::pair<std::size_t, std::size_t>> partOf(const PlannedMove& move, std::size_t chunk) const {
    if (!move.linkOffset) return chunk == 0 ? std::optional(std::pair(std::size_t{0}, move.bytes)) : std::nullopt;
    const std::size_t first = std::max(*move.linkOffset, chunk * chunkBytes);
    const std::size_t end = std::min(*move.linkOffset + move.bytes, (chunk + 1) * chunkBytes);
    if (first >= end && (move.bytes != 0 || chunk != 0)) return std::nullopt;
    return std::pair(first - *move.linkOffset, end - *move.linkOffset);
  }
  // Some of them may be empty, if no pass follows them.
  std::span<const PassPlan> plans() const { return plans_; }

  const Passes passes;
  int stageCount = 0;
  std::size_t chunkBytes = 0;    // Of the call's type.
  std::size_t messageBytes = 0;  // The most that a step puts in a link's slot.
  std::size_t chunks = 1;
  std::array<std::size_t, kMostStages> firstTicks{};
  // This many passes are under way at once, and each has this much memory of its own.
  std::size_t depth = 1;
  std::size_t scratchStride = 0;
  std::size_t stagingStride = 0;
  std::size_t smallestMessage = SIZE_MAX;  // On the network, in either direction.

 private:
  std::vector<PassPlan> plans_;  // By rotation, and then the same for a last range that is shorter.
};

// Visits the steps of a plan in the order of their ticks, and within a tick in the order of their stages.
class Steps {
 public:
  Steps() = default;
  explicit Steps(const CallPlan& plan) : plan_(&plan) { choose(); }

  bool done() const { return tick_ == SIZE_MAX; }
  std::size_t tick() const { return tick_; }
  int stage() const { return stage_; }
  std::size_t pass() const { return taken_[stage_] / plan_->chunks; }
  std::size_t chunk() const { return taken_[stage_] % plan_->chunks; }

  void next() {
    ++taken_[stage_];
    choose();
  }

 private:
  void choose() {
    tick_ = SIZE_MAX;
    for (int stage = 0; stage < plan_->stageCount; ++stage) {
      const std::size_t tick = plan_->firstTicks[stage] + taken_[stage];
      if (tick >= tick_ || taken_[stage] == plan_->passes.count * plan_->chunks) continue;
      tick_ = tick;
      stage_ = stage;
    }
  }

  const CallPlan* plan_ = nullptr;
  std::array<std::size_t, CallPlan::kMostStages> taken_{};
  std::size_t tick_ = SIZE_MAX;
  int stage_ = 0;
};

// For a GPU rank whose host has others: no collective needs more staging memory than this, or more scratch memory.
std::size_t mostStagingBytes(const PlanContext& context);

const char* algorithmFor(const Shape& shape, const Passes& passes);

}  // namespace tutti
