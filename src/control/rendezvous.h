// How ranks find each other. The first to come listens on a socket that the id names. Once all have come it hands
// them one piece of shared memory, and the sockets close.
#pragma once

#include <functional>

#include "control/commons.h"
#include "control/job_id.h"

namespace tutti {

struct Invitation {
  JobId id;
  int rank;
  int ranks;
  Duration timeout;  // Zero for none.
  const std::atomic<bool>& cancelled;
  Interruption checkStillPossible;  // Throws if a rank is known never to come.

  Clock::time_point deadlineFromNow(Duration margin = {}) const {
    return timeout == Duration::zero() ? Clock::time_point::max() : Clock::now() + timeout + margin;
  }
  Error absenceOf(const std::vector<int>& absent) const;

  void checkNotCancelled() const {
    if (cancelled) fail(Status::RemoteError, "rank {} aborted while the communicator was being made", rank);
  }
};

using SizeForExecutors = std::function<std::size_t(const Layout&)>;

// If `locate` throws, this rank still shows up, so that the others fail with its reason instead of waiting.
Commons meet(const Invitation& invitation, const std::function<Place()>& locate, const SizeForExecutors& executorBytes);

}  // namespace tutti
