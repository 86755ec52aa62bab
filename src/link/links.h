// One rank's ends of all its links. It turns a step into addresses, and leaves the copying to its caller.
#pragma once

#include <vector>

#include "link/agenda.h"
#include "link/slots.h"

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
  // Messages of up to `inlineBytes` travel in their headers.
  Links(const Membership& member, const LinkControl& control, const Fabric& fabric, std::size_t inlineBytes);

  // Says where a rank's arena is, before any payload goes through it.
  void attach(int rank, std::byte* arena);

  // Whether every step of the run's current stage has its data, and room for its result.
  bool ready(const Run& run);
  // Fails if a peer's message belongs to a different call.
  Move open(const Run& run, const Step& step);
  // Publishes what the step wrote, and frees what it read.
  void close(const Run& run, const Step& step);

 private:
  struct End {
    SlotHeader* headers = nullptr;
    std::byte* payload = nullptr;
    std::size_t slotBytes = 0;
    std::atomic<std::uint64_t>* released = nullptr;
    std::uint64_t count = 0;  // Messages sent, or received.

    SlotHeader& header(std::uint64_t message) const { return headers[message % kHeaderDepth]; }
    std::byte* slot(std::uint64_t message, bool inlined) const {
      return inlined ? header(message).inlined.data() : payload + message % kLinkDepth * slotBytes;
    }
  };

  struct SendingEnd : End {
    std::uint64_t seenReleased = 0;
    std::uint64_t answered = 0;  // Messages before this one need no reply, or have had it.

    bool hasReleased(std::uint64_t messages);
  };

  struct Peer {
    std::array<SendingEnd, kLaneCount> out;  // For a multicast, only this peer's credit.
    std::array<End, kLaneCount> in;
  };

  static Lane laneOf(const Run& run, Route route);
  bool isInlined(const Run& run) const { return run.schedule.chunkBytes <= inlineBytes_; }
  const std::byte* sourceFrom(int peer, const Run& run, Route route, ScalarBits& factor);
  static void publish(SendingEnd& end, const Call& call);

  int rank_;
  std::size_t inlineBytes_;
  ArenaMap arenaMap_;
  std::span<Doorbell> doorbells_;
  std::vector<Peer> peers_;
  SendingEnd multicast_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte*> destinations_;
  std::vector<ScalarBits> factors_;
};

}  // namespace tutti
