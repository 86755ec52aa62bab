// What the watchdog and teardown need of a back end: the state of its streams, and unblocking them after a failure.
#pragma once

#include "plan/call.h"

namespace tutti {

// Unlike Executor, this is called by other threads while a call runs. The defaults suit a back end without streams.
class FailureHandler {
 public:
  // What the rank's stream, or its one-sided call, waits in. Throws a fault that a kernel or a helper thread has
  // recorded. The watchdog calls it, so it must not block.
  virtual StreamPosition inspect() = 0;
  // Whether all the work that Executor::advance() put on streams has ended. It may block in the GPU's driver.
  virtual bool streamsIdle() { return true; }
  // After a failure, starts to poison the outputs of unfinished calls and to unblock their streams. It does not block,
  // and may be called again: the watchdog keeps doing so.
  virtual void startPoisoning() {}
  // Waits briefly for that to end. What remains of it goes on after the executor has been destroyed.
  virtual void awaitPoisoning() noexcept {}

 protected:
  ~FailureHandler() = default;
};

}  // namespace tutti
