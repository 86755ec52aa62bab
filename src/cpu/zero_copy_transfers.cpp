#include "cpu/zero_copy_transfers.h"

#include "base/log.h"

namespace tutti::cpu {

ZeroCopyTransfers::ZeroCopyTransfers(ZeroCopyReader& reader, std::span<Offer> offers, std::size_t bufferedBytes)
    : reader_(reader),
      offers_(offers),
      rank_(reader.member.rank),
      leastBytes_(std::max(kLeastZeroCopyBytes, bufferedBytes + 1)),
      peers_(reader.ranks()) {}

std::optional<Progress> ZeroCopyTransfers::sendLarge(const Call& call) {
  const Layout& layout = reader_.member.layout;
  const int receiver = call.shape.peer;
  Peer& peer = peers_[receiver];
  Offer& offer = offerOf(rank_, receiver);
  if (std::exchange(peer.sendNumber, call.number) != call.number) {
    const std::span input(call.input, call.shape.bytes);
    peer.sent = reader_.ipcCache.exportBuffer(input, !layout.sameProcess(rank_, receiver));
    if (!peer.sent) return std::nullopt;
    offer.shape = call.shape.signature();
    offer.input = *peer.sent;
    offer.open.store(true, std::memory_order_release);
    reader_.member.doorbells[receiver].notify();
    if (log::enabled(log::Topic::P2p)) {
      log::info(log::Topic::P2p,
                text("transfer {}, {}, is zero-copy on rank {}", call.number, describe(call.shape), rank_));
    }
    return Progress::Moved;
  }
  if (!peer.sent) return std::nullopt;
  if (offer.open.load(std::memory_order_acquire)) return Progress::Blocked;
  peer.sent.reset();
  return Progress::Done;
}

Progress ZeroCopyTransfers::receive(const Call& call) {
  const int sender = call.shape.peer;
  Offer& offer = offerOf(sender, rank_);
  if (offer.shape != call.shape.signature()) throw mismatch(call.number, rank_, call.shape, sender, offer.shape);
  std::size_t& done = peers_[sender].receivedBytes;
  const std::size_t bytes = std::min(kMiB, call.shape.bytes - done);
  const std::byte* input = reader_.addressOf(sender, offer.input);
  if (!reader_.copy(input + done, call.output + done, bytes, reader_.bypassesCache(call.shape))) {
    return Progress::Blocked;
  }
  if ((done += bytes) < call.shape.bytes) return Progress::Moved;
  done = 0;
  offer.open.store(false, std::memory_order_release);
  reader_.member.doorbells[sender].notify();
  return Progress::Done;
}

void ZeroCopyTransfers::abandon() {
  for (Peer& peer : peers_) {
    if (peer.sent) reader_.withdraw();
    peer.sent.reset();
  }
}

}  // namespace tutti::cpu
