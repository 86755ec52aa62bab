// The eager protocol, for calls of up to LinkGeometry::mostEagerBytes(). A rank sends all its messages, and then takes
// those it is sent. Building and walking a Schedule would take longer than such a call does, so this follows the
// OneShot from which the Schedule is built. The messages are therefore the same, and each rank may use either.
//
// In a group, later calls are sent while earlier ones still wait for their peers, so that many share one round trip.
#pragma once

#include <vector>

#include "cpu/slot_writer.h"
#include "cpu/zero_copy_transfers.h"
#include "link/links.h"

namespace tutti::cpu {

class EagerCalls {
 public:
  EagerCalls(const Membership& member, const LinkGeometry& geometry, Links& links, std::span<SlotWriter> writers,
             ZeroCopyTransfers& zeroCopyTransfers);

  bool suits(const Shape& shape) const { return shape.bytes <= mostBytes_ && !shape.isOneSided(); }

  // The two halves of a call. Each does all of its work, or none and returns false.
  bool trySend(const Call& call);
  bool tryReceive(const Call& call);

  void load(std::span<const Call> group);
  Progress advanceGroup();

 private:
  struct Cursors {
    int toSend;
    int toReceive;
    int ahead = 0;               // The calls from the one to the other,
    Footprint::Range outputs{};  // and the range around their outputs.
  };

  bool trySendAs(const Call& call, Collective collective);
  bool tryReceiveAs(const Call& call, Collective collective);
  void post(int peer, Lane lane, const Call& call, const std::byte* payload);
  bool trySendNext(Cursors& chain);

  template <class Test>
  bool allPeers(RankRange range, Test test) const {
    for (int peer = range.first; peer < range.end; ++peer) {
      if (peer != rank_ && !test(peer)) return false;
    }
    return true;
  }
  template <class Visit>
  void forEachPeer(RankRange range, Visit visit) const {
    for (int peer = range.first; peer < range.end; ++peer) {
      if (peer != rank_) visit(peer);
    }
  }

  Links& links_;
  std::span<SlotWriter> writers_;
  ZeroCopyTransfers& zeroCopyTransfers_;
  int rank_;
  int ranks_;
  std::size_t mostBytes_;
  std::vector<const std::byte*> sources_;
  std::vector<ScalarBits> factors_;

  std::span<const Call> group_;
  Chains chains_;
  std::vector<Cursors> cursors_;
};

}  // namespace tutti::cpu
