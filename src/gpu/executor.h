// Puts calls on GPU streams.
#pragma once

#include "link/executor.h"

namespace tutti::gpu {

std::size_t sharedBytes(const Layout& layout);
std::unique_ptr<Executor> makeExecutor(const Membership& member, const Barrier& barrier);

}  // namespace tutti::gpu
