// Data climbs the host tree and comes down again. At each node one rank holds a range: going up it folds the range from
// the holders in the node's children, in their order, and going down it hands them the result. A long range is dealt
// out among the children at each level, which makes this a reduce-scatter and an all-gather. A short one is not, which
// makes it a tree. Who holds a range never changes what is added to what.
#include "plan/tree_plan.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace tutti {
namespace {

constexpr std::size_t kRangeAlignment = 64;
// Up to this many bytes from each holder, fewer hops beat fewer bytes.
constexpr std::size_t kUndealtBytes = 64 * kKiB;

bool hasBlocks(const Shape& shape) {
  return shape.isCollective() && shape.collective != Collective::AllReduce && shape.collective != Collective::Reduce &&
         shape.collective != Collective::Broadcast;
}

bool accumulatesWide(const Shape& shape) {
  if (isInteger(shape.type)) return shape.op == ReduceOp::Avg;
  return elementBytes(shape.type) < sizeof(float) && shape.op != ReduceOp::Max && shape.op != ReduceOp::Min;
}

bool isDealt(const Shape& shape, const HostTree& tree) {
  int fan = 1;
  for (int level = 0; level < tree.levels(); ++level) fan = std::max(fan, tree.mostChildren(level) - 1);
  if (shape.collective != Collective::AllReduce && tree.ranks() == 2) return false;
  return !hasBlocks(shape) && shape.bytes > kUndealtBytes / fan;
}

class TreeWalk {
 public:
  TreeWalk(TreePlan& treePlan, const Shape& shape, std::size_t bytes, int rank, const HostTree& tree)
      : treePlan_(treePlan),
        shape_(shape),
        tree_(tree),
        bytes_(bytes),
        rank_(rank),
        top_(tree.levels() - 1),
        bottom_(tree.mostChildren(0) == 1 && shape.op != ReduceOp::PreMulSum ? 1 : 0),
        dealt_(isDealt(shape, tree)),
        fromAll_(shape.collective != Collective::Broadcast && shape.collective != Collective::AllGather),
        toAll_(shape.collective != Collective::Reduce && shape.collective != Collective::ReduceScatter),
        exchangesAtTop_(fromAll_ && toAll_ && !dealt_),
        upRounds_(fromAll_ || dealt_ ? top_ + 1 - bottom_ : 0) {
    const int downRounds = toAll_ || dealt_ ? top_ + (exchangesAtTop_ ? 0 : 1) - bottom_ : 0;
    treePlan.rounds.resize(upRounds_ + downRounds);
  }

  // Unless it is dealt out, the block is held by `root` wherever that can be.
  void add(int root, int inputBlock, int outputBlock) {
    root_ = root;
    rootTurns_ = tree_.turnsTo(root);
    const BufferSlice input{.area = fromAll_ || root == rank_ ? BufferSlice::Input : BufferSlice::Nowhere,
                            .block = inputBlock};
    BufferSlice output{.area = toAll_ || root == rank_ ? BufferSlice::Output : BufferSlice::Nowhere,
                       .block = outputBlock};
    if (!fromAll_ && input) {
      treePlan_.rounds.back().folds.push_back({{input}, output, bytes_, ReduceOp::Copy});
      output = input;
    }
    climb(bottom_, rootTurns_, bytes_, input, output);
  }

 private:
  // This rank holds `bytes` for its child of the node at `level`.
  void climb(int level, HostTree::Turns turns, std::size_t bytes, BufferSlice partial, BufferSlice result) {
    if (level == top_ && exchangesAtTop_) return exchange(turns, bytes, partial, result);
    const int node = tree_.ancestor(rank_, level);
    const int ownChild = tree_.ancestor(rank_, level - 1);
    const std::size_t share = dealt_ ? roundUp(divideUp(bytes, tree_.mostChildren(level)), kRangeAlignment) : bytes;
    std::size_t start = 0;
    do {
      const std::size_t length = std::min(share, bytes - start);
      if (const int holder = tree_.descend(level, node, turns); holder == rank_) {
        hold(level, turns, length, shifted(partial, start), shifted(result, start));
      } else {
        if (gives(level - 1, ownChild)) up(level).sends.push_back(sendRecv(holder, shifted(partial, start), length));
        if (wants(level - 1, ownChild))
          down(level).receives.push_back(sendRecv(holder, shifted(result, start), length));
      }
      start += share;
      ++turns[level];
    } while (start < bytes);
  }

