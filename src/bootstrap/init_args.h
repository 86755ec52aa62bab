// What a rank brings to the making of a communicator, and how it waits for the others.
#pragma once

#include <optional>

#include "base/settings/network.h"
#include "bootstrap/job_id.h"
#include "state/rank_control.h"
#include "state/stall_policy.h"

namespace tutti {

struct ParentContext {
  Interruption checkNotCancelled;
  Interruption checkStillPossible = [] {};  // Throws if a rank is known never to come.
  std::string callOnParent{};               // Empty if there is no parent.
  std::vector<int> parentRanks{};           // Of the ranks that it provides. Programs know them by these numbers.
  std::span<const PeerInfo> parentPeers{};
};

struct InitArgs {
  struct Limit {
    Duration time;  // Zero for none.
    const char* setting;
  };

  Limit limit() const;
  Clock::time_point deadlineFromNow(Duration margin = {}) const;
  int knownAs(int newRank) const;
  // That `what` did not happen before the deadline.
  Error overdue(std::string_view what, std::string_view remark = {}) const;
  Error absenceOf(const std::vector<int>& absent, std::string_view remark = {}) const;
  std::string nameAsKnown(std::vector<int> newRanks) const;

  JobId id;
  std::vector<JobId> relays;  // The bootstrap roots between this rank and the one of `id`, nearest first.
  int rank;
  int ranks;
  Duration initTimeout;
  StallPolicy policy;
  ParentContext parentContext;
  std::optional<Error> deferredError;  // Why ranks on other hosts cannot come.
  int launcherRank = -1;               // These two are as in a PeerInfo.
  bool inSubgroup = false;
  Network network = Network::Any;
};

// The stall report of one wait, for as long as there is no control thread to make it.
class StallReport {
 public:
  explicit StallReport(const InitArgs& initArgs, Duration margin = {});

  bool isDue() const { return Clock::now() > dueAt_; }
  void print(std::string_view awaited, std::string_view remark = {});
  void callOff() { dueAt_ = Clock::time_point::max(); }

 private:
  const InitArgs& initArgs_;
  Clock::time_point start_ = Clock::now();
  Clock::time_point dueAt_;
};

}  // namespace tutti
