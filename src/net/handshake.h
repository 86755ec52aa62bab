// How a TCP connection starts:
//
//   listener -> client   a Greeting, in the clear, so that a client of another version can say what is wrong
//   both ways            the TLS handshake, in which both ends prove that they have the pre-shared key
//   listener -> client   a Welcome
//
// The client names its key by a KeyIdentity. The secret's label picks the job, since one listener serves all the jobs
// of its process. The service is a number that only one process has. It is needed because hosts can share an address,
// as they do docker0's, so a client may reach the wrong process of its own job.
//
// Invariant: until a client has proved the key, only OpenSSL reads what it sends.
#pragma once

#include "net/socket.h"

namespace tutti::net {

// Raise it with any change to what ranks send each other or keep in shared memory.
inline constexpr std::uint32_t kProtocol = 12;

// Its layout is the same in every version.
struct Greeting {
  static constexpr std::uint32_t kMagic = 0x74747574;

  std::uint32_t magic = kMagic;
  std::uint32_t protocol = kProtocol;
  std::array<std::uint64_t, 2> unused{};
};

// A client's handshake ends before the listener's, which may yet drop it. This says that it has not.
struct Welcome {
  std::uint8_t unused = 0;
};

// Reads one message of a fixed size from a non-blocking socket, and nothing beyond it.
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
