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
  TreeWalk(Itinerary& itinerary, const Shape& shape, std::size_t bytes, int rank, const HostTree& tree)
      : itinerary_(itinerary),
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
        upLegs_(fromAll_ || dealt_ ? top_ + 1 - bottom_ : 0) {
    const int downLegs = toAll_ || dealt_ ? top_ + (exchangesAtTop_ ? 0 : 1) - bottom_ : 0;
    itinerary.legs.resize(upLegs_ + downLegs);
  }

  // Unless it is dealt out, the block is held by `root` wherever that can be.
  void add(int root, int inputBlock, int outputBlock) {
    root_ = root;
    rootTurns_ = tree_.turnsTo(root);
    const Spot input{.area = fromAll_ || root == rank_ ? Spot::Input : Spot::Nowhere, .block = inputBlock};
    Spot output{.area = toAll_ || root == rank_ ? Spot::Output : Spot::Nowhere, .block = outputBlock};
    if (!fromAll_ && input) {
      itinerary_.legs.back().folds.push_back({{input}, output, bytes_, ReduceOp::Copy});
      output = input;
    }
    climb(bottom_, rootTurns_, bytes_, input, output);
  }

 private:
  // This rank holds `bytes` for its child of the node at `level`.
  void climb(int level, HostTree::Turns turns, std::size_t bytes, Spot partial, Spot result) {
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
        if (gives(level - 1, ownChild)) up(level).sends.push_back(hop(holder, shifted(partial, start), length));
        if (wants(level - 1, ownChild)) down(level).receives.push_back(hop(holder, shifted(result, start), length));
      }
      start += share;
      ++turns[level];
    } while (start < bytes);
  }

  void hold(int level, const HostTree::Turns& turns, std::size_t bytes, Spot partial, Spot result) {
    const int node = tree_.ancestor(rank_, level);
    if (!result && wants(level, node)) result = scratch(bytes, false);
    if (fromAll_) {
      partial = fold(level, turns, bytes, partial, result);
    } else {
      partial = result;
    }
    forOtherChildren(level, turns, [&](int child, int holder) {
      if (!fromAll_ && gives(level - 1, child)) up(level).receives.push_back(hop(holder, result, bytes));
      if (wants(level - 1, child)) down(level).sends.push_back(hop(holder, result, bytes));
    });
    if (level < top_) climb(level + 1, turns, bytes, partial, result);
  }

  // Every child's holder folds the top for itself, which saves the hop back.
  void exchange(const HostTree::Turns& turns, std::size_t bytes, Spot partial, Spot result) {
    forOtherChildren(top_, turns, [&](int, int holder) { up(top_).sends.push_back(hop(holder, partial, bytes)); });
    fold(top_, turns, bytes, partial, result);
  }

  Spot fold(int level, const HostTree::Turns& turns, std::size_t bytes, Spot own, Spot result) {
    const int node = tree_.ancestor(rank_, level);
    const HostTree::Children children = tree_.children(level, node);
    const bool scales = level == 0 && shape_.op == ReduceOp::PreMulSum;
    if (level == 0 && children.count == 1 && !scales) return own;
    std::vector<Spot> sources(children.count, own);
    forOtherChildren(level, turns, [&](int child, int holder) {
      Spot& source = sources[child - children.first] = scratch(bytes, isWide(level - 1, child));
      up(level).receives.push_back(hop(holder, source, bytes));
      if (scales) up(level).receives.back().factor = child - children.first;
    });
    const bool justSums = (shape_.op == ReduceOp::PreMulSum && !scales) || (shape_.op == ReduceOp::Avg && level < top_);
    const Spot destination = level == top_ ? result : scratch(bytes, isWide(level, node));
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

  Leg& up(int level) { return itinerary_.legs[level - bottom_]; }
  Leg& down(int level) { return itinerary_.legs[itinerary_.legs.size() - 1 - (level - bottom_)]; }

  std::size_t storedBytes(std::size_t bytes, bool wide) const {
    return wide ? bytes / elementBytes(shape_.type) * wideBytes(shape_.type) : bytes;
  }
  Hop hop(int peer, Spot spot, std::size_t bytes) const { return {peer, spot, storedBytes(bytes, spot.wide)}; }
  Spot shifted(Spot spot, std::size_t bytes) const {
    spot.offset += storedBytes(bytes, spot.wide);
    return spot;
  }
  Spot scratch(std::size_t bytes, bool wide) {
    const Spot spot{.area = Spot::Scratch, .wide = wide, .offset = itinerary_.scratchBytes};
    itinerary_.scratchBytes += roundUp(storedBytes(bytes, wide), kRangeAlignment);
    return spot;
  }

  Itinerary& itinerary_;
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
  int upLegs_;
  int root_ = 0;
  HostTree::Turns rootTurns_{};
};

