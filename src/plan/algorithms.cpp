// Every reduction gathers all ranks' elements in one place and folds them there in rank order. No partial sum ever
// travels, so the bits of a result depend on neither the algorithm nor the size.
#include "plan/algorithms.h"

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
    if (bytes <= std::min(geometry_.leastChunkBytes, slotBytes_) || shape_.collective == Collective::Local) {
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
    switch (shape_.collective) {
      case Collective::AllReduce:
        return isSmall() ? allReduceInOneSendRecv() : allReduceByParts();
      case Collective::Reduce:
        return isSmall() || geometry_.ranks == 2 || geometry_.sharesCores ? reduceAtRoot() : reduceByParts();
      case Collective::ReduceScatter:
        deal();
        return fold(kPartOfBuffer, kBuffer);
      case Collective::Broadcast:
        return isSmall() || geometry_.ranks == 2 || sharesSlots() ? broadcastFromRoot() : broadcastByRelay();
      case Collective::AllGather:
        return allGather();
      case Collective::AllToAll:
        deal();
        move(kPartOfBuffer, kPartOfBuffer);
        return collect(everyone_);
      case Collective::Gather:
        if (!isRoot_) return move(kBuffer, justPeers(root_));
        move(kBuffer, kPartOfBuffer);
        return collect(everyone_);
      case Collective::Scatter:
        if (!isRoot_) return move(justPeers(root_), kBuffer);
        deal();
        return move(kPartOfBuffer, kBuffer);
      case Collective::Send:
        return move(kBuffer, justPeers(root_));
      case Collective::Recv:
        return move(justPeers(root_), kBuffer);
      case Collective::Local:
        return add({.from = kBuffer, .to = kBuffer, .reduces = true});
      case Collective::PutSignal:
      case Collective::WaitSignal:
        return;  // They use no links.
    }
  }

  // Every rank gets every input and reduces all of it.
  void allReduceInOneSendRecv() {
    const Route route = routeToEveryone();
    move(kBuffer, justPeers(everyone_, route));
    fold(kBuffer, kBuffer, route);
  }

  // Each rank reduces one part for all. Where slots are shared the result overwrites the lines just read, which the
  // reducer's cache already holds.
  void allReduceByParts() {
    const Route route = sharesSlots() ? Route::Reply : Route::Direct;
    cutIntoParts(geometry_.ranks);
    deal(sharesSlots() ? Route::Request : Route::Direct);
    fold(kPartOfBuffer, withPeers(kPartOfBuffer, everyone_, route));
    collect(everyone_, route);
  }

  void reduceAtRoot() { isRoot_ ? fold(kBuffer, kBuffer) : move(kBuffer, justPeers(root_)); }

  void reduceByParts() {
    cutIntoParts(geometry_.ranks);
    deal();
    fold(kPartOfBuffer, isRoot_ ? kPartOfBuffer : justPeers(root_));
    if (isRoot_) collect(everyone_);
  }

  void broadcastFromRoot() {
    const Route route = routeToEveryone();
    isRoot_ ? move(kBuffer, withPeers(kBuffer, everyone_, route)) : move(justPeers(root_, route), kBuffer);
  }

  // The root sends each byte once, and the others pass their parts on.
  void broadcastByRelay() {
    const Peers others = Peers::all(geometry_.ranks, shape_.peer);
    cutIntoParts(geometry_.ranks - 1);
    schedule_.partless = shape_.peer;
    if (isRoot_) return add({kPartOfBuffer, withPeers(kPartOfBuffer, others), Fan::PerDestination});
    move(justPeers(root_), withPeers(kPartOfBuffer, others));
    collect(others);
  }

  void allGather() {
    const Route route = routeToEveryone();
    move(kBuffer, withPeers(kPartOfBuffer, everyone_, route));
    collect(everyone_, route);
  }

  void add(const Stage& stage) { schedule_.stages[schedule_.stageCount++] = stage; }
  void move(const Ends& from, const Ends& to) { add({from, to}); }
  void deal(Route route = Route::Direct) { add({kPartOfBuffer, justPeers(everyone_, route), Fan::PerDestination}); }
  void collect(Peers peers, Route route = Route::Direct) {
    add({justPeers(peers, route), kPartOfBuffer, Fan::PerSource});
  }
  void fold(const Ends& input, const Ends& to, Route route = Route::Direct) {
    add({.from = withPeers(input, everyone_, route), .to = to, .reduces = true});
  }

  void cutIntoParts(int parts) {
    schedule_.totalBytes = shape_.bytes;
    schedule_.partBytes = roundUp(divideUp(shape_.bytes, parts), kPartAlignment);
  }

  Route routeToEveryone() {
    if (!sharesSlots() || geometry_.ranks == 2) return Route::Direct;
    slotBytes_ = geometry_.multicastSlotBytes;
    return Route::Multicast;
  }

  bool isSmall() const { return shape_.bytes <= geometry_.wholeMessageBytes; }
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
