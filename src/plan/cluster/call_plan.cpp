#include "plan/cluster/call_plan.h"

#include "plan/cluster/direct_plan.h"
#include "plan/cluster/tree_plan.h"

namespace tutti {
namespace {

// How many passes a stage that awaits the network runs behind the one before it. With two, a pass's messages are on the
// network while the next pass's moves are made. On a long link a collective needs more, since what a rank sends next
// depends on what it receives. A transfer has no such dependence. Over loopback a CPU rank's own core carries its
// messages, so a second pass would gain nothing and push them out of the cache. Nor does it gain where several
// ranks take turns on a GPU: a rank's messages cross while the others have theirs, and each tick costs all of them a
// turn.
std::size_t networkLag(const Shape& shape, const Passes& passes, const PlanContext& context) {
  const std::size_t least = context.isLoopback && (!context.anyOnGpu || context.mostRanksOnOneGpu >= 4) ? 1 : 2;
  if (shape.isTransfer()) return least;
  const std::size_t share = passes.rangeBytes * passes.blocksInPass / context.tree.mostChildren(0);
  return std::max(least, context.bytesInFlight / std::max(share, kLeastMessageBytes));
}

// Within a host a transfer needs no memory of its own, so it is a single pass.
std::size_t messagesInPass(const Shape& shape, const PlanContext& context, std::size_t asked) {
  return shape.isTransfer() && context.tree.sameHost(shape.peer, context.rank) ? shape.bytes / kLeastMessageBytes + 1
                                                                               : asked;
}

}  // namespace

PassPlan planPass(const Shape& shape, const Passes& passes, Passes::Pass pass, const PlanContext& context,
                  Reach reach) {
  PassBuilder builder(shape, reach);
  switch (familyOf(shape.collective)) {
    case Family::Tree:
    case Family::TreePerBlock:
      planTreePass(builder, passes, pass, context.rank, context.tree);
      break;
    case Family::Pairwise:
      planPairwisePass(builder, passes, pass, context.rank, context.tree);
      break;
    case Family::Prefix:
      planChainPass(builder, pass, context.rank, context.tree);
      break;
    case Family::Transfer:
    case Family::Local:
    case Family::OneSided:  // Only estimates ask for its plan.
      planTransferPass(builder, passes, pass, context.rank, context.tree);
      break;
  }
  return std::move(builder.plan);
}

CallPlan::CallPlan(const Shape& shape, const PlanContext& context, Reach reach, std::size_t messagesInTransferPass)
    : passes(shape, context.tree, context.anyOnGpu, messagesInPass(shape, context, messagesInTransferPass)),
      plans_(passes.rotations * (passes[passes.count - 1].bytes == passes[0].bytes ? 1 : 2)) {
  std::size_t linkBytes = 0;
  const std::size_t distinct = std::min<std::size_t>(passes.count, passes.rotations);
  for (std::size_t index = 0; index < distinct; ++index) {
    for (const std::size_t pass : {index, passes.count - 1 - index}) {
      PassPlan& plan = plans_[&planOf(pass) - plans_.data()];
      if (plan.stages.empty()) plan = planPass(shape, passes, passes[pass], context, reach);
      linkBytes = std::max(linkBytes, plan.linkBytes);
      scratchStride = std::max(scratchStride, plan.scratchBytes);
      stagingStride = std::max(stagingStride, plan.stagingBytes);
      smallestMessage = std::min(smallestMessage, plan.smallestMessage);
    }
  }

  const bool linksAreWide = shape.is<Family::Prefix>() && accumulatesWide(shape);
  const std::size_t widening = storedBytes(shape, kKiB, linksAreWide) / kKiB;
  const std::size_t slotBytes = shape.isTransfer() ? context.transferSlotBytes : context.collectiveSlotBytes;
  chunkBytes = std::max<std::size_t>(1, std::min(linkBytes, slotBytes / widening));
  messageBytes = linkBytes == 0 ? 0 : chunkBytes * widening;
  chunks = std::max<std::size_t>(1, divideUp(linkBytes, chunkBytes));

  const std::vector<PassStage>& stages = plans_[0].stages;
  stageCount = static_cast<int>(stages.size());
  const std::size_t lag = networkLag(shape, passes, context);
  for (int stage = 1; stage < stageCount; ++stage)
    firstTicks[stage] = firstTicks[stage - 1] + (stages[stage].awaitsNetwork ? lag * chunks : 1);
  depth = std::min(passes.count, divideUp(firstTicks[stageCount - 1], chunks) + 1);
}

// A long all-reduce is the measure, since its data goes both up and down the tree. A call that only just fills the
// pipeline has passes up to a quarter larger. Among uneven hosts, a root can also double the share that a rank holds.
std::size_t mostStagingBytes(const PlanContext& context) {
  const CallPlan plan({kMiB * kMiB, Collective::AllReduce, DataType::Float32, ReduceOp::Sum}, context, Reach::Staging);
  const bool isEven = context.tree.fewestChildren(0) == context.tree.mostChildren(0);
  return plan.depth * plan.stagingStride / 4 * (isEven ? 5 : 10);
}

const char* algorithmFor(const Shape& shape, const Passes& passes) {
  if (shape.is<Family::TreePerBlock>() || passes.isSplit) return "hierarchical, in parts";
  return shape.is<Family::Tree>() ? "host tree" : shape.is<Family::Prefix>() ? "chain" : "direct";
}

}  // namespace tutti
