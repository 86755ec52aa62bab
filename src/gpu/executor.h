// The executor of GPU ranks. It enqueues each group of calls on a stream, through the Path that suits the layout.
#pragma once

#include "executor/executor.h"
#include "transport/control_callbacks.h"

namespace tutti::gpu {

std::size_t sharedBytes(const Layout& layout);
std::unique_ptr<Executor> makeExecutor(const Membership& member, const Barrier& barrier);
// For a communicator that spans hosts or also has CPU ranks. Its shared memory is laid out as for a CPU rank.
std::unique_ptr<Executor> makeClusterExecutor(const Membership& world,
                                              const cluster::ControlCallbacks& controlCallbacks);

}  // namespace tutti::gpu
