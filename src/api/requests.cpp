// Starting a host call without waiting for it, and the thread that keeps it going while the program does other things.
#include <pthread.h>
#include <tutti.h>

#include <algorithm>
#include <map>

#include "api/arguments.h"
#include "api/group/group.h"
#include "base/immortal.h"
#include "base/log.h"
#include "comm/started_calls.h"

namespace tutti::api {
namespace {

// A request takes its desk's lock several times, and seldom finds it held. This costs half of what a mutex does.
class EagerLock {
 public:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }  // NOLINT(readability-identifier-naming)
  void lock() {
    while (!try_lock()) yieldOrNap();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

// The started calls of one handle. Like the handle it is never freed.
struct RequestQueue {
  bool advance(Duration stalled = {}, StartedCalls::Scope scope = StartedCalls::Scope::All) {
    const bool moved = !calls.empty() && calls.advance(**use, stalled, scope);
    releaseIfIdle();
    return moved;
  }

  void releaseIfIdle() {
    if (calls.empty() && waiters == 0) use.reset();
  }

  RequestQueue* older = nullptr;
  EagerLock mutex;             // Guards the rest.
  std::optional<CommRef> use;  // Keeps other calls off the executor, and the communicator alive.
  StartedCalls calls;
  int waiters = 0;
  bool attended = false;  // By the program, since the progress thread last looked.
};

// Takes over the desks that the program has left alone for a moment. Handing every call to it would cost more than
// most calls do.
class ProgressThread {
 public:
  ProgressThread() {
    pthread_atfork(nullptr, nullptr, [] { immortal<ProgressThread>().state_ = State::Absent; });
  }

  RequestQueue& requestQueueOf(ncclComm_t handle) {
    static constinit thread_local std::pair<ncclComm_t, RequestQueue*> latest;
    if (latest.second != nullptr && latest.first == handle) return *latest.second;
    static_cast<void>(CommRef(handle));
    const std::lock_guard lock(mutex_);
    const auto [entry, isNew] = requestQueues_.try_emplace(handle);
    if (isNew) {
      entry->second.older = newest_;
      newest_ = &entry->second;
    }
    latest = {handle, &entry->second};
    return entry->second;
  }

  // Call with the desk locked, before adding to it.
  void alert() {
    if (state_ == State::Awake) return;
    const std::lock_guard lock(mutex_);
    if (state_ == State::Absent) startThread("tutti-requests", [this](const std::stop_token&) { run(); }).detach();
    state_ = State::Awake;
    state_.notify_one();
  }

 private:
  enum class State { Absent, Awake, Asleep };

  static constexpr Duration kInterval = std::chrono::milliseconds(2);
  static constexpr Duration kPatience = std::chrono::microseconds(200);  // For a peer's answer to what has moved.

  struct Round {
    bool needed = false;
    bool moved = false;
  };

  [[noreturn]] void run() {
    for (;;) {
      std::this_thread::sleep_for(kInterval);
      Round round = makeRound(true);
      for (Clock::time_point end; round.moved || Clock::now() < end; round = makeRound(false)) {
        if (round.moved) end = Clock::now() + kPatience;
        if (!round.moved) yieldOrNap();
      }
      if (round.needed) continue;
      state_ = State::Asleep;
      if (makeRound(false).needed) state_ = State::Awake;
      state_.wait(State::Asleep);
    }
  }

  Round makeRound(bool afterInterval) const {
    Round round;
    for (RequestQueue* requestQueue = newest_; requestQueue != nullptr; requestQueue = requestQueue->older) {
      const std::unique_lock lock(requestQueue->mutex, std::try_to_lock);
      const bool attended = !lock || requestQueue->attended || requestQueue->waiters > 0;
      if (!attended) round.moved |= requestQueue->advance();
      if (lock && afterInterval) requestQueue->attended = false;
      round.needed |= attended || !requestQueue->calls.empty();
    }
    return round;
  }

  std::mutex mutex_;
  std::map<ncclComm_t, RequestQueue> requestQueues_;
  std::atomic<RequestQueue*> newest_ = nullptr;
  std::atomic<State> state_ = State::Absent;
};

}  // namespace
}  // namespace tutti::api

struct tuttiRequest {  // NOLINT(readability-identifier-naming): tutti.h names it.
  tuttiRequest(const tutti::Call& call, tutti::api::RequestQueue& itsRequestQueue)
      : started(call), requestQueue(itsRequestQueue) {}