  void hold(int level, const HostTree::Turns& turns, std::size_t bytes, BufferSlice partial, BufferSlice result) {
    const int node = tree_.ancestor(rank_, level);
    if (!result && wants(level, node)) result = scratch(bytes, false);
    if (fromAll_) {
      partial = fold(level, turns, bytes, partial, result);
    } else {
      partial = result;
    }
    forOtherChildren(level, turns, [&](int child, int holder) {
      if (!fromAll_ && gives(level - 1, child)) up(level).receives.push_back(sendRecv(holder, result, bytes));
      if (wants(level - 1, child)) down(level).sends.push_back(sendRecv(holder, result, bytes));
    });
    if (level < top_) climb(level + 1, turns, bytes, partial, result);
  }

  // Every child's holder folds the top for itself, which saves the hop back.
  void exchange(const HostTree::Turns& turns, std::size_t bytes, BufferSlice partial, BufferSlice result) {
    forOtherChildren(top_, turns, [&](int, int holder) { up(top_).sends.push_back(sendRecv(holder, partial, bytes)); });
    fold(top_, turns, bytes, partial, result);
  }

  BufferSlice fold(int level, const HostTree::Turns& turns, std::size_t bytes, BufferSlice own, BufferSlice result) {
    const int node = tree_.ancestor(rank_, level);
    const HostTree::Children children = tree_.children(level, node);
    const bool scales = level == 0 && shape_.op == ReduceOp::PreMulSum;
    if (level == 0 && children.count == 1 && !scales) return own;
    std::vector<BufferSlice> sources(children.count, own);
    forOtherChildren(level, turns, [&](int child, int holder) {
      BufferSlice& source = sources[child - children.first] = scratch(bytes, isWide(level - 1, child));
      up(level).receives.push_back(sendRecv(holder, source, bytes));
      if (scales) up(level).receives.back().factor = child - children.first;
    });
    const bool justSums = (shape_.op == ReduceOp::PreMulSum && !scales) || (shape_.op == ReduceOp::Avg && level < top_);
    const BufferSlice destination = level == top_ ? result : scratch(bytes, isWide(level, node));
    up(level).folds.push_back(
        {std::move(sources), destination, bytes / elementBytes(shape_.type), justSums ? ReduceOp::Sum : shape_.op});
    return destination;
  }

  template <class Visit>
  void forOtherChildren(int level, const HostTree::Turns& turns, Visit visit) const {
    const HostTree::Children children = tree_.children(level, tree_.ancestor(rank_, level));
    for (int child = children.first; child < children.first + children.count; ++child) {
      if (const int holder = tree_.descend(level - 1, child, turns); holder != rank_) visit(child, holder);
    }
  }

  // A host's bfloat16 partial result is rounded, as it cannot overflow where float32 would not. A lone value is exact.
  bool isWide(int level, int node) const {
    if (level < 0 || !accumulatesWide(shape_)) return false;
    if (level > 0) return true;
    return shape_.type != DataType::Bfloat16 && (tree_.children(0, node).count > 1 || shape_.op == ReduceOp::PreMulSum);
  }

  bool hasRoot(int level, int node) const { return tree_.ancestor(root_, level) == node; }
  bool gives(int level, int node) const { return fromAll_ || hasRoot(level, node); }
  bool wants(int level, int node) const { return fromAll_ ? toAll_ || hasRoot(level, node) : !hasRoot(level, node); }

  Round& up(int level) { return treePlan_.rounds[level - bottom_]; }
  Round& down(int level) { return treePlan_.rounds[treePlan_.rounds.size() - 1 - (level - bottom_)]; }

  std::size_t storedBytes(std::size_t bytes, bool wide) const {
    return wide ? bytes / elementBytes(shape_.type) * wideBytes(shape_.type) : bytes;
  }
  SendRecv sendRecv(int peer, BufferSlice slice, std::size_t bytes) const {
    return {peer, slice, storedBytes(bytes, slice.wide)};
  }
  BufferSlice shifted(BufferSlice slice, std::size_t bytes) const {
    slice.offset += storedBytes(bytes, slice.wide);
    return slice;
  }
  BufferSlice scratch(std::size_t bytes, bool wide) {
    const BufferSlice slice{.area = BufferSlice::Scratch, .wide = wide, .offset = treePlan_.scratchBytes};
    treePlan_.scratchBytes += roundUp(storedBytes(bytes, wide), kRangeAlignment);
    return slice;
  }

