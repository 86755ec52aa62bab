// A byte stream between two ranks that takes several TCP connections where one cannot fill the link.
//
// Clouds cap each flow, and on a long link a flow is held to its send buffer in each round trip. So when a sender's
// data keeps waiting for the network, it opens more connections, which only it writes to. On the first of them it
// announces an offset in the stream. From there on the stream is cut into stripes of one size, which go to the new
// connections in turn. Both ends can tell from an offset which connection has it, so stripes need no headers and arrive
// in order.
//
// The first connection carries nothing more in that direction, so the receiver cannot read past the offset before it
// has learnt of it.
#pragma once

#include "net/connection_manager.h"

namespace tutti::net {

class StripedStream {
 public:
  static constexpr std::size_t kStripeBytes = 128 * kKiB;

  // What the owner is blocked on.
  struct Wait {
    bool forData = false;
    bool forRoom = false;
    bool forSending = false;  // Until hasSentAll().
    bool isWriting = false;   // Another thread is, so the outgoing sockets must be left alone.
  };

  StripedStream(ConnectionManager& connectionManager, Connected connected);

  // As in Socket. They may change `parts`.
  std::size_t write(std::span<iovec> parts);
  std::size_t read(std::span<iovec> parts);
  bool hasSentAll() { return firstWithUnsent() == nullptr; }
  // Opens the further connections without waiting for a sign that the network needs them.
  void widen();
  // From then on, writing touches nothing that reading does.
  bool writesStripes() const { return out_.offset >= out_.layout.stripedFrom; }

  void notifyWhenReady(Wait wait);
  // A socket that has ended, if that means that the wait never will.
  const Socket* endedSocket(Wait wait);

 private:
  struct Announcement {
    std::uint64_t stripedFrom = UINT64_MAX;
    std::uint64_t connections = 0;
  };
  struct Direction {
    std::uint64_t offset = 0;
    Announcement layout{};
    std::vector<Socket> sockets{};
  };
  // Where the next byte of a direction goes, and how many go there in a row. The socket may not have been taken yet.
  struct Place {
    Socket* socket;
    std::size_t bytes;
  };
  // What the kernel has said of the first connection, since the last verdict on it.
  struct Samples {
    int count = 0;
    int backlogged = 0;
    Socket::SendTimes atStart{};
  };

  Place placeOf(Direction& direction);
  template <class Transfer>
  std::size_t move(Direction& direction, std::span<iovec> parts, Transfer transfer);
  bool isLimitedByNetwork();
  void takeOutgoing();
  bool takeIncoming();
  Socket* socketToRead();
  Socket* firstWithUnsent();

  ConnectionManager& connectionManager_;
  int peer_;
  Use use_;
  Socket first_;
  Direction out_;
  Direction in_;
  std::uint64_t nextSample_;
  Samples samples_;
  bool hasWidened_ = false;
  int asked_ = 0;              // Outgoing connections that are being made, or have been and are not in use yet.
  std::uint64_t written_ = 0;  // A bit for each socket that may have unsent data: the first, and then the others.
  FixedSizeReader<Announcement> announcement_;
  std::uint64_t deliveriesSeen_ = 0;
};

}  // namespace tutti::net