  tutti::StartedCall started;
  tutti::api::RequestQueue& requestQueue;
  bool settled = false;  // Its owner has seen it done while holding the desk.
};

namespace tutti::api {
namespace {

bool isDone(const tuttiRequest* request) {
  return request != nullptr && request->started.done.load(std::memory_order_acquire);
}

Call checkedStart(const tuttiCall_t& wanted, const Communicator& communicator) {
  if (communicator.device().isGpu()) fail(Status::InvalidUsage, "a GPU rank has streams, and takes no requests");
  const std::optional<Arguments> arguments = argumentsOf(wanted, nullptr);
  Call call = arguments ? checkedCall(*arguments, communicator) : Call{.shape = {0, Collective::AllReduce}};
  if (call.shape.isTransfer()) return call;
  if (arguments && arguments->count == 0) {
    call.shape = {.bytes = 0, .collective = Collective::Local, .zeroCounts = 1};
  } else if (communicator.ranks() == 1) {
    call.shape.collective = Collective::Local;
    if (call.shape.op != ReduceOp::PreMulSum) call.shape = {call.shape.bytes, Collective::Local};
  }
  communicator.resources().carryZeroCounts({&call, 1});
  return call;
}

tuttiRequest_t startRequest(const tuttiCall_t& wanted, ncclComm_t handle) {
  if (Group::isOpen()) fail(Status::InvalidUsage, "a request cannot be part of a group");
  auto& progressThread = immortal<ProgressThread>();
  RequestQueue& requestQueue = progressThread.requestQueueOf(handle);
  const std::lock_guard lock(requestQueue.mutex);
  const std::unique_ptr<RequestQueue, void (*)(RequestQueue*)> tidyAfterwards(
      &requestQueue, [](RequestQueue* self) { self->releaseIfIdle(); });
  if (!requestQueue.use) requestQueue.use.emplace(handle, CommRef::kCall);
  Communicator& communicator = **requestQueue.use;
  communicator.resources().checkHealth();
  if (communicator.device().hostRuntime() != nullptr && communicator.backlog().pending()) {
    fail(Status::InvalidUsage, "the communicator has calls on a stream: wait for that before starting a request");
  }
  progressThread.alert();
  auto request = std::make_unique<tuttiRequest>(checkedStart(wanted, communicator), requestQueue);
  const log::Topic topic = request->started.call.shape.isTransfer() ? log::Topic::P2p : log::Topic::Coll;
  if (log::enabled(topic)) {
    log::info(topic, text("{} started, comm {} rank {}", describe(request->started.call.shape),
                          static_cast<const void*>(&communicator), communicator.rank()));
  }
  requestQueue.calls.start(communicator, request->started);
  // A receive can seldom move yet, and looking would take a cache line from its sender. So this does not count as
  // attending, or a program that only starts calls would keep the progress thread from its receives.
  if (request->started.call.shape.collective != Collective::Recv)
    requestQueue.advance({}, StartedCalls::Scope::AllButReceives);
  request->settled = isDone(request.get());
  return request.release();
}

// This thread's stay at the desks of some requests, for which time their ranks count as waiting.
class WaitScope {
 public:
  explicit WaitScope(std::span<const tuttiRequest_t> requests) : requests_(requests) {
    requestQueues_.reserve(requests.size());
    for (tuttiRequest* request : requests) {
      if (request == nullptr || std::count(requestQueues_.begin(), requestQueues_.end(), &request->requestQueue) != 0)
        continue;
      RequestQueue& requestQueue = request->requestQueue;
      const std::lock_guard lock(requestQueue.mutex);
      if (isDone(request)) continue;
      ++requestQueue.waiters;
      requestQueues_.push_back(&requestQueue);
      ownRecord(requestQueue).thread.store(threadId(), std::memory_order_relaxed);
      ownRecord(requestQueue).inCall.store(requestQueue.calls.kinds(), std::memory_order_relaxed);
    }
  }
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;

  ~WaitScope() {
    for (RequestQueue* requestQueue : requestQueues_) {
      const std::lock_guard lock(requestQueue->mutex);
      if (--requestQueue->waiters == 0) ownRecord(*requestQueue).inCall.store(0, std::memory_order_release);
      requestQueue->attended = true;
      requestQueue->releaseIfIdle();
    }
  }

