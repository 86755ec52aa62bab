// How the two ends of a new connection prove that they know a secret. Every message has a fixed size, and the listener
// signs nothing until the caller has proved itself. Hosts can share an address, as they do docker0's, so a caller may
// reach the wrong process of its own job. It therefore also names the room that it wants, which only one process has.
#pragma once

#include <optional>

#include "net/secret.h"
#include "net/socket.h"

namespace tutti::net {

// Raise it with any change to what ranks send each other or keep in shared memory.
inline constexpr std::uint32_t kProtocol = 8;

using Nonce = std::array<std::uint64_t, 2>;

// The listener speaks first. The first two fields are the same in every version.
struct Challenge {
  static constexpr std::uint32_t kMagic = 0x74747574;
  static Challenge fresh();

  std::uint32_t magic;
  std::uint32_t protocol;
  Nonce nonce;
};

struct Response {
  static Response to(const Challenge& challenge, const Secret& secret, std::uint64_t service);
  bool proves(const Challenge& challenge, const Secret& secret) const;
  // What the listener sends back. It sends zeros to refuse.
  Signature confirmation(const Challenge& challenge, const Secret& secret, bool hasRoom) const;

  std::uint64_t secretLabel;
  std::uint64_t service;
  Nonce nonce;
  Signature signature;
};

// Gathers one such message, and reads nothing beyond it.
template <class Message>
class FixedSizeReader {
 public:
  const Message* readFrom(Socket& socket) {
    auto* const bytes = reinterpret_cast<std::byte*>(&message_);
    if (filled_ < sizeof message_) filled_ += socket.read(bytes + filled_, sizeof message_ - filled_);
    return filled_ == sizeof message_ ? &message_ : nullptr;
  }

 private:
  Message message_{};
  std::size_t filled_ = 0;
};

}  // namespace tutti::net