// Nothing is gained by gathering these within a host: each byte has one source and one destination.
Leg directLeg(const Shape& shape, std::size_t bytes, int rank, int ranks) {
  Leg leg;
  const auto spot = [](Spot::Area area, bool parted, int peer) { return Spot{area, false, parted ? peer : 0}; };
  const bool deals = shape.collective != Collective::Gather;
  const bool collects = shape.collective != Collective::Scatter;
  const auto flows = [&](int from, int to) { return (collects || from == shape.peer) && (deals || to == shape.peer); };
  for (int distance = 1; distance < ranks; ++distance) {
    const int to = (rank + distance) % ranks;
    const int from = (rank + ranks - distance) % ranks;
    if (flows(rank, to)) leg.sends.push_back({to, spot(Spot::Input, deals, to), bytes});
    if (flows(from, rank)) leg.receives.push_back({from, spot(Spot::Output, collects, from), bytes});
  }
  if (flows(rank, rank)) {
    leg.folds.push_back({{spot(Spot::Input, deals, rank)}, spot(Spot::Output, collects, rank), bytes, ReduceOp::Copy});
  }
  return leg;
}

Leg transferLeg(const Shape& shape, std::size_t bytes, std::size_t messageBytes) {
  Leg leg;
  const bool sends = shape.collective == Collective::Send;
  std::size_t start = 0;
  do {
    const Spot spot{.area = sends ? Spot::Input : Spot::Output, .offset = start};
    (sends ? leg.sends : leg.receives).push_back({shape.peer, spot, std::min(messageBytes, bytes - start)});
    start += messageBytes;
  } while (start < bytes);
  return leg;
}

}  // namespace

// A GPU rank stages its passes in memory of a fixed size, which must hold two messages each way for every peer.
Cuts::Cuts(const HostTree& tree, bool anyOnGpu)
    : ranks(tree.ranks()),
      mostLegs(2 * tree.levels()),
      passBytes(std::max(ranks > 2 || anyOnGpu ? kMiB : 512 * kKiB, ranks * std::size_t{128})),
      transferMessageBytes(anyOnGpu ? std::min(256 * kKiB, std::bit_floor(passBytes * mostLegs / 2 / ranks)) : kMiB) {}

std::size_t Cuts::chunkBytes(const Shape& shape) const {
  if (shape.isTransfer()) return std::max(kMiB, transferMessageBytes);
  if (shape.collective == Collective::Local) return passBytes;
  return hasBlocks(shape) ? roundDown(passBytes / ranks, kRangeAlignment) : std::min(passBytes, kMiB);
}

Itinerary itineraryFor(const Shape& shape, std::size_t bytes, int rank, const HostTree& tree, const Cuts& cuts) {
  Itinerary itinerary;
  switch (shape.collective) {
    case Collective::AllReduce:
    case Collective::Reduce:
    case Collective::Broadcast:
      TreeWalk(itinerary, shape, bytes, rank, tree).add(shape.peer, 0, 0);
      break;
    case Collective::ReduceScatter:
    case Collective::AllGather: {
      TreeWalk walk(itinerary, shape, bytes, rank, tree);
      const bool gathers = shape.collective == Collective::AllGather;
      for (int block = 0; block < tree.ranks(); ++block) walk.add(block, gathers ? 0 : block, gathers ? block : 0);
      break;
    }
    case Collective::Send:
    case Collective::Recv:
      itinerary.legs.push_back(transferLeg(shape, bytes, cuts.transferMessageBytes));
      break;
    case Collective::Local:
      itinerary.legs.emplace_back().folds.push_back({{{Spot::Input}}, {Spot::Output}, bytes, ReduceOp::Copy});
      break;
    default:
      itinerary.legs.push_back(directLeg(shape, bytes, rank, tree.ranks()));
  }
  return itinerary;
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
