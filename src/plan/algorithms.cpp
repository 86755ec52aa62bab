// The algorithms within a host. One-shot sends whole inputs straight to the ranks that need them. Two-shot cuts the
// buffer into a part for each rank: the first hop takes each part to its owner, and the second takes the owner's result
// to the receivers.
//
// Either way a reduction has all its ranks' elements in one place and reduces them in rank order. No partial sum ever
// travels, so the bits of a result depend on neither the algorithm nor the size.
#include "plan/algorithms.h"

#include <utility>

#include "base/arithmetic.h"

namespace tutti {
namespace {

constexpr std::size_t kPartAlignment = 128;

constexpr Ends kBuffer{.local = true};
constexpr Ends kPartOfBuffer{.local = true, .parted = true};

constexpr Ends withPeers(Ends ends, Peers peers, Route route = Route::Direct) {
  ends.peers = peers;
  ends.route = route;
  return ends;
}

constexpr Ends justPeers(Peers peers, Route route = Route::Direct) { return withPeers({}, peers, route); }

constexpr Peers peersIn(RankRange range) {
  return {static_cast<std::int16_t>(range.first), static_cast<std::int16_t>(range.end)};
}

class Builder {
 public:
  Builder(Schedule& schedule, const Shape& shape, int rank, const LinkGeometry& geometry)
      : schedule_(schedule),
        shape_(shape),
        geometry_(geometry),
        everyone_(Peers::all(geometry.ranks)),
        root_(Peers::only(shape.peer)),
        isRoot_(shape.peer == rank),
        slotBytes_(shape.isTransfer() ? geometry.transferSlotBytes : geometry.collectiveSlotBytes) {
    schedule_.rank = rank;
    schedule_.ranks = geometry.ranks;
    schedule_.partBytes = shape.bytes;
  }

  void build() {
    addStages();
    const std::size_t bytes = schedule_.partBytes;
    if (bytes <= std::min(geometry_.leastChunkBytes, slotBytes_) || shape_.is<Family::Local>()) {
      schedule_.chunkBytes = bytes;
      schedule_.passes = 1;
      return;
    }
    const std::size_t even = roundUp(divideUp(bytes, geometry_.wantedPasses), kPartAlignment);
    schedule_.chunkBytes = std::min(std::max(even, geometry_.leastChunkBytes), slotBytes_);
    schedule_.passes = divideUp(bytes, schedule_.chunkBytes);
  }

 private:
  void addStages() {
    if (shape_.isOneSided()) return;  // It uses no links.
    if (!shape_.is<Family::Tree>() || shape_.bytes <= geometry_.mostOneShotBytes) return oneShot();
    if (!shape_.hasRoot()) return twoShotToAll();
    // Two-shot shares out a root's work. That gains nothing with one peer, on shared cores, or with multicast.
    if (shape_.is<To::Root>()) return geometry_.ranks == 2 || geometry_.sharesCores ? oneShot() : twoShotToRoot();
    geometry_.ranks == 2 || sharesSlots() ? oneShot() : twoShotFromRoot();
  }

  void oneShot() {
    const int rank = schedule_.rank;
    const auto [receivers, sources, route] = oneShotOf(shape_, rank, geometry_.ranks, sharesSlots());
    if (route == Route::Multicast) slotBytes_ = geometry_.multicastSlotBytes;
    const Ends input = shape_.hasInputBlocks() ? kPartOfBuffer : kBuffer;
    const Ends output = shape_.hasOutputBlocks() ? kPartOfBuffer : kBuffer;
    const auto hasPeers = [&](RankRange range) { return range.count() > (range.contains(rank) ? 1 : 0); };
    bool copiesOwn = shape_.is<Data::Copied>() && sources.contains(rank);
    if (hasPeers(receivers) && shape_.hasInputBlocks()) {
      scatter(peersIn(receivers));
    } else if (hasPeers(receivers)) {
      copy(input, withPeers(std::exchange(copiesOwn, false) ? output : Ends{}, peersIn(receivers), route));
    }
    if (copiesOwn) copy(input, output);
    if (shape_.is<Data::Reduced>() && sources.count() != 0) {
      reduce(withPeers(sources.contains(rank) ? input : Ends{}, peersIn(sources), route), output);
    } else if (hasPeers(sources)) {
      shape_.hasOutputBlocks() ? gather(peersIn(sources), route) : copy(justPeers(peersIn(sources), route), output);
    }
  }

  // Each rank reduces one part for all. Where slots are shared the result overwrites the cache lines just read, which
  // the reducer's cache already holds.
  void twoShotToAll() {
    const Route route = sharesSlots() ? Route::Reply : Route::Direct;
    cutIntoParts(geometry_.ranks);
    scatter(everyone_, sharesSlots() ? Route::Request : Route::Direct);
    reduce(withPeers(kPartOfBuffer, everyone_), withPeers(kPartOfBuffer, everyone_, route));
    gather(everyone_, route);
  }

  // Each rank reduces one part for the root.
  void twoShotToRoot() {
    cutIntoParts(geometry_.ranks);
    scatter(everyone_);
    reduce(withPeers(kPartOfBuffer, everyone_), isRoot_ ? kPartOfBuffer : justPeers(root_));
    if (isRoot_) gather(everyone_);
  }

  // The root sends each byte once, and the others pass their parts on.
  void twoShotFromRoot() {
    const Peers others = Peers::all(geometry_.ranks, shape_.peer);
    cutIntoParts(geometry_.ranks - 1);
    schedule_.partless = shape_.peer;
    if (isRoot_) return add({kPartOfBuffer, withPeers(kPartOfBuffer, others), Fan::PerDestination});
    copy(justPeers(root_), withPeers(kPartOfBuffer, others));
    gather(others);
  }

  void add(const Stage& stage) { schedule_.stages[schedule_.stageCount++] = stage; }
  void copy(const Ends& from, const Ends& to) { add({from, to}); }
  void reduce(const Ends& from, const Ends& to) { add({.from = from, .to = to, .reduces = true}); }
  void scatter(Peers peers, Route route = Route::Direct) {
    add({kPartOfBuffer, justPeers(peers, route), Fan::PerDestination});
  }
  void gather(Peers peers, Route route = Route::Direct) {
    add({justPeers(peers, route), kPartOfBuffer, Fan::PerSource});
  }

  void cutIntoParts(int parts) {
    schedule_.totalBytes = shape_.bytes;
    schedule_.partBytes = roundUp(divideUp(shape_.bytes, parts), kPartAlignment);
  }

  bool sharesSlots() const { return geometry_.multicastSlotBytes != 0; }

  Schedule& schedule_;
  const Shape& shape_;
  const LinkGeometry& geometry_;
  Peers everyone_;
  Peers root_;
  bool isRoot_;
  std::size_t slotBytes_;
};

}  // namespace

Schedule scheduleFor(const Shape& shape, int rank, const LinkGeometry& geometry) {
  Schedule schedule;
  Builder(schedule, shape, rank, geometry).build();
  return schedule;
}

}  // namespace tutti
