// The state that the program's threads and the progress thread share for one communicator's requests.
#pragma once

#include "comm/handles.h"
#include "comm/requests/started_calls.h"

namespace tutti {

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

  CommResources& resources() const { return (*use)->anyResources(); }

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

RequestQueue& requestQueueOf(ncclComm_t handle);
// Starts or wakes the progress thread. Call it with a queue locked, before adding to that queue.
void wakeProgressThread();

}  // namespace tutti
