#include "net/link_timeout.h"

#include <utility>

#include "base/timeouts.h"

namespace tutti::net {
namespace {

// The kernel's times are this coarse at worst.
constexpr Duration kKernelTick = std::chrono::milliseconds(10);
// While a receiver's buffer is full, TCP probes it as rarely as every two minutes. So two probes may be lost, far
// apart, with no outage.
constexpr int kLeastUnacked = 3;

}  // namespace

SilenceTimer::Verdict SilenceTimer::observe(Clock::time_point now, Clock::time_point lastAck, int unacked,
                                            LinkTimeout timeout) {
  if (unacked == 0 || (outage_ && lastAck + kKernelTick > outage_->noticed)) outage_.reset();
  if (unacked == 0) return Verdict::Wait;
  if (!outage_) outage_ = Outage{now};
  Outage& outage = *outage_;
  const Duration lasted = now - outage.noticed;
  if (lasted >= timeout.limit && !outage.unackedAtTimeout) outage.unackedAtTimeout = unacked;
  const bool triedAgain = unacked > outage.unackedAtTimeout.value_or(unacked);
  if (triedAgain && unacked >= kLeastUnacked && !outage.lastTry) outage.lastTry = now;
  if (outage.lastTry && now - *outage.lastTry >= timeouts::kLastProbe) return Verdict::GiveUp;
  const bool isDue = lasted >= timeout.reportAfter() && unacked > 1;
  return isDue && !std::exchange(outage.reported, true) ? Verdict::Report : Verdict::Wait;
}

}  // namespace tutti::net
