#include "cpu/eager_calls.h"

#include <algorithm>

namespace tutti::cpu {
namespace {

constexpr int kMostAhead = 16;

void copyUnlessInPlace(const std::byte* from, std::size_t bytes, std::byte* to) {
  if (from != to) simd::copy(from, bytes, to);
}

}  // namespace

EagerCalls::EagerCalls(const Membership& member, const LinkGeometry& geometry, Links& links,
                       std::span<SlotWriter> writers, ZeroCopyTransfers& zeroCopyTransfers)
    : links_(links),
      writers_(writers),
      zeroCopyTransfers_(zeroCopyTransfers),
      rank_(member.rank),
      ranks_(geometry.ranks),
      mostBytes_(std::min({geometry.wholeMessageBytes, geometry.leastChunkBytes, geometry.leastSlotBytes()})),
      laneToAll_(ranks_ == 2 ? kCollectiveLane : kMulticastLane),
      sources_(ranks_),
      factors_(ranks_),
      chains_(ranks_) {}

bool EagerCalls::trySend(const Call& call) {
  const int root = call.shape.peer;
  switch (call.shape.collective) {
    case Collective::AllReduce:
    case Collective::AllGather:
      return tryPostToAll(call);
    case Collective::Broadcast:
      return root != rank_ || tryPostToAll(call);
    case Collective::ReduceScatter:
    case Collective::AllToAll:
      return tryDeal(call);
    case Collective::Scatter:
      return root != rank_ || tryDeal(call);
    case Collective::Reduce:
    case Collective::Gather:
      return root == rank_ || tryPost(call, root, kCollectiveLane);
    case Collective::Send:
      return tryPost(call, root, kTransferLane);
    default:
      return true;
  }
}

bool EagerCalls::tryReceive(const Call& call) {
  const Shape& shape = call.shape;
  const int root = shape.peer;
  switch (shape.collective) {
    case Collective::AllReduce:
      return tryFold(call, call.input, laneToAll_);
    case Collective::ReduceScatter:
      return tryFold(call, call.input + rank_ * shape.bytes, kCollectiveLane);
    case Collective::Reduce:
      return root != rank_ || tryFold(call, call.input, kCollectiveLane);
    case Collective::AllGather:
      return tryCollect(call, call.input, laneToAll_);
    case Collective::AllToAll:
      return tryCollect(call, call.input + rank_ * shape.bytes, kCollectiveLane);
    case Collective::Gather:
      return root != rank_ || tryCollect(call, call.input, kCollectiveLane);
    case Collective::Broadcast:
      if (root != rank_) return tryTake(call, root, laneToAll_);
      copyUnlessInPlace(call.input, shape.bytes, call.output);
      return true;
    case Collective::Scatter:
      if (root != rank_) return tryTake(call, root, kCollectiveLane);
      copyUnlessInPlace(call.input + rank_ * shape.bytes, shape.bytes, call.output);
      return true;
    case Collective::Recv: {
      if (tryTake(call, root, kTransferLane)) return true;
      // No send this small is offered, so taking the offer fails with what the two ranks passed.
      if (zeroCopyTransfers_.hasOfferFrom(root) && !links_.hasMessage(root, kTransferLane))
        zeroCopyTransfers_.receive(call);
      return false;
    }
    case Collective::Local:
      if (shape.bytes == 0) return true;
      simd::combinerFor(shape.type, shape.op)({&call.input, &call.output, &call.factor.bits, shape.bytes, 1, 1, false});
      return true;
    default:
      return true;
  }
}

inline bool EagerCalls::allHaveRoom(Lane lane, Placement placement) {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer != rank_ && !links_.hasRoom(peer, lane, placement)) return false;
  }
  return true;
}

inline bool EagerCalls::allHaveSent(Lane lane, const Shape& shape) {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer != rank_ && !links_.pollFor(peer, lane, shape)) return false;
  }
  return true;
}

inline void EagerCalls::post(int peer, Lane lane, const Call& call, const std::byte* payload) {
  const Placement placement = links_.placementOf(call.shape.bytes);
  writers_[lane == kMulticastLane ? rank_ : peer].write(payload, links_.nextSlot(peer, lane, placement),
                                                        call.shape.bytes, placement);
  links_.publish(peer, lane, call, placement);
}

inline bool EagerCalls::tryPost(const Call& call, int peer, Lane lane) {
  if (!links_.hasRoom(peer, lane, links_.placementOf(call.shape.bytes))) return false;
  post(peer, lane, call, call.input);
  links_.notify(peer);
  return true;
}

