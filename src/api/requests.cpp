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
class BriefLock {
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
struct Desk {
  bool advance(Duration stalled = {}, StartedCalls::Scope scope = StartedCalls::Scope::All) {
    const bool moved = !calls.empty() && calls.advance(**use, stalled, scope);
    releaseIfIdle();
    return moved;
  }

  void releaseIfIdle() {
    if (calls.empty() && waiters == 0) use.reset();
  }

  Desk* older = nullptr;
  BriefLock mutex;         // Guards the rest.
  std::optional<Use> use;  // Keeps other calls off the executor, and the communicator alive.
  StartedCalls calls;
  int waiters = 0;
  bool attended = false;  // By the program, since the deputy last looked.
};

// Takes over the desks that the program has left alone for a moment. Handing every call to it would cost more than
// most calls do.
class Deputy {
 public:
  Deputy() {
    pthread_atfork(nullptr, nullptr, [] { immortal<Deputy>().state_ = State::Absent; });
  }

  Desk& deskOf(ncclComm_t handle) {
    static constinit thread_local std::pair<ncclComm_t, Desk*> latest;
    if (latest.second != nullptr && latest.first == handle) return *latest.second;
    static_cast<void>(Use(handle));
    const std::lock_guard lock(mutex_);
    const auto [entry, isNew] = desks_.try_emplace(handle);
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
    for (Desk* desk = newest_; desk != nullptr; desk = desk->older) {
      const std::unique_lock lock(desk->mutex, std::try_to_lock);
      const bool attended = !lock || desk->attended || desk->waiters > 0;
      if (!attended) round.moved |= desk->advance();
      if (lock && afterInterval) desk->attended = false;
      round.needed |= attended || !desk->calls.empty();
    }
    return round;
  }

  std::mutex mutex_;
  std::map<ncclComm_t, Desk> desks_;
  std::atomic<Desk*> newest_ = nullptr;
  std::atomic<State> state_ = State::Absent;
};

}  // namespace
}  // namespace tutti::api

struct tuttiRequest {  // NOLINT(readability-identifier-naming): tutti.h names it.
  tuttiRequest(const tutti::Call& call, tutti::api::Desk& itsDesk) : started(call), desk(itsDesk) {}

  tutti::StartedCall started;
  tutti::api::Desk& desk;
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
  communicator.connection().carryZeroCounts({&call, 1});
  return call;
}

tuttiRequest_t startRequest(const tuttiCall_t& wanted, ncclComm_t handle) {
  if (Group::isOpen()) fail(Status::InvalidUsage, "a request cannot be part of a group");
  auto& deputy = immortal<Deputy>();
  Desk& desk = deputy.deskOf(handle);
  const std::lock_guard lock(desk.mutex);
  const std::unique_ptr<Desk, void (*)(Desk*)> tidyAfterwards(&desk, [](Desk* self) { self->releaseIfIdle(); });
  if (!desk.use) desk.use.emplace(handle, Use::kCall);
  Communicator& communicator = **desk.use;
  communicator.connection().checkHealth();
  if (communicator.device().hostRuntime() != nullptr && communicator.backlog().pending()) {
    fail(Status::InvalidUsage, "the communicator has calls on a stream: wait for that before starting a request");
  }
  deputy.alert();
  auto request = std::make_unique<tuttiRequest>(checkedStart(wanted, communicator), desk);
  const log::Topic topic = request->started.call.shape.isTransfer() ? log::Topic::P2p : log::Topic::Coll;
  if (log::enabled(topic)) {
    log::info(topic, text("{} started, comm {} rank {}", describe(request->started.call.shape),
                          static_cast<const void*>(&communicator), communicator.rank()));
  }
  desk.calls.start(communicator, request->started);
  // A receive can seldom move yet, and looking would take a cache line from its sender. So this does not count as
  // attending, or a program that only starts calls would keep the deputy from its receives.
  if (request->started.call.shape.collective != Collective::Recv) desk.advance({}, StartedCalls::Scope::AllButReceives);
  request->settled = isDone(request.get());
  return request.release();
}

