// Keeps the two sides of a network partition from both carrying on as the job.
//
// A rank that is out of reach may be alive, and shrinking the communicator on its own side. So a side may go on only if
// it has more ranks than are out of reach. If the two numbers are equal, the side with the lowest rank goes on. Ranks
// that are known to have died or left count for neither side. Each side can only overestimate the other, so at most one
// wins.
#pragma once

#include "state/control_block.h"

namespace tutti {

// Fails unless the ranks that are not excluded may go on.
void checkQuorum(const ControlBlock& block, const RankSet& excluded);

}  // namespace tutti
