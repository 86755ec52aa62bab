// Puts calls on GPU streams.
#pragma once

#include "executor/executor.h"
#include "transport/control_callbacks.h"

namespace tutti::gpu {

std::size_t sharedBytes(const Layout& layout);
std::unique_ptr<Executor> makeExecutor(const Membership& member, const Barrier& barrier);
// For a layout that is not uniform. The shared memory is as for a host rank there.
std::unique_ptr<Executor> makeClusterExecutor(const Membership& world,
                                              const cluster::ControlCallbacks& controlCallbacks);

}  // namespace tutti::gpu