// This thread's stay at the desks of some requests, for which time their ranks count as waiting.
class Vigil {
 public:
  explicit Vigil(std::span<const tuttiRequest_t> requests) : requests_(requests) {
    desks_.reserve(requests.size());
    for (tuttiRequest* request : requests) {
      if (request == nullptr || std::count(desks_.begin(), desks_.end(), &request->desk) != 0) continue;
      Desk& desk = request->desk;
      const std::lock_guard lock(desk.mutex);
      if (isDone(request)) continue;
      ++desk.waiters;
      desks_.push_back(&desk);
      ownRecord(desk).thread.store(threadId(), std::memory_order_relaxed);
      ownRecord(desk).inCall.store(desk.calls.kinds(), std::memory_order_relaxed);
    }
  }
  Vigil(const Vigil&) = delete;
  Vigil& operator=(const Vigil&) = delete;

  ~Vigil() {
    for (Desk* desk : desks_) {
      const std::lock_guard lock(desk->mutex);
      if (--desk->waiters == 0) ownRecord(*desk).inCall.store(0, std::memory_order_release);
      desk->attended = true;
      desk->releaseIfIdle();
    }
  }

  void keepUntilOneIsDone() const {
    if (desks_.empty()) return;
    const Connection& first = (*desks_[0]->use)->anyConnection();
    const int rank = first.commons().rank();
    Waiter waiter(first.commons().doorbells, rank, first.layout().crowdingOf(rank));
    // Only the first rank's doorbell wakes this thread.
    const Duration longestNap = std::chrono::microseconds(desks_.size() == 1 ? 2000 : 200);
    while (std::none_of(requests_.begin(), requests_.end(), isDone)) {
      bool moved = false;
      for (Desk* desk : desks_) {
        const std::lock_guard lock(desk->mutex);
        moved |= desk->advance(waiter.waited());
      }
      if (!moved && waiter.waited() > std::chrono::seconds(1)) checkNotOnlyForItself();
      moved ? waiter.reset() : waiter.pause(longestNap);
    }
  }

 private:
  static RankRecord& ownRecord(const Desk& desk) { return (*desk.use)->anyConnection().commons().own(); }

  // No stall report would tell of this wait, since it is for no peer.
  void checkNotOnlyForItself() const {
    for (const tuttiRequest* request : requests_) {
      if (request == nullptr) continue;
      const Shape& shape = request->started.call.shape;
      if (isDone(request) || !shape.isTransfer() || shape.peer != (*request->desk.use)->rank()) return;
    }
    Communicator& communicator = **desks_[0]->use;
    communicator.anyConnection().breakDown(
        {Status::InvalidUsage,
         text("rank {} waits for a transfer with itself, but has not started the other end", communicator.rank())});
  }

  std::span<const tuttiRequest_t> requests_;
  std::vector<Desk*> desks_;
};

// Most waits end while the data keeps moving, or within a few polls, and need no vigil.
void press(tuttiRequest& request) {
  Desk& desk = request.desk;
  const std::lock_guard lock(desk.mutex);
  desk.attended = true;
  if (!isDone(&request)) {
    const Connection& connection = (*desk.use)->anyConnection();
    const int mostPolls = connection.layout().crowdingOf(connection.commons().rank()) == Crowding::None ? 128 : 2;
    for (int polls = 0; polls < mostPolls && !isDone(&request);) polls = desk.advance() ? 0 : polls + 1;
  }
  request.settled = isDone(&request);
}

int awaitAny(std::span<const tuttiRequest_t> requests) {
  if (std::none_of(requests.begin(), requests.end(), isDone)) Vigil(requests).keepUntilOneIsDone();
  const auto found = std::find_if(requests.begin(), requests.end(), isDone);
  return found != requests.end() ? static_cast<int>(found - requests.begin()) : -1;
}

void retire(tuttiRequest_t& request) {
  const std::unique_ptr<tuttiRequest> owned(std::exchange(request, nullptr));
  if (!owned) return;
  // Whoever finished it may not have let go of the communicator yet.
  if (!owned->settled) const std::lock_guard lock(owned->desk.mutex);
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
      const std::lock_guard lock(tested->desk.mutex);
      tested->desk.attended = true;
      tested->desk.advance();
      if (!isDone(tested)) return;
    }
    *done = 1;
    retire(tested);
  });
}

ncclResult_t tuttiWait(tuttiRequest_t* request) {
  return guarded(__func__, [&] {
    if (required(request, "request") == nullptr) return;
    if (!(*request)->settled) press(**request);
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
