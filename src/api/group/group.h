// A thread's open group: what has been put off until the outermost ncclGroupEnd.
#pragma once

#include <functional>
#include <vector>

#include "api/boundary.h"
#include "api/group/call_order.h"
#include "api/group/host_streams.h"
#include "comm/handles.h"
#include "comm/progress.h"
#include "comm/requests/requests.h"

namespace tutti::api {

// As NCCL's ncclAsyncJob: work that may wait for other ranks and moves no data, such as creation, splitting or
// teardown. One thread may hold several ranks that wait for each other, so a group runs each communicator's jobs on its
// own thread.
struct AsyncJob {
  enum class Mode { Blocking, Background, Teardown };

  ncclComm_t comm;  // The jobs of one communicator run in order.
  Mode mode;
  std::function<void()> run;
  std::function<void()> undo = [] {};  // If the job was dropped, or was blocking and failed.
};

// A job that blocks or not as the communicator is configured to. The communicator outlives `run`.
AsyncJob asyncJobOn(
    ncclComm_t comm, const Config& config, std::function<void()> run, std::function<void()> undo = [] {});

class Group {
 public:
  static Group& current();
  static bool isOpen() { return depth != 0; }
  static void start() { ++depth; }
  static Status end();
  // Gives null if the group is empty.
  static RequestPtr endAsRequest();
  // Ends a group that is known to have failed.
  static void cancel() noexcept;
  // Ends the group and gives its estimated time, without running it.
  static double simulateEnd();

  void add(ncclComm_t handle, const Communicator& communicator, const Call& call);
  // For what must be on a stream just ahead of the group's calls.
  void runBeforeLaunch(std::function<void()> step) { beforeLaunch_.push_back(std::move(step)); }
  // Outside a group the job starts at once.
  static Status submit(AsyncJob job);
  // Makes the open group fail, if there is one.
  static void markFailed(ncclResult_t result) noexcept;
  // Runs the program's code from inside a call, with a group of its own, since this thread's may be open or running.
  static void runNested(const std::function<void()>& body);

 private:
  struct CommCalls {
    ncclComm_t handle = nullptr;
    CallOrder calls;
  };

  // Closes one level, and returns whether that was the outermost. Throws if the group has failed.
  static bool leave();
  std::span<CommCalls> comms() { return std::span(comms_).first(commCount_); }
  CommCalls& callsOf(ncclComm_t handle, const Communicator& communicator);
  static bool launchAlone(CommCalls& entry);
  void launchCalls();
  void dropCalls();
  void reset();

  static constinit thread_local inline int depth = 0;
  static constinit thread_local inline std::uint64_t innerGroupsEnded = 0;
  static constinit thread_local inline ncclResult_t firstError = ncclSuccess;

  std::vector<CommCalls> comms_;  // Kept with their capacity, so that a warm group allocates nothing.
  std::size_t commCount_ = 0;
  std::vector<AsyncJob> jobs_;
  std::vector<std::function<void()>> beforeLaunch_;
  std::vector<CommRef> refs_;
  std::vector<Submission> submissions_;
  std::string firstErrorMessage_;
};

// A stream's thread would use the executor beside the requests.
inline void refuseStreamsBesideRequests(const CommRef& use) {
  if (use.foundRequests())
    fail(Status::InvalidUsage, "the communicator has unfinished requests, so it takes no calls on a stream");
}

// For calls that a group can hold: an error is also the group's.
template <class Body>
ncclResult_t guardedInGroup(const char* function, Body&& body, LibraryScope::Deferral deferral = LibraryScope::AtOnce) {
  const ncclResult_t result = guarded(function, body, deferral);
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
