#include "plan/cluster/passes.h"

#include "plan/cluster/pass_plan.h"

namespace tutti {
namespace {

// Up to this many bytes from each holder, fewer hops beat fewer bytes.
constexpr std::size_t kMostUnsplitBytes = 64 * kKiB;
// A chain's first pass crosses every rank in turn before the last can start, so its passes are short.
constexpr std::size_t kChainPassBytes = 256 * kKiB;
// Each pass costs a GPU rank a round trip to its proxy thread, so a large call takes this much for each rank of a host.
constexpr std::size_t kGpuShareBytes = 4 * kMiB;
// With fewer passes than this, the network and the links would mostly wait for each other.
constexpr std::size_t kWantedPasses = 4;
// A rank of a small host does the work of several ranks of a large one. This bounds the memory that it needs for that.
constexpr std::size_t kMostSharesHeld = 4;
constexpr std::size_t kPairwisePassBytes = 4 * kMiB;

struct RangeSize {
  std::size_t least;
  std::size_t wanted;
};

// Cuts `total` into equal ranges, each of at least `least` bytes if there are that many. Where that allows, they are no
// larger than `wanted`: a range that just overflowed a link's slot would take a second step.
std::size_t evenRange(std::size_t total, RangeSize size) {
  const std::size_t count = std::min(total / size.least, divideUp(total, std::max(size.least, size.wanted)));
  return roundUp(divideUp(total, std::max<std::size_t>(1, count)), kRangeAlignment);
}

// How much of a buffer of `total` bytes a pass up or down the tree takes: at least a message for each host of a group,
// from each rank of a host.
RangeSize treePassSize(const HostTree& tree, bool anyOnGpu, std::size_t total, std::size_t widening) {
  const std::size_t most = tree.mostChildren(0);
  const std::size_t shares = divideUp(most, divideUp(divideUp(most, tree.fewestChildren(0)), kMostSharesHeld));
  const std::size_t least = shares * (tree.levels() > 1 ? tree.mostChildren(1) : 1) * kLeastMessageBytes / widening;
  const std::size_t ofGpus = std::min(divideUp(total, kWantedPasses), shares * kGpuShareBytes / widening);
  return {least, anyOnGpu ? std::max(least, ofGpus) : least};
}

bool isWorthSplitting(const Shape& shape, const HostTree& tree) {
  int fan = 1;
  for (int level = 0; level < tree.levels(); ++level) fan = std::max(fan, tree.mostChildren(level) - 1);
  return !(shape.hasRoot() && tree.ranks() == 2) && shape.bytes > kMostUnsplitBytes / fan;
}

// Each level cuts a range further. Where its parts would be too small, a pass uses only some of the node's children.
void chooseWays(Passes& passes, const HostTree& tree, std::size_t widening) {
  std::size_t leaves = 1;
  for (int level = 0; level < tree.levels(); ++level) leaves *= tree.mostChildren(level);
  const std::size_t least = std::clamp<std::size_t>(passes.blockBytes / leaves, 1, kLeastMessageBytes / widening);
  std::size_t part = passes.rangeBytes;
  for (int level = 0; level < tree.levels(); ++level) {
    const std::size_t children = tree.mostChildren(level);
    const std::size_t ways = level < 2 ? children : std::clamp<std::size_t>(part / least, 1, children);
    passes.ways[level] = static_cast<int>(ways);
    passes.rotations *= static_cast<int>(divideUp(children, ways));
    part /= ways;
  }
}

void chooseBlocks(Passes& passes, std::size_t ranks, std::size_t passBytes, std::size_t leastBytes) {
  passes.rangeBytes = evenRange(passes.blockBytes, {leastBytes, passBytes / ranks});
  const std::size_t counted = std::clamp<std::size_t>(passes.rangeBytes, 1, leastBytes);
  passes.blocksInPass = static_cast<int>(std::clamp<std::size_t>(passBytes / counted, 1, ranks));
  passes.rotations = passes.passesForARange = static_cast<int>(divideUp(ranks, passes.blocksInPass));
}

}  // namespace

Passes::Passes(const Shape& shape, const HostTree& tree, bool anyOnGpu, std::size_t messagesInTransferPass)
    : blockBytes(shape.bytes), rangeBytes(kMiB), transferMessageBytes(anyOnGpu ? kLeastMessageBytes : kMiB) {
  const std::size_t ranks = tree.ranks();
  // Only a host with several ranks has a partial result, and that of bfloat16 is rounded.
  const bool sendsWide = accumulatesWide(shape) && shape.type != DataType::Bfloat16 && tree.mostChildren(0) > 1;
  const std::size_t widening = storedBytes(shape, kKiB, sendsWide) / kKiB;
  switch (familyOf(shape.collective)) {
    case Family::Tree:
      rangeBytes = evenRange(blockBytes, treePassSize(tree, anyOnGpu, blockBytes, widening));
      isSplit = isWorthSplitting(shape, tree);
      if (isSplit) chooseWays(*this, tree, widening);
      break;
    case Family::TreePerBlock:
      chooseBlocks(*this, ranks, treePassSize(tree, anyOnGpu, ranks * blockBytes, widening).wanted,
                   kLeastMessageBytes / widening);
      break;
    case Family::Pairwise: {
      const std::size_t ofGpus = std::min(kPairwisePassBytes / ranks, divideUp(blockBytes, kWantedPasses));
      chooseBlocks(*this, ranks, kPairwisePassBytes, kLeastMessageBytes);
      rangeBytes = evenRange(blockBytes, {kLeastMessageBytes, anyOnGpu ? ofGpus : 0});
      break;
    }
    case Family::Prefix:
      rangeBytes = kChainPassBytes;
      break;
    case Family::Transfer:
    case Family::OneSided:  // Only estimates ask for its passes.
      rangeBytes = messagesInTransferPass * transferMessageBytes;
      break;
    case Family::Local:
      break;
  }
  if (blockBytes != 0) count = divideUp(blockBytes, rangeBytes) * passesForARange;
}

}  // namespace tutti
