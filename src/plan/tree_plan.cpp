// In the Tree families data goes up the host tree and comes down again. At each node one rank, the holder, is
// responsible for a range of bytes: going up it reduces the range from the holders in the node's children, in their
// order, and going down it sends them the result. A long range is split among the children at each level, which makes
// this a reduce-scatter and an all-gather. A short one is not, which makes it a plain tree. Who holds a range never
// changes what is added to what, so the bits of a result do not depend on the size.
#include "plan/tree_plan.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace tutti {
namespace {

constexpr std::size_t kRangeAlignment = 64;
// Up to this many bytes from each holder, fewer hops beat fewer bytes.
constexpr std::size_t kMostUnsplitBytes = 64 * kKiB;
// A chain's first pass crosses every rank in turn before the last can start, so its passes are short.
constexpr std::size_t kChainPassBytes = 256 * kKiB;

bool accumulatesWide(const Shape& shape) {
  if (isInteger(shape.type)) return shape.op == ReduceOp::Avg;
  return elementBytes(shape.type) < sizeof(float) && shape.op != ReduceOp::Max && shape.op != ReduceOp::Min;
}

bool isSplit(const Shape& shape, const HostTree& tree) {
  int fan = 1;
  for (int level = 0; level < tree.levels(); ++level) fan = std::max(fan, tree.mostChildren(level) - 1);
  if (shape.hasRoot() && tree.ranks() == 2) return false;
  return shape.is<Family::Tree>() && shape.bytes > kMostUnsplitBytes / fan;
}

std::size_t storedBytes(const Shape& shape, std::size_t bytes, bool wide) {
  return wide ? bytes / elementBytes(shape.type) * wideBytes(shape.type) : bytes;
}

BufferSlice addScratch(TreePlan& plan, const Shape& shape, std::size_t bytes, bool wide) {
  const BufferSlice slice{.area = BufferSlice::Scratch, .wide = wide, .offset = plan.scratchBytes};
  plan.scratchBytes += roundUp(storedBytes(shape, bytes, wide), kRangeAlignment);
  return slice;
}

class TreeWalk {
 public:
  TreeWalk(TreePlan& plan, const Shape& shape, std::size_t bytes, int rank, const HostTree& tree)
      : plan_(plan),
        shape_(shape),
        tree_(tree),
        bytes_(bytes),
        rank_(rank),
        top_(tree.levels() - 1),
        bottom_(tree.mostChildren(0) == 1 && shape.op != ReduceOp::PreMulSum ? 1 : 0),
        split_(isSplit(shape, tree)),
        fromAll_(shape.is<Data::Reduced>()),
        toAll_(!shape.is<To::Root, Blocks::Input>()),
        exchangesAtTop_(fromAll_ && toAll_ && !split_),
        upRounds_(fromAll_ || split_ ? top_ + 1 - bottom_ : 0) {
    const int downRounds = toAll_ || split_ ? top_ + (exchangesAtTop_ ? 0 : 1) - bottom_ : 0;
    plan.rounds.resize(upRounds_ + downRounds);
  }

