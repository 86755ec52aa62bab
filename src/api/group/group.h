// A thread's open group: what has been put off until the outermost ncclGroupEnd.
#pragma once

#include <functional>
#include <vector>

#include "api/boundary.h"
#include "api/group/call_order.h"
#include "api/group/host_streams.h"
#include "comm/handles.h"
#include "comm/progress.h"

namespace tutti::api {

// Work that may wait for other ranks and is not a transfer of data: creation, splitting, teardown.
struct AsyncJob {
  enum class Mode { Blocking, Background, Teardown };

  ncclComm_t subject;  // A communicator's chores run in order; those of different ones run together.
  Mode mode;
  std::function<void()> run;
  std::function<void()> undo = [] {};  // If the chore was dropped, or was blocking and failed.
};

// A chore that blocks or not as the communicator is configured to. The communicator outlives `run`.
AsyncJob asyncJobOn(
    ncclComm_t subject, const Config& config, std::function<void()> run, std::function<void()> undo = [] {});

class Group {
 public:
  static Group& current();
  static bool isOpen() { return depth != 0; }
  static void start() { ++depth; }
  static Status end();
  // Ends a group that is known to be spoiled.
  static void cancel() noexcept;
  // Ends the group and gives its estimated time, without running it.
  static double simulateEnd();

  void add(ncclComm_t handle, const Communicator& communicator, const Call& call);
  // Outside a group the chore starts at once.
  static Status submit(AsyncJob job);
  // Makes the open group fail, if there is one.
  static void markFailed(ncclResult_t result) noexcept;

 private:
  struct Batch {
    ncclComm_t handle = nullptr;
    CallOrder calls;
  };

  static bool leave();
  std::span<Batch> batches() { return std::span(batches_).first(batchCount_); }
  Batch& batchOf(ncclComm_t handle, const Communicator& communicator);
  static bool launchAlone(Batch& batch);
  void launchCalls();
  void dropCalls();
  void reset();

  static constinit thread_local inline int depth = 0;
  static constinit thread_local inline std::uint64_t innerGroupsEnded = 0;
  static constinit thread_local inline ncclResult_t firstError = ncclSuccess;

  std::vector<Batch> batches_;  // Kept with their capacity, so that a warm group allocates nothing.
  std::size_t batchCount_ = 0;
  std::vector<AsyncJob> jobs_;
  std::vector<CommRef> refs_;
  std::vector<Submission> submissions_;
};

// For calls that a group can hold: an error is also the group's.
template <class Body>
ncclResult_t guardedInGroup(const char* function, Body&& body) {
  const ncclResult_t result = guarded(function, body);
  if (result != ncclSuccess && result != ncclInProgress) Group::markFailed(result);
  return result;
}

// Runs `body` as if it stood between ncclGroupStart and ncclGroupEnd.
template <class Body>
ncclResult_t asGroup(const char* function, Body&& body) {
  Group::start();
  const ncclResult_t result = guardedInGroup(function, body);
  if (result == ncclSuccess) return guarded(function, Group::end);
  Group::cancel();
  return result;
}

}  // namespace tutti::api
