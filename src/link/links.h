// One rank's ends of all its links. It turns a step into addresses, and leaves the copying to its caller.
#pragma once

#include <optional>
#include <vector>

#include "link/agenda.h"
#include "link/ends.h"

namespace tutti {

// A step's addresses, valid until the next is opened.
struct Move {
  const std::byte* const* sources;
  std::byte* const* destinations;  // The rank's own buffer comes first.
  const ScalarBits* factors;
  int sourceCount;
  int destinationCount;
};

class Links {
 public:
  // Arenas in host memory let small messages take short cuts.
  Links(const Membership& member, const LinkControl& control, const Fabric& fabric, bool onHost);

  // Says where a rank's arena is, before any payload goes through it.
  void attach(int rank, std::byte* arena);

  // Whether every step of the run's current stage has its data, and room for its result.
  bool ready(const Run& run);
  // Fails if a peer's message belongs to a different call.
  Move open(const Run& run, const Step& step);
  // Publishes what the step wrote, and frees what it read.
  void close(const Run& run, const Step& step);

  // The two stages of an all-reduce in one hop and one pass, on host memory. Walking a schedule would take longer than
  // such a call does. The messages are the same, so each rank may use either.
  bool trySendToAll(const Call& call);
  std::optional<Move> tryOpenAll(const Call& call);
  void closeAll();

 private:
  struct Peer {
    std::array<SendingEnd, kLaneCount> out;  // For a multicast, only this peer's credit.
    std::array<ReceivingEnd, kLaneCount> in;
  };

  static Lane laneOf(const Run& run, Route route);
  Lane laneToAll() const { return peers_.size() == 2 ? kCollectiveLane : kMulticastLane; }
  SendingEnd& queueTo(int peer, Lane lane) { return lane == kMulticastLane ? multicast_ : peers_[peer].out[lane]; }
  MessageSize sizeOf(std::size_t bytes) const {
    return bytes <= inlineBytes_  ? MessageSize::Inlined
           : bytes <= smallBytes_ ? MessageSize::Small
                                  : MessageSize::Large;
  }
  void addSource(int index, int peer, Lane lane, const Call& call, MessageSize size);

  int rank_;
  std::size_t inlineBytes_;
  std::size_t smallBytes_;
  ArenaMap arenaMap_;
  std::span<Doorbell> doorbells_;
  std::vector<Peer> peers_;
  SendingEnd multicast_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> destinations_;
  std::vector<ScalarBits> factors_;
};

}  // namespace tutti
