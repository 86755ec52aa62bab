#include "comm/requests/requests.h"

#include <algorithm>

#include "base/log.h"
#include "comm/requests/request_queue.h"

struct tuttiRequest {  // NOLINT(readability-identifier-naming): tutti.h names it.
  tuttiRequest(const tutti::Call& call, tutti::RequestQueue& itsRequestQueue)
      : started(call), requestQueue(itsRequestQueue) {}

  tutti::StartedCall started;
  tutti::RequestQueue& requestQueue;
  bool settled = false;  // Its owner has seen it done while holding the desk.
};

namespace tutti {
namespace {

bool isDone(const tuttiRequest* request) {
  return request != nullptr && request->started.done.load(std::memory_order_acquire);
}

// This thread's stay at the desks of some requests, for which time their ranks count as waiting.
class WaitScope {
 public:
  explicit WaitScope(std::span<tuttiRequest* const> requests) : requests_(requests) {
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

  std::span<tuttiRequest* const> requests_;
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

}  // namespace

tuttiRequest* startRequest(ncclComm_t handle, const std::function<Call(const Communicator&)>& makeCall) {
  RequestQueue& requestQueue = requestQueueOf(handle);
  const std::lock_guard lock(requestQueue.mutex);
  const std::unique_ptr<RequestQueue, void (*)(RequestQueue*)> tidyAfterwards(
      &requestQueue, [](RequestQueue* self) { self->releaseIfIdle(); });
  if (!requestQueue.use) requestQueue.use.emplace(handle, CommRef::kCall);
  Communicator& communicator = **requestQueue.use;
  communicator.resources().checkHealth();
  if (communicator.device().hostRuntime() != nullptr && communicator.backlog().pending()) {
    fail(Status::InvalidUsage, "the communicator has calls on a stream: wait for that before starting a request");
  }
  wakeProgressThread();
  auto request = std::make_unique<tuttiRequest>(makeCall(communicator), requestQueue);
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

bool testRequest(tuttiRequest& request) {
  if (isDone(&request)) return true;
  const std::lock_guard lock(request.requestQueue.mutex);
  request.requestQueue.attended = true;
  request.requestQueue.advance();
  return isDone(&request);
}

void awaitRequest(tuttiRequest* request) {
  if (!request->settled) pollBriefly(*request);
  if (!request->settled) awaitAnyRequest({&request, 1});
}

int awaitAnyRequest(std::span<tuttiRequest* const> requests) {
  if (std::none_of(requests.begin(), requests.end(), isDone)) WaitScope(requests).keepUntilOneIsDone();
  const auto found = std::find_if(requests.begin(), requests.end(), isDone);
  return found != requests.end() ? static_cast<int>(found - requests.begin()) : -1;
}

void freeRequest(tuttiRequest* request) {
  const std::unique_ptr<tuttiRequest> owned(request);
  if (!owned) return;
  // Whoever finished it may not have let go of the communicator yet.
  if (!owned->settled) const std::lock_guard lock(owned->requestQueue.mutex);
  if (owned->started.failure) throw Error(*owned->started.failure);
}

}  // namespace tutti
