// The state that the program's threads and the progress thread share for one communicator's requests.
#pragma once

#include "comm/handles.h"
#include "comm/requests/started_calls.h"

namespace tutti {

// A request takes its queue's lock several times, and seldom finds it held. This costs half of what a mutex does.
class SpinLock {
 public:
  bool try_lock() { return !held_.exchange(true, std::memory_order_acquire); }  // NOLINT(readability-identifier-naming)
  void lock() {
    while (!try_lock()) yieldOrSleepBriefly();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

// The unfinished requests of one handle. Like the handle it is never freed, so the progress thread can walk the list of
// queues without a lock. Invariant: `ref` is held for as long as there are calls or waiters.
struct RequestQueue {
  bool advance(Duration stalled = {}, StartedCalls::Scope scope = StartedCalls::Scope::All) {
    const bool moved = !calls.empty() && calls.advance(**ref, stalled, scope);
    releaseIfIdle();
    return moved;
  }

  CommResources& resources() const { return (*ref)->anyResources(); }

  void releaseIfIdle() {
    if (calls.empty() && waiters == 0) ref.reset();
  }

  RequestQueue* older = nullptr;  // The next in the list of all queues.
  SpinLock mutex;                 // Guards the rest.
  std::optional<CommRef> ref;     // Keeps other calls off the executor, and the communicator alive.
  StartedCalls calls;
  int waiters = 0;  // Threads of the program that are blocked on these requests, and poll the queue themselves.
  bool polledByProgram = false;  // Since the progress thread's last interval began.
};

RequestQueue& requestQueueOf(ncclComm_t handle);
// Starts or wakes the progress thread. Call it with a queue locked, before adding to that queue.
void wakeProgressThread();

}  // namespace tutti
