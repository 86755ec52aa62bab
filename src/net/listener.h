// A process's listener. One thread takes callers, has them prove a secret, and hands each to the room that it names.
// The listener is open only while it has rooms.
#pragma once

#include <functional>
#include <memory>

#include "net/frame_socket.h"
#include "net/secret.h"

namespace tutti::net {

class Service {
 public:
  // They run on the door's thread and must not block. `admit` gets the caller's first frame. `onFault` runs
  // again and again once callers have been kept out for a while.
  struct Hooks {
    std::function<void(FrameSocket, Frame)> admit;
    std::function<void(const Error&)> onFault = [](const Error&) {};
  };

  // Without a `fixed` contact it takes any port that the settings allow. Nothing calls the hooks once it is destroyed.
  Service(const Settings& settings, const AddressList& fixed, const Secret& secret, std::uint64_t number, Hooks hooks);
  // At the same door, and with the same secret.
  Service(const Service& neighbour, std::uint64_t number, Hooks hooks);
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;
  ~Service();

  const AddressList& addressList() const;

 private:
  class Listener;

  Secret secret_;
  std::uint64_t secretLabel_;
  std::uint64_t number_;
  Hooks hooks_;
  std::shared_ptr<Listener> listener_;
};

}  // namespace tutti::net
