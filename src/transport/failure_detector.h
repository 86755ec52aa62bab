// Tells a peer that is slow from one whose connection will never carry anything again.
#pragma once

#include "net/connection_manager.h"
#include "plan/layout.h"
#include "transport/control_callbacks.h"

namespace tutti::cluster {

// For the last data of a rank that has gone, which may trail the news.
inline constexpr Duration kGraceForData = std::chrono::milliseconds(300);

struct ConnectionState {
  bool mayStillBring = false;  // What the peer sent before it left.
  bool wasRefused = false;
  bool hasEnded = false;
  bool isCutOff = false;
};

// The peer may just have left, which the news will say. Fails if the call failed for any other reason.
bool wasRefused(const net::Connected& call, const Layout& layout);

class FailureDetector {
 public:
  void clear() { since_ = Clock::time_point::max(); }
  // Call it while nothing moves. Fails once nothing ever will.
  void review(const ControlCallbacks& controlCallbacks, const Layout& layout, int peer, ConnectionState line);

 private:
  Clock::time_point since_ = Clock::time_point::max();
};

}  // namespace tutti::cluster
