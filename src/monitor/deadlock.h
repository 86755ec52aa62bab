// Finds ranks whose calls are in an order that can never work, such as an all-reduce against a receive.
#pragma once

#include <optional>

#include "state/control_block.h"

namespace tutti {

// Finds a cycle of waits through `rank` that is certain never to end. Only a CPU rank that is blocked in a call is sure
// to make no other call on the communicator, and only a call that lacks data from the next rank is sure to stay
// blocked. So only such ranks of this host, and such calls, are followed.
std::optional<Error> findDeadlock(const ControlBlock& block, int rank);

}  // namespace tutti