inline bool EagerCalls::tryPostToAll(const Call& call) {
  if (!allHaveRoom(laneToAll_, links_.placementOf(call.shape.bytes))) return false;
  post(rank_ == 0 ? 1 : 0, laneToAll_, call, call.input);
  forEachPeer([&](int peer) { links_.notify(peer); });
  return true;
}

inline bool EagerCalls::tryDeal(const Call& call) {
  if (!allHaveRoom(kCollectiveLane, links_.placementOf(call.shape.bytes))) return false;
  forEachPeer([&](int peer) {
    post(peer, kCollectiveLane, call, call.input + peer * call.shape.bytes);
    links_.notify(peer);
  });
  return true;
}

inline bool EagerCalls::tryTake(const Call& call, int peer, Lane lane) {
  if (!links_.pollFor(peer, lane, call.shape)) return false;
  simd::copy(links_.peek(peer, lane, call, links_.placementOf(call.shape.bytes)).payload, call.shape.bytes,
             call.output);
  links_.release(peer, lane);
  return true;
}

inline bool EagerCalls::tryFold(const Call& call, const std::byte* ownInput, Lane lane) {
  if (!allHaveSent(lane, call.shape)) return false;
  const Shape& shape = call.shape;
  forEachPeer([&](int peer) {
    const Links::Message message = links_.peek(peer, lane, call, links_.placementOf(shape.bytes));
    sources_[peer] = message.payload;
    factors_[peer] = message.factor;
  });
  sources_[rank_] = ownInput;
  factors_[rank_] = call.factor.bits;
  if (shape.bytes != 0) {
    simd::combinerFor(shape.type,
                      shape.op)({sources_.data(), &call.output, factors_.data(), shape.bytes, ranks_, 1, false});
  }
  forEachPeer([&](int peer) { links_.release(peer, lane); });
  return true;
}

inline bool EagerCalls::tryCollect(const Call& call, const std::byte* ownInput, Lane lane) {
  if (!allHaveSent(lane, call.shape)) return false;
  const std::size_t bytes = call.shape.bytes;
  forEachPeer([&](int peer) {
    simd::copy(links_.peek(peer, lane, call, links_.placementOf(bytes)).payload, bytes, call.output + peer * bytes);
    links_.release(peer, lane);
  });
  copyUnlessInPlace(ownInput, bytes, call.output + rank_ * bytes);
  return true;
}

void EagerCalls::load(std::span<const Call> group) {
  group_ = group;
  chains_.link(group);
  cursors_.clear();
  for (const int head : chains_.heads()) {
    // A send needs no number, so it can be on its way while the group is logged.
    const Call& call = group[head];
    const bool isSent = call.shape.collective == Collective::Send && tryPost(call, call.shape.peer, kTransferLane);
    const int next = isSent ? chains_.after(head) : head;
    if (next != Chains::kEnd) cursors_.push_back({next, next});
  }
}

// Whether the next call to send takes its input from one that has not ended. Looking back is quadratic, so it also
// holds a call that is far ahead.
inline bool EagerCalls::awaitsEarlierResult(const Cursors& chain) const {
  if (chain.toReceive == chain.toSend) return false;
  const Call& next = group_[chain.toSend];
  if (next.shape.isTransfer()) return false;
  const Footprint::Range input = footprintOf(next, rank_, ranks_).read;
  int ahead = 0;
  for (int index = chain.toReceive; index != chain.toSend; index = chains_.after(index)) {
    if (++ahead == kMostAhead || input.overlaps(footprintOf(group_[index], rank_, ranks_).written)) return true;
  }
  return false;
}

Progress EagerCalls::advanceGroup() {
  bool moved = false;
  bool complete = true;
  for (Cursors& chain : cursors_) {
    while (chain.toSend != Chains::kEnd && !awaitsEarlierResult(chain) && trySend(group_[chain.toSend])) {
      chain.toSend = chains_.after(chain.toSend);
      moved = true;
    }
  }
  for (Cursors& chain : cursors_) {
    while (chain.toReceive != chain.toSend && tryReceive(group_[chain.toReceive])) {
      chain.toReceive = chains_.after(chain.toReceive);
      moved = true;
    }
    complete &= chain.toReceive == Chains::kEnd;
  }
  return complete ? Progress::Done : moved ? Progress::Moved : Progress::Blocked;
}

}  // namespace tutti::cpu
