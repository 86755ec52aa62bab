// When a silent link is reported and when it is given up. Nothing here touches a socket.
#pragma once

#include <algorithm>
#include <optional>

#include "base/settings/settings.h"
#include "base/waiting.h"

namespace tutti::net {

// TUTTI_LINK_TIMEOUT, and the times derived from it. A link is silent if the peer's kernel acknowledges nothing. A
// stopped process does not cause that, since its kernel still does.
struct LinkTimeout {
  static LinkTimeout from(const Settings& settings) {
    return {std::chrono::seconds(settings.number("TUTTI_LINK_TIMEOUT"))};
  }

  Duration reportAfter() const { return std::min<Duration>(std::chrono::seconds(15), Duration(limit) / 2); }
  // Linux ends a connection after 15 unacknowledged retransmissions or probes. These two space them out so that it does
  // not happen before the timeout.
  std::chrono::seconds keepaliveInterval() const { return (limit + std::chrono::seconds(11)) / 12; }
  std::chrono::seconds longestBackoff() const { return (limit + std::chrono::seconds(5)) / 6; }
  // By then TCP has tried again after any outage within the limit, even if the kernel cannot bound its back-off.
  Duration longestRecovery() const { return 2 * limit + std::chrono::seconds(5); }

  std::chrono::seconds limit{};
};

// TCP backs off, so a connection can stay silent long after its link has healed, and silence alone proves nothing. A
// link is lost only if a packet that was sent after the timeout is not acknowledged either.
class SilenceTimer {
 public:
  enum class Verdict { Wait, Report, GiveUp };

  // `unacked` counts the retransmissions and probes since the last acknowledgement. Gives Report once per outage.
  Verdict observe(Clock::time_point now, Clock::time_point lastAck, int unacked, LinkTimeout timeout);

 private:
  struct Outage {
    Clock::time_point noticed;
    bool reported = false;
    std::optional<int> unackedAtTimeout{};
    std::optional<Clock::time_point> lastTry{};
  };

  std::optional<Outage> outage_;
};

}  // namespace tutti::net
