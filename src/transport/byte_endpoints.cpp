#include "transport/byte_endpoints.h"

#include <algorithm>

#include "simd/copy.h"

namespace tutti::cluster {
namespace {

constexpr std::size_t kRingBytesPerRank = 8 * kMiB;
constexpr std::size_t kLargestRingBytes = 512 * kKiB;
constexpr std::size_t kMessagesAtOnce = 32;

// Moves headers and data of the oldest messages in one vectored read or write. `transfer` moves what it can of the
// parts, and gives the number of bytes.
template <class Transfer>
bool moveMessages(MessageQueue& messages, bool receives, Transfer transfer) {
  std::array<iovec, 2 * kMessagesAtOnce> parts;
  std::size_t count = 0;
  for (Message& message : messages.pending().first(std::min(kMessagesAtOnce, messages.pending().size()))) {
    const std::size_t ofHeader = std::min(message.moved, sizeof(MessageHeader));
    const std::size_t ofData = message.moved - ofHeader;
    if (ofHeader < sizeof(MessageHeader)) {
      parts[count++] = {reinterpret_cast<std::byte*>(&message.header) + ofHeader, sizeof(MessageHeader) - ofHeader};
    }
    if (ofData < message.bytes) parts[count++] = {message.data + ofData, message.bytes - ofData};
  }
  const std::size_t moved = transfer(std::span(parts).first(count));
  for (std::size_t left = moved; left > 0;) {
    Message& oldest = messages.pending()[0];
    const std::size_t taken = std::min(left, sizeof(MessageHeader) + oldest.bytes - oldest.moved);
    left -= taken;
    oldest.moved += taken;
    if (receives && oldest.moved >= sizeof(MessageHeader)) messages.checkOldest(oldest.header);
    if (oldest.moved == sizeof(MessageHeader) + oldest.bytes) messages.finishOldest();
  }
  return moved != 0;
}

class TcpEndpoint final : public Endpoint {
 public:
  explicit TcpEndpoint(net::Socket socket) : socket_(std::move(socket)) {}

  // A process may exit as soon as its call returns, and the kernel soon drops what a closed socket has not sent. So a
  // call must not finish while its data waits in this host's send buffer. To that end its last byte, though written, is
  // held back from the count until the kernel has sent everything.
  bool push(MessageQueue& messages) override {
    return moveMessages(messages, false, [&](std::span<iovec> parts) -> std::size_t {
      if (heldBack_ && parts.size() == 1 && parts[0].iov_len == 1 && !socket_.hasSentAll()) return 0;
      socket_.awaitSending(false);
      if (std::exchange(heldBack_, false)) return 1;
      std::size_t whole = 0;
      for (const iovec& part : parts) whole += part.iov_len;
      const std::size_t written = socket_.write(parts);
      heldBack_ = written == whole && messages.pending().back().endsCall && !socket_.hasSentAll();
      return written - (heldBack_ ? 1 : 0);
    });
  }
  bool pull(MessageQueue& messages) override {
    return moveMessages(messages, true, [&](std::span<iovec> parts) { return socket_.read(parts); });
  }

  const net::Socket* socketToAwait() override {
    if (heldBack_) socket_.awaitSending(true);
    return socket_.ended() ? nullptr : &socket_;
  }
  const net::Socket* endedSocket() override {
    if (heldBack_) socket_.checkError();
    socket_.checkSilence();
    return socket_.ended() ? &socket_ : nullptr;
  }

 private:
  net::Socket socket_;
  bool heldBack_ = false;
};

struct RingBuffer {
  RingBuffers::Counts& counts;
  std::span<std::byte> data;
};

class ShmEndpoint final : public Endpoint {
 public:
  ShmEndpoint(RingBuffer out, RingBuffer in, Doorbell& peersBell) : out_(out), in_(in), peersBell_(peersBell) {}

  bool push(MessageQueue& messages) override {
    return moveMessages(messages, false, [&](std::span<iovec> parts) {
      return copy(out_, out_.counts.written, out_.counts.read.load(std::memory_order_acquire) + out_.data.size(), parts,
                  [](std::byte* ring, std::byte* part, std::size_t bytes) { simd::copy(part, bytes, ring); });
    });
  }

  bool pull(MessageQueue& messages) override {
    return moveMessages(messages, true, [&](std::span<iovec> parts) {
      return copy(in_, in_.counts.read, in_.counts.written.load(std::memory_order_acquire), parts,
                  [](std::byte* ring, std::byte* part, std::size_t bytes) { simd::copy(ring, bytes, part); });
    });
  }

 private:
  // At most half the ring buffer at a time, so that both ends can copy at once.
  template <class Copy>
  std::size_t copy(const RingBuffer& ring, std::atomic<std::uint64_t>& own, std::uint64_t limit, std::span<iovec> parts,
                   Copy copyPiece) {
    const std::uint64_t start = own.load(std::memory_order_relaxed);
    limit = std::min(limit, start + ring.data.size() / 2);
    std::uint64_t position = start;
    for (const iovec& part : parts) {
      for (std::size_t done = 0; done < part.iov_len && position < limit;) {
        const std::size_t offset = position & (ring.data.size() - 1);
        const std::size_t bytes = std::min({part.iov_len - done, limit - position, ring.data.size() - offset});
        copyPiece(&ring.data[offset], static_cast<std::byte*>(part.iov_base) + done, bytes);
        done += bytes;
        position += bytes;
      }
    }
    if (position == start) return 0;
    own.store(position, std::memory_order_release);
    peersBell_.notify();
    return position - start;
  }

  RingBuffer out_;
  RingBuffer in_;
  Doorbell& peersBell_;
};

}  // namespace

RingBuffers::RingBuffers(BumpAllocator& allocator, int ranksOnHost)
    : ranks_(ranksOnHost),
      ringBytes_(ranks_ == 1 ? 0 : std::min(kLargestRingBytes, std::bit_floor(kRingBytesPerRank / 2 / ranks_))),
      counts_(allocator.take<Counts>(2 * ranks_ * ranks_)),
      data_(allocator.takePages(counts_.size() * ringBytes_)) {}

std::unique_ptr<Endpoint> RingBuffers::endpointBetween(int rank, int peer, bool forTransfers,
                                                       Doorbell& peersBell) const {
  const auto ring = [&](std::size_t from, std::size_t to) {
    const std::size_t index = 2 * (from * ranks_ + to) + (forTransfers ? 1 : 0);
    return RingBuffer{counts_[index], data_.subspan(index * ringBytes_, ringBytes_)};
  };
  return std::make_unique<ShmEndpoint>(ring(rank, peer), ring(peer, rank), peersBell);
}

std::unique_ptr<Endpoint> endpointOverTcp(net::Socket socket) {
  return std::make_unique<TcpEndpoint>(std::move(socket));
}

}  // namespace tutti::cluster
