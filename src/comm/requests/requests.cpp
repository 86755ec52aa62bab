#include "comm/requests/requests.h"

#include <algorithm>

#include "base/log.h"
#include "base/scope_exit.h"
#include "base/timeouts.h"
#include "comm/requests/request_queue.h"

struct tuttiRequest : tutti::StartedCall {  // NOLINT(readability-identifier-naming): tutti.h names it.
  tuttiRequest(const tutti::Call& wanted, tutti::RequestQueue& itsQueue) : StartedCall(wanted), queue(itsQueue) {}

  tutti::RequestQueue& queue;
  bool doneUnderLock = false;  // The program's thread has seen it done while holding the queue's lock.
};

namespace tutti {
namespace {

bool isDone(const tuttiRequest* request) { return request != nullptr && request->done.load(std::memory_order_acquire); }

// A blocking wait for some requests. While it lasts, their ranks show as being in a call, so that the watchdog can time
// them out, and the progress thread leaves their queues to this thread.
class WaitScope {
 public:
  explicit WaitScope(std::span<tuttiRequest* const> requests) : requests_(requests) {
    queues_.reserve(requests.size());
    for (tuttiRequest* request : requests) {
      if (request == nullptr || std::count(queues_.begin(), queues_.end(), &request->queue) != 0) continue;
      RequestQueue& queue = request->queue;
      const std::lock_guard lock(queue.mutex);
      if (isDone(request)) continue;
      ++queue.waiters;
      queues_.push_back(&queue);
      queue.resources().control().own().thread.store(threadId(), std::memory_order_relaxed);
      queue.resources().control().own().inCall.store(queue.calls.kinds(), std::memory_order_relaxed);
    }
  }
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;

  ~WaitScope() {
    for (RequestQueue* queue : queues_) {
      const std::lock_guard lock(queue->mutex);
      if (--queue->waiters == 0) queue->resources().control().own().inCall.store(0, std::memory_order_release);
      queue->polledByProgram = true;
      queue->releaseIfIdle();
    }
  }

  void pollUntilOneIsDone() const {
    if (queues_.empty()) return;
    const CommResources& first = queues_[0]->resources();
    const int rank = first.control().rank();
    Waiter waiter(first.control().doorbells, rank, first.layout().crowdingOf(rank));
    // Only the first rank's doorbell wakes this thread.
    const Duration longestSleep = std::chrono::microseconds(queues_.size() == 1 ? 2000 : 200);
    while (std::none_of(requests_.begin(), requests_.end(), isDone)) {
      bool moved = false;
      for (RequestQueue* queue : queues_) {
        const std::lock_guard lock(queue->mutex);
        moved |= queue->advance(waiter.waited());
      }
      if (!moved && waiter.waited() > timeouts::kUnmatchedSelfTransfer) failIfOnlySelfTransfers();
      moved ? waiter.reset() : waiter.pause(longestSleep);
    }
  }

 private:
  // The watchdog sees only waits for peers, so a wait for just transfers with the rank itself would hang silently.
  void failIfOnlySelfTransfers() const {
    for (const tuttiRequest* request : requests_) {
      if (request == nullptr) continue;
      const Shape& shape = request->call.shape;
      if (isDone(request) || !shape.isTransfer() || shape.peer != (*request->queue.ref)->rank()) return;
    }
    CommResources& resources = queues_[0]->resources();
    resources.failComm(
        {Status::InvalidUsage, text("rank {} waits for a transfer with itself, but has not started the other end",
                                    resources.control().rank())});
  }

  std::span<tuttiRequest* const> requests_;
  std::vector<RequestQueue*> queues_;
};

// For a request that is done, or null. Throws the error of its call, if that failed.
void freeRequest(tuttiRequest*& request) {
  const std::unique_ptr<tuttiRequest> owned(std::exchange(request, nullptr));
  if (!owned) return;
  // Another thread may have finished it, and still hold the queue's reference, which would make the program's next
  // blocking call fail. That thread drops the reference before it unlocks.
  if (!owned->doneUnderLock) const std::lock_guard lock(owned->queue.mutex);
  if (owned->failure) throw Error(*owned->failure);
}

}  // namespace

tuttiRequest* startRequest(ncclComm_t handle, const std::function<Call(const Communicator&)>& makeCall) {
  RequestQueue& queue = requestQueueOf(handle);
  const std::lock_guard lock(queue.mutex);
  const ScopeExit release([&] { queue.releaseIfIdle(); });
  if (!queue.ref) queue.ref.emplace(handle, CommRef::kCall);
  Communicator& communicator = **queue.ref;
  communicator.resources().checkHealth();
  if (communicator.device().hostRuntime() != nullptr && communicator.backlog().pending()) {
    fail(Status::InvalidUsage, "the communicator has calls on a stream: wait for that before starting a request");
  }
  wakeProgressThread();
  auto request = std::make_unique<tuttiRequest>(makeCall(communicator), queue);
  const log::Topic topic = request->call.shape.isTransfer() ? log::Topic::P2p : log::Topic::Coll;
  if (log::enabled(topic)) {
    log::info(topic, text("{} started, comm {} rank {}", describe(request->call.shape),
                          static_cast<const void*>(&communicator), communicator.rank()));
  }
  queue.calls.start(communicator, *request);
  // A receive can seldom move yet, and polling it would take a cache line from its sender, so receives are skipped
  // here. It must then not set polledByProgram, or a program that only starts calls would starve its receives.
  if (request->call.shape.collective != Collective::Recv) queue.advance({}, StartedCalls::Scope::AllButReceives);
  request->doneUnderLock = isDone(request.get());
  return request.release();
}

void testRequest(tuttiRequest*& request, int& done) {
  done = 0;
  if (request != nullptr && !isDone(request)) {
    const std::lock_guard lock(request->queue.mutex);
    request->queue.polledByProgram = true;
    request->queue.advance();
    if (!isDone(request)) return;
  }
  done = 1;
  freeRequest(request);
}

void awaitRequest(tuttiRequest*& request) {
  if (request == nullptr) return;
  // Most waits end while the data keeps moving, or within a few polls. They are spared the cost of a WaitScope.
  if (RequestQueue& queue = request->queue; !request->doneUnderLock) {
    const std::lock_guard lock(queue.mutex);
    queue.polledByProgram = true;
    if (!isDone(request)) {
      const int mostPolls = queue.resources().layout().crowdingOf((*queue.ref)->rank()) == Crowding::None ? 128 : 2;
      for (int polls = 0; polls < mostPolls && !isDone(request);) polls = queue.advance() ? 0 : polls + 1;
    }
    request->doneUnderLock = isDone(request);
  }
  if (!request->doneUnderLock) awaitAnyRequest({&request, 1});
  freeRequest(request);
}

int awaitAnyRequest(std::span<tuttiRequest* const> requests) {
  if (std::none_of(requests.begin(), requests.end(), isDone)) WaitScope(requests).pollUntilOneIsDone();
  const auto found = std::find_if(requests.begin(), requests.end(), isDone);
  return found != requests.end() ? static_cast<int>(found - requests.begin()) : -1;
}

}  // namespace tutti
