#include "net/striped_stream.h"

#include "base/log.h"
#include "net/parts.h"

namespace tutti::net {
namespace {

constexpr std::size_t kBytesBetweenSamples = 256 * kKiB;
constexpr int kSamplesPerVerdict = 16;
// From this round trip on, the receiver's window can be full although the receiver keeps up.
constexpr Duration kLongRoundTrip = std::chrono::milliseconds(1);

}  // namespace

StripedStream::StripedStream(ConnectionManager& connectionManager, Connected connected)
    : connectionManager_(connectionManager),
      peer_(connected.peer),
      use_(connected.use),
      first_(std::move(connected.socket)),
      nextSample_(connected.isLoopback ? UINT64_MAX : kBytesBetweenSamples) {
  first_.readAhead();
}

StripedStream::Place StripedStream::placeOf(Direction& direction) {
  const auto [stripedFrom, connections] = direction.layout;
  if (direction.offset < stripedFrom) return {&first_, stripedFrom - direction.offset};
  const std::uint64_t striped = direction.offset - stripedFrom;
  const std::size_t index = striped / kStripeBytes % connections;
  return {index < direction.sockets.size() ? &direction.sockets[index] : nullptr,
          kStripeBytes - striped % kStripeBytes};
}

// It goes on to the next connection only at the end of a stripe, since anything less means that it would block.
template <class Transfer>
std::size_t StripedStream::move(Direction& direction, std::span<iovec> parts, Transfer transfer) {
  const std::uint64_t start = direction.offset;
  while (!parts.empty()) {
    const Place place = placeOf(direction);
    if (place.socket == nullptr) break;
    const std::size_t moved =
        transferAtMost(parts, place.bytes, [&](std::span<iovec> piece) { return transfer(*place.socket, piece); });
    direction.offset += moved;
    if (moved < place.bytes) break;
    parts = skip(parts, moved);
  }
  return direction.offset - start;
}

std::size_t StripedStream::write(std::span<iovec> parts) {
  if (out_.offset >= nextSample_ && isLimitedByNetwork()) widen();
  if (asked_ != 0) takeOutgoing();
  return move(out_, parts, [&](Socket& socket, std::span<iovec> piece) {
    written_ |= &socket == &first_ ? 1 : std::uint64_t{2} << (&socket - out_.sockets.data());
    socket.awaitSending(false);
    return socket.write(piece);
  });
}

std::size_t StripedStream::read(std::span<iovec> parts) {
  const auto readFrom = [](Socket& socket, std::span<iovec> piece) { return socket.read(piece); };
  const std::size_t count = move(in_, parts, readFrom);
  return count == 0 && takeIncoming() ? move(in_, parts, readFrom) : count;
}

// Data that is still in the kernel when the next is written waits either for the network or for a late receiver.
bool StripedStream::isLimitedByNetwork() {
  nextSample_ = out_.offset + kBytesBetweenSamples;
  samples_.backlogged += first_.hasSentAll() ? 0 : 1;
  if (++samples_.count < kSamplesPerVerdict) return false;
  const Socket::SendTimes now = first_.sendTimes();
  const Samples samples = std::exchange(samples_, {.atStart = now});
  const bool awaitsReceiver = 2 * (now.windowFull - samples.atStart.windowFull) > now.busy - samples.atStart.busy;
  return 4 * samples.backlogged >= 3 * samples.count && (!awaitsReceiver || first_.roundTrip() >= kLongRoundTrip);
}

void StripedStream::widen() {
  if (std::exchange(hasWidened_, true)) return;
  nextSample_ = UINT64_MAX;
  asked_ = connectionManager_.connectStripes(peer_, use_);
}

// More connections are only an aid, so if one cannot be made the stream goes on without them.
void StripedStream::takeOutgoing() {
  while (std::ssize(out_.sockets) < asked_) {
    std::optional<Connected> connected =
        connectionManager_.takeConnection(peer_, use_, true, static_cast<int>(out_.sockets.size()) + 1);
    if (!connected) return;
    if (connected->failure) {
      log::info(log::Topic::Init, text("the data for rank {} stays on one connection: {}", peer_, connected->details));
      asked_ = 0;
      out_.sockets.clear();
      return;
    }
    out_.sockets.push_back(std::move(connected->socket));
  }
  // The first connection may already have encrypted a batch that it has not counted.
  out_.layout = {out_.offset + Tls::kBatchBytes, static_cast<std::uint64_t>(std::exchange(asked_, 0))};
  // A new connection has room for this. If it has ended instead, the first stripe shows that.
  out_.sockets[0].write(&out_.layout, sizeof out_.layout);
  log::info(log::Topic::Init, text("the data for rank {} now takes {} connections", peer_, out_.layout.connections));
}

// Returns whether a read is worth another try.
bool StripedStream::takeIncoming() {
  bool isNew = false;
  if (const std::uint64_t count = connectionManager_.stripesAccepted();
      std::exchange(deliveriesSeen_, count) != count) {
    while (auto connected =
               connectionManager_.takeConnection(peer_, use_, false, static_cast<int>(in_.sockets.size()) + 1)) {
      in_.sockets.emplace_back(std::move(connected->socket)).readAhead();
      isNew = true;
    }
  }
  if (in_.layout.connections != 0 || in_.sockets.empty() || in_.sockets[0].ended()) return isNew;
  const Announcement* announced = announcement_.readFrom(in_.sockets[0]);
  if (announced == nullptr) return false;
  if (announced->connections == 0 || announced->stripedFrom < in_.offset)
    fail(Status::RemoteError, "rank {} announced stripes that cannot be", peer_);
  in_.layout = *announced;
  return true;
}

// The sender may have closed the first connection before the announcement has come.
Socket* StripedStream::socketToRead() {
  const bool awaitsAnnouncement = in_.layout.connections == 0 && !in_.sockets.empty();
  return awaitsAnnouncement && first_.ended() && !first_.isCutOff() ? in_.sockets.data() : placeOf(in_).socket;
}

Socket* StripedStream::firstWithUnsent() {
  for (; written_ != 0; written_ &= written_ - 1) {
    const int index = std::countr_zero(written_);
    Socket& socket = index == 0 ? first_ : out_.sockets[index - 1];
    if (!socket.hasSentAll()) return &socket;
  }
  return nullptr;
}

void StripedStream::notifyWhenReady(Wait wait) {
  Socket* const toRead = wait.forData ? socketToRead() : nullptr;
  Socket* toWrite = wait.forRoom ? placeOf(out_).socket : nullptr;
  if (wait.forSending) {
    // If the last has just been sent, any socket with nothing to send ends the wait at once.
    toWrite = firstWithUnsent();
    if (toWrite == nullptr) toWrite = &first_;
    toWrite->awaitSending(true);
  }
  const auto watch = [&](const Socket* socket, bool forReading, bool forWriting) {
    if (socket != nullptr && !socket->ended()) connectionManager_.notifyWhenReady(*socket, forReading, forWriting);
  };
  watch(toRead, true, toRead == toWrite);
  if (toWrite != toRead) watch(toWrite, false, true);
  if (toRead == &first_ && in_.layout.connections == 0 && !in_.sockets.empty()) watch(in_.sockets.data(), true, false);
}

const Socket* StripedStream::endedSocket(Wait wait) {
  Socket* const toWrite = wait.forSending ? firstWithUnsent() : wait.forRoom ? placeOf(out_).socket : nullptr;
  if (wait.forSending && toWrite != nullptr) toWrite->checkError();
  for (Socket* socket : {toWrite, wait.forData ? socketToRead() : nullptr}) {
    if (socket == nullptr) continue;
    socket->checkSilence();
    if (socket->ended()) return socket;
  }
  if (wait.isWriting) return nullptr;
  // A stripe that was lost after it had been sent holds up only the receiver, whose own socket does not show it.
  for (Socket& socket : out_.sockets) {
    socket.checkSilence();
    if (socket.isCutOff() && out_.layout.connections != 0) return &socket;
  }
  return nullptr;
}

}  // namespace tutti::net
