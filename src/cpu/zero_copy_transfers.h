// Sends that the receiver copies straight from the sender's buffer. The sender alone decides: it makes an offer
// instead of using the link, and waits until that is taken.
#pragma once

#include <vector>

#include "cpu/zero_copy_reader.h"

namespace tutti::cpu {

class ZeroCopyTransfers {
 public:
  struct alignas(kFalseSharingBytes) Offer {
    std::atomic<bool> open;
    Shape shape;
    share::ExportedBuffer input;
  };

  // `offers` is by sender, then receiver. A send of up to `bufferedBytes` returns without its receiver, and so
  // stays on the link.
  ZeroCopyTransfers(ZeroCopyReader& reader, std::span<Offer> offers, std::size_t bufferedBytes);

  // Nothing if the call has to go through the link.
  std::optional<Progress> send(const Call& call) {
    return call.shape.bytes >= leastBytes_ ? sendLarge(call) : std::nullopt;
  }
  // Whatever is in the link by then was sent before the offer.
  bool hasOfferFrom(int peer) const { return offerOf(peer, rank_).open.load(std::memory_order_acquire); }
  Progress receive(const Call& call);
  void abandon();

 private:
  struct Peer {
    std::uint64_t sendNumber = 0;
    std::optional<share::ExportedBuffer> sent;
    std::size_t receivedBytes = 0;
  };

  Offer& offerOf(int sender, int receiver) const { return offers_[sender * peers_.size() + receiver]; }
  std::optional<Progress> sendLarge(const Call& call);

  ZeroCopyReader& reader_;
  std::span<Offer> offers_;
  int rank_;
  std::size_t leastBytes_;
  std::vector<Peer> peers_;
};

}  // namespace tutti::cpu
