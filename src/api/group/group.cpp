#include "api/group/group.h"

#include <pthread.h>

#include <algorithm>
#include <map>

#include "base/log.h"
#include "base/scope_exit.h"
#include "plan/cost.h"

namespace tutti::api {
namespace {

constinit thread_local Group* threadGroup = nullptr;

std::optional<Error> runInOrder(const std::vector<AsyncJob>& jobs) {
  std::optional<Error> failure;
  for (const AsyncJob& job : jobs) {
    try {
      job.run();
    } catch (...) {
      if (!failure) failure = currentError();
      if (job.mode == AsyncJob::Mode::Blocking) job.undo();
    }
  }
  return failure;
}

Status runAsyncJobs(std::vector<AsyncJob> jobs) {
  std::map<ncclComm_t, std::vector<AsyncJob>> background;
  std::map<ncclComm_t, std::vector<AsyncJob>> awaited;
  for (AsyncJob& job : jobs) {
    (job.mode == AsyncJob::Mode::Background ? background : awaited)[job.comm].push_back(std::move(job));
  }
  for (auto& [comm, sequence] : background) {
    CommRef(comm)->startInBackground([own = std::move(sequence)] {
      std::optional<Error> failure = runInOrder(own);
      if (failure) log::warn(failure->what());
      return failure;
    });
  }

  std::vector<std::optional<Error>> failures(awaited.size());
  {
    std::vector<std::jthread> threads;
    for (const auto& entry : awaited) {
      const auto run = [&entry, &failure = failures[threads.size()]](const std::stop_token&) {
        failure = runInOrder(entry.second);
      };
      if (threads.size() + 1 < awaited.size()) {
        threads.push_back(startThread("tutti-group", run));
        continue;
      }
      try {
        run({});
      } catch (...) {  // This thread has been cancelled, and the others must end before it can.
        for (const auto& [comm, sequence] : awaited) {
          for (const AsyncJob& job : sequence) job.undo();
        }
        throw;
      }
    }
  }
  for (const std::optional<Error>& failure : failures) {
    if (failure) throw Error(*failure);
  }
  return background.empty() ? Status::Success : Status::InProgress;
}

}  // namespace

AsyncJob asyncJobOn(ncclComm_t comm, const Config& config, std::function<void()> run, std::function<void()> undo) {
  if (!config.blocking) return {comm, AsyncJob::Mode::Background, std::move(run), std::move(undo)};
  const auto runHoldingRef = [comm, run = std::move(run)] {
    const CommRef ref(comm);
    run();
  };
  return {comm, AsyncJob::Mode::Blocking, runHoldingRef, std::move(undo)};
}

// A thread_local object would be gone before the main thread's static destructors, which may still open groups.
Group& Group::current() {
  if (threadGroup != nullptr) return *threadGroup;
  static const pthread_key_t kOwner = [] {
    pthread_key_t key{};
    pthread_key_create(&key, [](void*) { const std::unique_ptr<Group> ended(std::exchange(threadGroup, nullptr)); });
    return key;
  }();
  threadGroup = std::make_unique<Group>().release();
  pthread_setspecific(kOwner, threadGroup);
  return *threadGroup;
}

inline Group::CommCalls& Group::callsOf(ncclComm_t handle, const Communicator& communicator) {
  for (std::size_t index = commCount_; index-- > 0;) {
    if (comms_[index].handle == handle) return comms_[index];
  }
  if (commCount_ == comms_.size()) comms_.emplace_back();
  comms_[commCount_].handle = handle;
  comms_[commCount_].calls.start(communicator.rank(), communicator.ranks());
  return comms_[commCount_++];
}

void Group::add(ncclComm_t handle, const Communicator& communicator, const Call& call) {
  callsOf(handle, communicator).calls.add(call, depth > 1 ? innerGroupsEnded + 1 : 0);
}

Status Group::submit(AsyncJob job) {
  if (!isOpen()) return runAsyncJobs({std::move(job)});
  std::vector<AsyncJob>& jobs = current().jobs_;
  const auto isOpposite = [&](const AsyncJob& other) {
    return other.mode != job.mode && other.mode != AsyncJob::Mode::Teardown && job.mode != AsyncJob::Mode::Teardown;
  };
  const bool mixed = std::any_of(jobs.begin(), jobs.end(), isOpposite);
  jobs.push_back(std::move(job));
  if (mixed) fail(Status::InvalidArgument, "a group cannot mix blocking and nonblocking communicators");
  return Status::Success;
}

void Group::markFailed(ncclResult_t result) noexcept {
  if (!isOpen() || firstError != ncclSuccess) return;
  firstError = result;
  try {
    current().firstErrorMessage_ = CallError::message();
  } catch (const std::bad_alloc&) {  // The group still fails, with the right code.
  }
}

bool Group::leave() {
  if (!isOpen()) fail(Status::InvalidUsage, "this thread has no open group");
  if (--depth > 0) {
    ++innerGroupsEnded;
    return false;
  }
  if (firstError == ncclSuccess) return true;
  current().reset();
  throw Error(static_cast<Status>(std::exchange(firstError, ncclSuccess)),
              text("the group was dropped after this error: {}", current().firstErrorMessage_));
}

void Group::cancel() noexcept {
  if (--depth > 0) return;
  firstError = ncclSuccess;
  if (threadGroup != nullptr) threadGroup->reset();
}

Status Group::end() {
  if (!leave()) return Status::Success;
  Group& group = current();
  try {
    for (const auto& step : group.beforeLaunch_) step();
    if (group.commCount_ != 1 || !launchAlone(group.comms_[0])) group.launchCalls();
  } catch (...) {
    group.reset();
    throw;
  }
  if (group.jobs_.empty()) {
    group.dropCalls();
    return Status::Success;
  }
  LibraryScope::deferCancellation();
  std::vector<AsyncJob> jobs = std::exchange(group.jobs_, {});
  group.reset();
  return runAsyncJobs(std::move(jobs));
}

RequestPtr Group::endAsRequest() {
  if (!leave()) fail(Status::InvalidUsage, "only the outermost group can end as a request");
  Group& group = current();
  const ScopeExit resetAfterwards([&] { group.reset(); });
  if (!group.jobs_.empty() || !group.beforeLaunch_.empty() || group.commCount_ > 1)
    fail(Status::InvalidUsage, "a group that ends as a request may hold only data calls, all on one communicator");
  if (group.commCount_ == 0) return nullptr;
  return startCalls(CommRef(group.comms_[0].handle, CommRef::kCall), group.comms_[0].calls.finish());
}

void Group::runNested(const std::function<void()>& body) {
  const ScopeExit restore([outer = std::exchange(threadGroup, nullptr), outerDepth = std::exchange(depth, 0),
                           outerError = std::exchange(firstError, ncclSuccess)] {
    const std::unique_ptr<Group> nested(std::exchange(threadGroup, outer));
    depth = outerDepth;
    firstError = outerError;
  });
  body();
}

double Group::simulateEnd() {
  if (!leave()) return 0;
  Group& group = current();
  const std::vector<CommCalls> simulated(group.comms().begin(), group.comms().end());
  group.reset();
  double slowest = 0;
  for (const CommCalls& entry : simulated) {
    const CommRef ref(entry.handle);
    double microseconds = 0;
    entry.calls.forEach([&](const Call& call) {
      microseconds += call.shape.zeroCounts != 0 ? 0 : estimateMicroseconds(call.shape, ref->resources().layout());
    });
    slowest = std::max(slowest, microseconds);
  }
  return slowest;
}

// The fast path for a group with the calls of one rank. Returns false if that rank needs the general one.
bool Group::launchAlone(CommCalls& entry) {
  const CommRef ref(entry.handle, CommRef::kCall);
  if (ref->device().hostRuntime() != nullptr) return false;
  if (ref.foundRequests()) {
    runAsRequest(ref, entry.calls.finish());
    return true;
  }
  Submission submission = prepare(ref->resources(), entry.calls.finish());
  runSubmissions({&submission, 1});
  return true;
}

void Group::launchCalls() {
  LibraryScope::deferCancellation();
  std::vector<RankCalls> streamed;
  std::vector<std::pair<std::size_t, std::span<Call>>> besideRequests;  // By position in refs_.
  for (CommCalls& entry : comms()) {
    const CommRef& ref = refs_.emplace_back(entry.handle, CommRef::kCall);
    const std::span<Call> calls = entry.calls.finish();
    if (ref->device().hostRuntime() != nullptr) {
      refuseStreamsBesideRequests(ref);
      streamed.push_back({entry.handle, std::vector(calls.begin(), calls.end())});
    } else if (ref.foundRequests()) {
      ref->resources().checkHealth();
      besideRequests.emplace_back(refs_.size() - 1, calls);
    } else {
      submissions_.push_back(prepare(ref->resources(), calls));
    }
  }
  // Whatever fails, the requests that have started must end before the program gets its buffers back.
  std::vector<RequestPtr> requests;
  requests.reserve(besideRequests.size());
  std::optional<Error> failure;
  try {
    for (const auto& [position, calls] : besideRequests) requests.push_back(startCalls(refs_[position], calls));
    if (!streamed.empty()) enqueueOnHostStreams(std::move(streamed));
    runSubmissions(submissions_);
  } catch (...) {
    failure = currentError();
  }
  for (std::size_t index = 0; index < requests.size(); ++index) {
    const std::optional<Error> own = finishBlockingCall(refs_[besideRequests[index].first], std::move(requests[index]));
    if (!failure) failure = own;
  }
  if (failure) throw Error(*failure);
}

inline void Group::dropCalls() {
  beforeLaunch_.clear();
  submissions_.clear();
  refs_.clear();
  for (CommCalls& entry : comms()) entry.calls.clear();
  commCount_ = 0;
}

void Group::reset() {
  LibraryScope::deferCancellation();
  dropCalls();
  // An abort must happen even if its group does not.
  for (const AsyncJob& job : std::exchange(jobs_, {})) {
    if (job.mode == AsyncJob::Mode::Teardown) runInOrder({job});
    job.undo();
  }
}

}  // namespace tutti::api

using tutti::api::Group;
using tutti::api::guarded;

TUTTI_API(ncclGroupStart, void) {
  Group::start();
  return ncclSuccess;
}

TUTTI_API(ncclGroupEnd, void) { return guarded(__func__, Group::end, tutti::LibraryScope::OnDemand); }

TUTTI_API(ncclGroupSimulateEnd, ncclSimInfo_t* simInfo) {
  return guarded(__func__, [&] {
    const double microseconds = Group::simulateEnd();
    if (simInfo == nullptr) return;
    if (simInfo->magic != ncclSimInfo_t(NCCL_SIM_INFO_INITIALIZER).magic || simInfo->size < sizeof *simInfo) {
      tutti::fail(tutti::Status::InvalidArgument, "simInfo was not set up with NCCL_SIM_INFO_INITIALIZER");
    }
    simInfo->estimatedTime = static_cast<float>(microseconds);
  });
}