  // Unless it is split, the block is held by `root` wherever that can be.
  void add(int root, int inputBlock, int outputBlock) {
    root_ = root;
    rootTurns_ = tree_.turnsTo(root);
    const BufferSlice input{.area = fromAll_ || root == rank_ ? BufferSlice::Input : BufferSlice::Nowhere,
                            .block = inputBlock};
    BufferSlice output{.area = toAll_ || root == rank_ ? BufferSlice::Output : BufferSlice::Nowhere,
                       .block = outputBlock};
    if (!fromAll_ && input) {
      plan_.rounds.back().reductions.push_back({{input}, output, bytes_, ReduceOp::Copy});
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
    const std::size_t share = split_ ? roundUp(divideUp(bytes, tree_.mostChildren(level)), kRangeAlignment) : bytes;
    std::size_t start = 0;
    do {
      const std::size_t length = std::min(share, bytes - start);
      if (const int holder = tree_.descend(level, node, turns); holder == rank_) {
        hold(level, turns, length, shifted(partial, start), shifted(result, start));
      } else {
        if (hasSource(level - 1, ownChild))
          up(level).sends.push_back(sendRecv(holder, shifted(partial, start), length));
        if (needsResult(level - 1, ownChild))
          down(level).receives.push_back(sendRecv(holder, shifted(result, start), length));
      }
      start += share;
      ++turns[level];
    } while (start < bytes);
  }

  void hold(int level, const HostTree::Turns& turns, std::size_t bytes, BufferSlice partial, BufferSlice result) {
    const int node = tree_.ancestor(rank_, level);
    if (!result && needsResult(level, node)) result = scratch(bytes, false);
    if (fromAll_) {
      partial = reduce(level, turns, bytes, partial, result);
    } else {
      partial = result;
    }
    forOtherChildren(level, turns, [&](int child, int holder) {
      if (!fromAll_ && hasSource(level - 1, child)) up(level).receives.push_back(sendRecv(holder, result, bytes));
      if (needsResult(level - 1, child)) down(level).sends.push_back(sendRecv(holder, result, bytes));
    });
    if (level < top_) climb(level + 1, turns, bytes, partial, result);
  }

  // Every child's holder reduces the top for itself, which saves the hop back.
  void exchange(const HostTree::Turns& turns, std::size_t bytes, BufferSlice partial, BufferSlice result) {
    forOtherChildren(top_, turns, [&](int, int holder) { up(top_).sends.push_back(sendRecv(holder, partial, bytes)); });
    reduce(top_, turns, bytes, partial, result);
  }

  BufferSlice reduce(int level, const HostTree::Turns& turns, std::size_t bytes, BufferSlice own, BufferSlice result) {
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
    up(level).reductions.push_back({std::move(sources), destination, bytes / elementBytes(shape_.type),
                                    justSums ? ReduceOp::Sum : shape_.op, tree_.ranks()});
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
  bool hasSource(int level, int node) const { return fromAll_ || hasRoot(level, node); }
  bool needsResult(int level, int node) const {
    return fromAll_ ? toAll_ || hasRoot(level, node) : !hasRoot(level, node);
  }

  Round& up(int level) { return plan_.rounds[level - bottom_]; }
  Round& down(int level) { return plan_.rounds[plan_.rounds.size() - 1 - (level - bottom_)]; }

  SendRecv sendRecv(int peer, BufferSlice slice, std::size_t bytes) const {
    return {peer, slice, storedBytes(shape_, bytes, slice.wide)};
  }
  BufferSlice shifted(BufferSlice slice, std::size_t bytes) const {
    slice.offset += storedBytes(shape_, bytes, slice.wide);
    return slice;
  }
  BufferSlice scratch(std::size_t bytes, bool wide) { return addScratch(plan_, shape_, bytes, wide); }

  TreePlan& plan_;
  const Shape& shape_;
  const HostTree& tree_;
  std::size_t bytes_;
  int rank_;
  int top_;
  int bottom_;
  bool split_;
  bool fromAll_;
  bool toAll_;
  bool exchangesAtTop_;
  int upRounds_;
  int root_ = 0;
  HostTree::Turns rootTurns_{};
};

// Every block goes straight from its source to its destination. Ranks start at different peers.
Round pairwiseRound(const Shape& shape, std::size_t bytes, int rank, int ranks) {
  Round round;
  const auto input = [&](int to) { return BufferSlice{BufferSlice::Input, false, shape.hasInputBlocks() ? to : 0}; };
  const auto output = [&](int from) {
    return BufferSlice{BufferSlice::Output, false, shape.hasOutputBlocks() ? from : 0};
  };
  const RankRange receivers = receiversOf(shape, rank, ranks);
  const RankRange sources = sourcesOf(shape, rank, ranks);
  for (int distance = 1; distance < ranks; ++distance) {
    const int to = (rank + distance) % ranks;
    const int from = (rank + ranks - distance) % ranks;
    if (receivers.contains(to)) round.sends.push_back({to, input(to), bytes});
    if (sources.contains(from)) round.receives.push_back({from, output(from), bytes});
  }
  if (sources.contains(rank)) round.reductions.push_back({{input(rank)}, output(rank), bytes, ReduceOp::Copy});
  return round;
}

// A prefix reduction. A rank receives the partial result of the ranks below it, adds its own input, and passes that on
// in a second round, so each rank sends the buffer once. Partial results are neither narrowed nor divided, which
// gives the bits that one host would. The output is written last, since it may be the input.
void addChain(TreePlan& plan, const Shape& shape, std::size_t bytes, int rank, int ranks) {
  const bool wide = accumulatesWide(shape);
  const std::size_t elements = bytes / elementBytes(shape.type);
  plan.rounds.resize(2);
  Round& first = plan.rounds[0];
  const auto reduce = [&](std::vector<BufferSlice> sources, ReduceOp op) {
    first.reductions.push_back({std::move(sources), addScratch(plan, shape, bytes, wide), elements, op});
    return first.reductions.back().destination;
  };
  const bool scales = shape.op == ReduceOp::PreMulSum;
  std::vector<BufferSlice> terms;
  if (rank > 0) {
    terms.push_back(addScratch(plan, shape, bytes, wide));
    first.receives.push_back({rank - 1, terms[0], storedBytes(shape, bytes, wide)});
  }
  terms.push_back(scales ? reduce({{BufferSlice::Input}}, shape.op) : BufferSlice{BufferSlice::Input});
  const BufferSlice partial = reduce(terms, scales || shape.op == ReduceOp::Avg ? ReduceOp::Sum : shape.op);
  if (rank + 1 < ranks) plan.rounds[1].sends.push_back({rank + 1, partial, storedBytes(shape, bytes, wide)});
  if (const RankRange sources = sourcesOf(shape, rank, ranks); sources.count() != 0) {
    first.reductions.push_back({{sources.contains(rank) ? partial : terms[0]},
                                {BufferSlice::Output},
                                elements,
                                scales ? ReduceOp::Sum : shape.op,
                                sources.count()});
  }
}

Round transferRound(const Shape& shape, std::size_t bytes, std::size_t messageBytes) {
  Round round;
  const bool sends = shape.is<To::Peer>();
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
  if (shape.is<Family::Local>()) return passBytes;
  if (!shape.is<Blocks::Neither>()) return roundDown(passBytes / ranks, kRangeAlignment);
  return std::min(passBytes, shape.is<Family::Prefix>() ? kChainPassBytes : kMiB);
}

TreePlan treePlanFor(const Shape& shape, std::size_t bytes, int rank, const HostTree& tree, const Chunking& chunking) {
  TreePlan plan;
  switch (familyOf(shape.collective)) {
    case Family::Tree:
      TreeWalk(plan, shape, bytes, rank, tree).add(shape.peer, 0, 0);
      break;
    case Family::TreePerBlock: {
      TreeWalk walk(plan, shape, bytes, rank, tree);
      for (int block = 0; block < tree.ranks(); ++block)
        walk.add(block, shape.hasInputBlocks() ? block : 0, shape.hasOutputBlocks() ? block : 0);
      break;
    }
    case Family::Pairwise:
    case Family::Local:
      plan.rounds.push_back(pairwiseRound(shape, bytes, rank, tree.ranks()));
      break;
    case Family::Prefix:
      addChain(plan, shape, bytes, rank, tree.ranks());
      break;
    case Family::Transfer:
    case Family::OneSided:  // Only estimates ask for its plan.
      plan.rounds.push_back(transferRound(shape, bytes, chunking.transferMessageBytes));
      break;
  }
  return plan;
}

const char* algorithmFor(const Shape& shape, const HostTree& tree) {
  if (shape.is<Family::TreePerBlock>() || isSplit(shape, tree)) return "hierarchical, in parts";
  return shape.is<Family::Tree>() ? "host tree" : shape.is<Family::Prefix>() ? "chain" : "direct";
}

}  // namespace tutti
