#include "cpu/eager_calls.h"

namespace tutti::cpu {
namespace {

constexpr int kMostAhead = 16;

template <auto Half, Collective Kind>
[[gnu::flatten]] bool runAs(EagerCalls& calls, const Call& call) {
  return (calls.*Half)(call, Kind);
}

// A copy of `Half` for each collective, in which that collective's traits are constants.
template <auto Half, unsigned... Values>
constexpr auto copiesOf(std::integer_sequence<unsigned, Values...> /*collectives*/) {
  return std::array{&runAs<Half, static_cast<Collective>(Values)>...};
}

constexpr auto kAllCollectives = std::make_integer_sequence<unsigned, kMostCollectives>();

}  // namespace

EagerCalls::EagerCalls(const Membership& member, const LinkGeometry& geometry, Links& links,
                       std::span<SlotWriter> writers, ZeroCopyTransfers& zeroCopyTransfers)
    : links_(links),
      writers_(writers),
      zeroCopyTransfers_(zeroCopyTransfers),
      rank_(member.rank),
      ranks_(geometry.ranks),
      mostBytes_(geometry.mostEagerBytes()),
      sources_(ranks_),
      factors_(ranks_),
      chains_(ranks_) {}

inline void EagerCalls::post(int peer, Lane lane, const Call& call, const std::byte* payload) {
  const Placement placement = links_.placementOf(call.shape.bytes);
  writers_[lane == kMulticastLane ? rank_ : peer].write(payload, links_.nextSlot(peer, lane, placement),
                                                        call.shape.bytes, placement);
  links_.publish(peer, lane, call, placement);
}

inline bool EagerCalls::trySendAs(const Call& call, Collective collective) {
  const Shape shape{.bytes = call.shape.bytes, .collective = collective, .peer = call.shape.peer};
  const OneShot plan = oneShotOf(shape, rank_, ranks_, true);
  const Lane lane = laneOf(shape, plan.route);
  const Placement placement = links_.placementOf(shape.bytes);
  if (!allPeers(plan.receivers, [&](int peer) { return links_.hasFreeSlot(peer, lane, placement); })) return false;
  const std::size_t stride = shape.hasInputBlocks() ? shape.bytes : 0;
  bool writes = true;
  forEachPeer(plan.receivers, [&](int peer) {
    if (writes) post(peer, lane, call, call.input + peer * stride);
    writes = lane != kMulticastLane;
    links_.notify(peer);
  });
  return true;
}

inline bool EagerCalls::tryReceiveAs(const Call& call, Collective collective) {
  const Shape shape{.bytes = call.shape.bytes, .collective = collective, .peer = call.shape.peer};
  const OneShot plan = oneShotOf(shape, rank_, ranks_, true);
  const Lane lane = laneOf(shape, plan.route);
  if (!allPeers(plan.sources, [&](int peer) { return links_.pollFor(peer, lane, shape); })) {
    // No send this small is zero-copy, so an offer of one is a mismatch. Taking the offer reports that.
    if (shape.isTransfer() && zeroCopyTransfers_.hasOfferFrom(shape.peer) && !links_.hasMessage(shape.peer, lane))
      zeroCopyTransfers_.receive(call);
    return false;
  }
  const Placement placement = links_.placementOf(shape.bytes);
  const auto ownInput = [&] { return call.input + (shape.hasInputBlocks() ? rank_ * shape.bytes : 0); };
  if (shape.is<Data::Copied>()) {
    const auto outputOf = [&](int rank) { return call.output + (shape.hasOutputBlocks() ? rank * shape.bytes : 0); };
    forEachPeer(plan.sources, [&](int peer) {
      simd::copy(links_.peek(peer, lane, call, placement).payload, shape.bytes, outputOf(peer));
      links_.release(peer, lane);
    });
    if (plan.sources.contains(rank_) && ownInput() != outputOf(rank_))
      simd::copy(ownInput(), shape.bytes, outputOf(rank_));
    return true;
  }
  forEachPeer(plan.sources, [&](int peer) {
    const Links::Message message = links_.peek(peer, lane, call, placement);
    sources_[peer] = message.payload;
    factors_[peer] = message.factor;
  });
  sources_[rank_] = ownInput();
  factors_[rank_] = call.factor.bits;
  if (const int first = plan.sources.first; shape.bytes != 0 && plan.sources.count() != 0) {
    simd::combinerFor(call.shape.type, call.shape.op)(
        {&sources_[first], &call.output, &factors_[first], shape.bytes, plan.sources.count(), 1, false});
  }
  forEachPeer(plan.sources, [&](int peer) { links_.release(peer, lane); });
  return true;
}

bool EagerCalls::trySend(const Call& call) {
  static constexpr auto kCopies = copiesOf<&EagerCalls::trySendAs>(kAllCollectives);
  return kCopies[static_cast<unsigned>(call.shape.collective)](*this, call);
}

bool EagerCalls::tryReceive(const Call& call) {
  static constexpr auto kCopies = copiesOf<&EagerCalls::tryReceiveAs>(kAllCollectives);
  return kCopies[static_cast<unsigned>(call.shape.collective)](*this, call);
}

void EagerCalls::load(std::span<const Call> group) {
  group_ = group;
  chains_.link(group);
  cursors_.clear();
  for (const int head : chains_.heads()) {
    // A send needs no number, so it can be on its way while the group is logged.
    const Call& call = group[head];
    const bool isSent = call.shape.collective == Collective::Send && trySend(call);
    const int next = isSent ? chains_.after(head) : head;
    if (next != Chains::kEnd) cursors_.push_back({next, next});
  }
}

// A collective waits if it takes its input from one that has not ended. The search for that is quadratic, so one that
// is kMostAhead calls ahead waits too.
inline bool EagerCalls::trySendNext(Cursors& chain) {
  const Call& next = group_[chain.toSend];
  if (next.shape.isTransfer()) return trySend(next);
  if (chain.ahead == kMostAhead) return false;
  if (chain.ahead == 0) chain.outputs = {};
  const Footprint footprint = footprintOf(next, rank_, ranks_);
  if (footprint.read.overlaps(chain.outputs)) {
    for (int index = chain.toReceive; index != chain.toSend; index = chains_.after(index)) {
      if (footprint.read.overlaps(footprintOf(group_[index], rank_, ranks_).written)) return false;
    }
  }
  chain.outputs.enclose(footprint.written);
  return trySend(next);
}

Progress EagerCalls::advanceGroup() {
  bool moved = false;
  bool complete = true;
  for (Cursors& chain : cursors_) {
    while (chain.toSend != Chains::kEnd && trySendNext(chain)) {
      chain.toSend = chains_.after(chain.toSend);
      ++chain.ahead;
      moved = true;
    }
  }
  for (Cursors& chain : cursors_) {
    while (chain.toReceive != chain.toSend && tryReceive(group_[chain.toReceive])) {
      chain.toReceive = chains_.after(chain.toReceive);
      --chain.ahead;
      moved = true;
    }
    complete &= chain.toReceive == Chains::kEnd;
  }
  return complete ? Progress::Done : moved ? Progress::Moved : Progress::Blocked;
}

}  // namespace tutti::cpu
