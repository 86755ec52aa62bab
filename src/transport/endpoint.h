// Messages between two ranks, and the interface of the transports that carry them. There are no tags: both ranks queue
// their messages in the same order, and an endpoint delivers them in that order.
#pragma once

#include <span>
#include <utility>
#include <vector>

#include "base/error.h"
#include "net/socket.h"
#include "plan/call.h"

namespace tutti::cluster {

// It precedes every message, so that ranks whose calls differ get an error instead of each other's data.
struct MessageHeader {
  static MessageHeader of(const Call& call) {
    return {call.shape.signature(), call.shape.isTransfer() ? 0 : call.number};
  }

  Shape shape;
  std::uint64_t collective;
  // In a TCP stream the data follows the header, and the kernel copies it at up to twice the speed if it is aligned to
  // 32 bytes.
  std::uint64_t padding = 0;
};
static_assert(sizeof(MessageHeader) == 32);

// A message of an earlier or a later collective arrived.
class OutOfStep : public Error {
 public:
  explicit OutOfStep(const Error& error) : Error(error) {}
};

struct Message {
  const Call* call;
  MessageHeader header;  // To send, or as received.
  std::byte* data;
  std::size_t bytes;
  bool mayBeOnGpu;
  int* outstanding;       // Counts the message for as long as it is queued.
  bool endsCall = false;  // It may be the last that its call sends to this peer.
  std::size_t moved = 0;  // Bytes so far, of the header and then the data.
};

// The messages under way in one direction, oldest first.
class MessageQueue {
 public:
  MessageQueue(int rank, int peer) : rank_(rank), peer_(peer) {}

  bool empty() const { return first_ == messages_.size(); }
  std::span<Message> pending() { return std::span(messages_).subspan(first_); }

  void add(const Message& message) {
    if (first_ > messages_.size() / 2) messages_.erase(messages_.begin(), messages_.begin() + std::exchange(first_, 0));
    messages_.push_back(message);
    ++*message.outstanding;
  }

  // Fails if the header that has arrived for the oldest belongs to another call.
  void checkOldest(const MessageHeader& arrived) {
    const Call& call = *messages_[first_].call;
    const MessageHeader expected = MessageHeader::of(call);
    if (arrived.collective != expected.collective)
      throw OutOfStep(mismatch(call.number, rank_, call.shape, peer_, call.shape));
    if (arrived.shape != expected.shape) throw mismatch(call.number, rank_, call.shape, peer_, arrived.shape);
  }

  void finishOldest() { --*messages_[first_++].outstanding; }

 private:
  int rank_;
  int peer_;
  std::vector<Message> messages_;
  std::size_t first_ = 0;
};

// One rank's end of a transport towards one peer. Nothing here blocks.
class Endpoint {
 public:
  Endpoint() = default;
  Endpoint(const Endpoint&) = delete;
  Endpoint& operator=(const Endpoint&) = delete;
  virtual ~Endpoint() = default;

  // They send or receive as much of the queue as they can, and return whether anything moved.
  virtual bool push(MessageQueue& messages) = 0;
  virtual bool pull(MessageQueue& messages) = 0;

  // The rank is about to sleep, since nothing has moved. Has its doorbell notified once something can.
  virtual void notifyWhenReady() {}
  // The socket that has ended, if nothing more can come.
  virtual const net::Socket* endedSocket() { return nullptr; }
  // Its queued messages will not be finished. Returns once none of its threads reads their data.
  virtual void abandon() noexcept {}
};

}  // namespace tutti::cluster