  TreePlan& treePlan_;
  const Shape& shape_;
  const HostTree& tree_;
  std::size_t bytes_;
  int rank_;
  int top_;
  int bottom_;
  bool dealt_;
  bool fromAll_;
  bool toAll_;
  bool exchangesAtTop_;
  int upRounds_;
  int root_ = 0;
  HostTree::Turns rootTurns_{};
};

// Nothing is gained by gathering these within a host: each byte has one source and one destination.
Round directRound(const Shape& shape, std::size_t bytes, int rank, int ranks) {
  Round round;
  const auto slice = [](BufferSlice::Area area, bool parted, int peer) {
    return BufferSlice{area, false, parted ? peer : 0};
  };
  const bool deals = shape.collective != Collective::Gather;
  const bool collects = shape.collective != Collective::Scatter;
  const auto flows = [&](int from, int to) { return (collects || from == shape.peer) && (deals || to == shape.peer); };
  for (int distance = 1; distance < ranks; ++distance) {
    const int to = (rank + distance) % ranks;
    const int from = (rank + ranks - distance) % ranks;
    if (flows(rank, to)) round.sends.push_back({to, slice(BufferSlice::Input, deals, to), bytes});
    if (flows(from, rank)) round.receives.push_back({from, slice(BufferSlice::Output, collects, from), bytes});
  }
  if (flows(rank, rank)) {
    round.folds.push_back(
        {{slice(BufferSlice::Input, deals, rank)}, slice(BufferSlice::Output, collects, rank), bytes, ReduceOp::Copy});
  }
  return round;
}

Round transferRound(const Shape& shape, std::size_t bytes, std::size_t messageBytes) {
  Round round;
  const bool sends = shape.collective == Collective::Send;
  std::size_t start = 0;
  do {
    const BufferSlice slice{.area = sends ? BufferSlice::Input : BufferSlice::Output, .offset = start};
    (sends ? round.sends : round.receives).push_back({shape.peer, slice, std::min(messageBytes, bytes - start)});
    start += messageBytes;
  } while (start < bytes);
  return round;
}

}  // namespace

// A GPU rank stages its passes in memory of a fixed size, which must hold two messages each way for every peer.
Chunking::Chunking(const HostTree& tree, bool anyOnGpu)
    : ranks(tree.ranks()),
      mostRounds(2 * tree.levels()),
      passBytes(std::max(ranks > 2 || anyOnGpu ? kMiB : 512 * kKiB, ranks * std::size_t{128})),
      transferMessageBytes(anyOnGpu ? std::min(256 * kKiB, std::bit_floor(passBytes * mostRounds / 2 / ranks)) : kMiB) {
}

std::size_t Chunking::chunkBytes(const Shape& shape) const {
  if (shape.isTransfer()) return std::max(kMiB, transferMessageBytes);
  if (shape.collective == Collective::Local) return passBytes;
  return hasBlocks(shape) ? roundDown(passBytes / ranks, kRangeAlignment) : std::min(passBytes, kMiB);
}

TreePlan treePlanFor(const Shape& shape, std::size_t bytes, int rank, const HostTree& tree, const Chunking& chunking) {
  TreePlan treePlan;
  switch (shape.collective) {
    case Collective::AllReduce:
    case Collective::Reduce:
    case Collective::Broadcast:
      TreeWalk(treePlan, shape, bytes, rank, tree).add(shape.peer, 0, 0);
      break;
    case Collective::ReduceScatter:
    case Collective::AllGather: {
      TreeWalk walk(treePlan, shape, bytes, rank, tree);
      const bool gathers = shape.collective == Collective::AllGather;
      for (int block = 0; block < tree.ranks(); ++block) walk.add(block, gathers ? 0 : block, gathers ? block : 0);
      break;
    }
    case Collective::Send:
    case Collective::Recv:
      treePlan.rounds.push_back(transferRound(shape, bytes, chunking.transferMessageBytes));
      break;
    case Collective::Local:
      treePlan.rounds.emplace_back().folds.push_back(
          {{{BufferSlice::Input}}, {BufferSlice::Output}, bytes, ReduceOp::Copy});
      break;
    default:
      treePlan.rounds.push_back(directRound(shape, bytes, rank, tree.ranks()));
  }
  return treePlan;
}

const char* algorithmFor(const Shape& shape, const HostTree& tree) {
  switch (shape.collective) {
    case Collective::AllReduce:
    case Collective::Reduce:
    case Collective::Broadcast:
      return isDealt(shape, tree) ? "hierarchical, in parts" : "host tree";
    case Collective::ReduceScatter:
    case Collective::AllGather:
      return "hierarchical, in parts";
    default:
      return "direct";
  }
}

}  // namespace tutti
