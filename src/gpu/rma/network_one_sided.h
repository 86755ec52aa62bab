// Puts, signals and waits for signals in a communicator that spans hosts. They go through host memory on the caller's
// thread, since any other thread's copy could be locked out of the driver while the stream waits for it.
#pragma once

#include "cluster/one_sided.h"
#include "gpu/stream/stream_writer.h"

namespace tutti::gpu {

class NetworkOneSided {
 public:
  NetworkOneSided(StreamWriter& writer, const Membership& world, const cluster::ControlCallbacks& controlCallbacks)
      : writer_(writer), remote_(world, controlCallbacks) {}

  cluster::OneSided& remote() { return remote_; }

  // Fails if the calls are being captured.
  void check(std::span<const Call> calls) const;
  // Call it until it gives Done.
  Progress advance(const Call& call);

 private:
  enum class Phase { Starting, Ready, Copying, Sending };

  Progress put(const Call& call);
  Progress wait(const Call& call);

  StreamWriter& writer_;
  cluster::OneSided remote_;
  Phase phase_ = Phase::Starting;
  std::size_t offset_ = 0;
  std::vector<std::byte> piece_;
  cluster::RmaReceiver::Deliveries deliveries_;
};

}  // namespace tutti::gpu
