#include "bootstrap/init_args.h"

#include <algorithm>

#include "base/log.h"
#include "monitor/status_snapshot.h"
#include "state/rank_locations.h"

namespace tutti {
namespace {

Clock::time_point endOf(Duration timeOrZero, Duration margin) {
  return timeOrZero == Duration::zero() ? Clock::time_point::max() : Clock::now() + timeOrZero + margin;
}

std::string withRemark(const std::string& message, std::string_view remark) {
  return remark.empty() ? message : text("{}; {}", message, remark);
}

}  // namespace

// Ranks with no parent may still be starting, which says nothing about how long a call should take.
Invitation::Limit Invitation::limit() const {
  const bool hasNewcomers = !occasion.parentRanks.empty() && std::ssize(occasion.parentRanks) < ranks;
  const bool isCall = !occasion.callOnParent.empty() && !hasNewcomers && policy.timeout != Duration::zero();
  if (isCall && (initTimeout == Duration::zero() || policy.timeout < initTimeout))
    return {policy.timeout, "TUTTI_TIMEOUT"};
  return {initTimeout, "TUTTI_INIT_TIMEOUT"};
}

Clock::time_point Invitation::deadlineFromNow(Duration margin) const { return endOf(limit().time, margin); }

int Invitation::knownAs(int newRank) const {
  return static_cast<std::size_t>(newRank) < occasion.parentRanks.size() ? occasion.parentRanks[newRank] : newRank;
}

std::string Invitation::nameAsKnown(std::vector<int> newRanks) const {
  for (int& number : newRanks) number = knownAs(number);
  return nameRanks(newRanks);
}

Error Invitation::overdue(std::string_view what, std::string_view remark) const {
  const std::string where = occasion.callOnParent.empty() ? "" : " to " + occasion.callOnParent;
  const auto [time, setting] = limit();
  const std::string message = text("{}{} within {} s ({})", what, where, Seconds(time).count(), setting);
  return {Status::RemoteError, withRemark(withRankLocations(message, occasion.parentPlaces), remark)};
}

Error Invitation::absenceOf(const std::vector<int>& absent, std::string_view remark) const {
  return overdue(nameAsKnown(absent) + " did not come", remark);
}

StallReport::StallReport(const Invitation& invitation, Duration margin)
    : invitation_(invitation), dueAt_(endOf(invitation.policy.report, margin)) {}

void StallReport::print(std::string_view awaited, std::string_view remark) {
  callOff();
  const Occasion& occasion = invitation_.occasion;
  const int ranks = std::max<int>(invitation_.ranks, std::ssize(occasion.parentPlaces));
  const std::string message = describeWait(invitation_.knownAs(invitation_.rank), ranks, Clock::now() - start_, awaited,
                                           occasion.callOnParent.empty() ? "Init" : occasion.callOnParent);
  log::alert(withRemark(withRankLocations(message, occasion.parentPlaces), remark));
}

}  // namespace tutti
