// The CPU's side of the flag protocol (see Flag) once the communicator has failed.
//
// It closes the gates, releases the streams' waits, and starts a thread that makes no call to the driver. That thread
// lets each group through its gate once nothing else can write to the group's outputs. The poison comes from a kernel
// behind the gate if RankContext::poisonsInStream, and otherwise from a Filler before the gate opens. No gate opens
// without it: if the driver blocks the filler for TUTTI_POISON_TIMEOUT, the process ends.
#pragma once

#include "gpu/stream/rank_context.h"

namespace tutti::gpu {

class Poisoner {
 public:
  explicit Poisoner(const RankContext& context);
  // The thread outlives this object while calls are still enqueued, or a graph could replay some.
  ~Poisoner();

  // Once the communicator has failed. Ends the waits of the streams, which then stop at their gates.
  void start();
  // Waits, for a limited time, until the streams have passed their gates.
  void awaitStreams() const noexcept;

 private:
  class Gates;

  void closeGates() const;
  void releaseWaits() const;

  const RankContext& context_;
  std::shared_ptr<Gates> gates_;
  std::mutex mutex_;
  std::jthread thread_;
};

}  // namespace tutti::gpu
