// Finds ranks whose calls are in an order that can never work, such as an all-reduce against a receive.
#pragma once

#include <optional>

#include "state/control_block.h"

namespace tutti {

// A circle through `rank` that is certain to last. That is known only of this host's ranks that are blocked in host
// calls, since they can make no other call on the communicator, and only of calls that lack data from the next rank.
std::optional<Error> findDeadlock(const ControlBlock& block, int rank);

}  // namespace tutti