  void keepUntilOneIsDone() const {
    if (requestQueues_.empty()) return;
    const CommResources& first = (*requestQueues_[0]->use)->anyResources();
    const int rank = first.control().rank();
    Waiter waiter(first.control().doorbells, rank, first.layout().crowdingOf(rank));
    // Only the first rank's doorbell wakes this thread.
    const Duration longestNap = std::chrono::microseconds(requestQueues_.size() == 1 ? 2000 : 200);
    while (std::none_of(requests_.begin(), requests_.end(), isDone)) {
      bool moved = false;
      for (RequestQueue* requestQueue : requestQueues_) {
        const std::lock_guard lock(requestQueue->mutex);
        moved |= requestQueue->advance(waiter.waited());
      }
      if (!moved && waiter.waited() > std::chrono::seconds(1)) checkNotOnlyForItself();
      moved ? waiter.reset() : waiter.pause(longestNap);
    }
  }

 private:
  static RankRecord& ownRecord(const RequestQueue& requestQueue) {
    return (*requestQueue.use)->anyResources().control().own();
  }

  // No stall report would tell of this wait, since it is for no peer.
  void checkNotOnlyForItself() const {
    for (const tuttiRequest* request : requests_) {
      if (request == nullptr) continue;
      const Shape& shape = request->started.call.shape;
      if (isDone(request) || !shape.isTransfer() || shape.peer != (*request->requestQueue.use)->rank()) return;
    }
    Communicator& communicator = **requestQueues_[0]->use;
    communicator.anyResources().breakDown(
        {Status::InvalidUsage,
         text("rank {} waits for a transfer with itself, but has not started the other end", communicator.rank())});
  }

  std::span<const tuttiRequest_t> requests_;
  std::vector<RequestQueue*> requestQueues_;
};

// Most waits end while the data keeps moving, or within a few polls, and need no vigil.
void pollBriefly(tuttiRequest& request) {
  RequestQueue& requestQueue = request.requestQueue;
  const std::lock_guard lock(requestQueue.mutex);
  requestQueue.attended = true;
  if (!isDone(&request)) {
    const CommResources& resources = (*requestQueue.use)->anyResources();
    const int mostPolls = resources.layout().crowdingOf(resources.control().rank()) == Crowding::None ? 128 : 2;
    for (int polls = 0; polls < mostPolls && !isDone(&request);) polls = requestQueue.advance() ? 0 : polls + 1;
  }
  request.settled = isDone(&request);
}

int awaitAny(std::span<const tuttiRequest_t> requests) {
  if (std::none_of(requests.begin(), requests.end(), isDone)) WaitScope(requests).keepUntilOneIsDone();
  const auto found = std::find_if(requests.begin(), requests.end(), isDone);
  return found != requests.end() ? static_cast<int>(found - requests.begin()) : -1;
}

void retire(tuttiRequest_t& request) {
  const std::unique_ptr<tuttiRequest> owned(std::exchange(request, nullptr));
  if (!owned) return;
  // Whoever finished it may not have let go of the communicator yet.
  if (!owned->settled) const std::lock_guard lock(owned->requestQueue.mutex);
  if (owned->started.failure) throw Error(*owned->started.failure);
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

ncclResult_t tuttiStart(const tuttiCall_t* call, ncclComm_t comm, tuttiRequest_t* request) {
  return guarded(__func__, [&] {
    tuttiRequest_t& result = required(request, "request") = nullptr;
    result = startRequest(required(call, "call"), comm);
  });
}

ncclResult_t tuttiTest(tuttiRequest_t* request, int* done) {
  return guarded(__func__, [&] {
    tuttiRequest_t& tested = required(request, "request");
    required(done, "done") = 0;
    if (tested != nullptr && !isDone(tested)) {
      const std::lock_guard lock(tested->requestQueue.mutex);
      tested->requestQueue.attended = true;
      tested->requestQueue.advance();
      if (!isDone(tested)) return;
    }
    *done = 1;
    retire(tested);
  });
}

ncclResult_t tuttiWait(tuttiRequest_t* request) {
  return guarded(__func__, [&] {
    if (required(request, "request") == nullptr) return;
    if (!(*request)->settled) pollBriefly(**request);
    if (!(*request)->settled) awaitAny({request, 1});
    retire(*request);
  });
}

ncclResult_t tuttiWaitAny(int count, const tuttiRequest_t* requests, int* index) {
  return guarded(__func__, [&] {
    int& result = required(index, "index") = -1;
    if (count < 0) fail(Status::InvalidArgument, "count is {}", count);
    if (count > 0) result = awaitAny({&required(requests, "requests"), static_cast<std::size_t>(count)});
  });
}
