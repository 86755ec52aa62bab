#include "net/link_timeout.h"

#include <utility>

namespace tutti::net {
namespace {

constexpr Duration kTimeToAnswer = std::chrono::milliseconds(500);
// The kernel's times are this coarse at worst.
constexpr Duration kKernelTick = std::chrono::milliseconds(10);
// The probes of a full window can be two minutes apart, so two of them may be lost with no outage.
constexpr int kLeastUnanswered = 3;

}  // namespace

SilenceTimer::Verdict SilenceTimer::observe(Clock::time_point now, Clock::time_point lastHeard, int unanswered,
                                            LinkTimeout timeout) {
  if (unanswered == 0 || (outage_ && lastHeard + kKernelTick > outage_->noticed)) outage_.reset();
  if (unanswered == 0) return Verdict::Wait;
  if (!outage_) outage_ = Outage{now};
  Outage& outage = *outage_;
  const Duration lasted = now - outage.noticed;
  if (lasted >= timeout.limit && !outage.unansweredAtTimeout) outage.unansweredAtTimeout = unanswered;
  const bool triedAgain = unanswered > outage.unansweredAtTimeout.value_or(unanswered);
  if (triedAgain && unanswered >= kLeastUnanswered && !outage.lastTry) outage.lastTry = now;
  if (outage.lastTry && now - *outage.lastTry >= kTimeToAnswer) return Verdict::GiveUp;
  const bool isDue = lasted >= timeout.reportAfter() && unanswered > 1;
  return isDue && !std::exchange(outage.reported, true) ? Verdict::Report : Verdict::Wait;
}

}  // namespace tutti::net
