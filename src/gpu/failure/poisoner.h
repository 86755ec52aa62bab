// Keeps a stream from moving past a failed call until the call's outputs hold poison.
//
// Each group that waits ends at a gate, and the gates stand open until the communicator fails. Then a thread, which
// makes no call to the driver, lets each group through once nothing else can write to its outputs. The poison comes
// from a kernel behind the gate if the group has one (see RankContext), and otherwise from a Filler before the gate
// opens. No gate opens without it: if the driver blocks the filler for too long, the process ends.
#pragma once

#include "gpu/stream/rank_context.h"

namespace tutti::gpu {

class Poisoner {
 public:
  explicit Poisoner(RankContext& context);
  Poisoner(const Poisoner&) = delete;
  Poisoner& operator=(const Poisoner&) = delete;
  // The thread stays for the calls that are still queued, and for graphs that may be.
  ~Poisoner();

  // Once the communicator has failed. Ends the waits of the streams, which then stop at their gates.
  void start();
  // Waits a little for the streams to get through.
  void awaitStreams() const noexcept;

 private:
  class Gates;

  void closeGates() const;
  void releaseWaits() const;

  RankContext& context_;
  std::shared_ptr<Gates> gates_;
  std::mutex mutex_;
  std::jthread thread_;
};

}  // namespace tutti::gpu
