// Keeps the two sides of a network partition from both carrying on as the job.
//
// A rank that is out of reach may be alive, and shrinking the communicator on its own side. So a side may go on only if
// it has more ranks than are out of reach. If the two numbers are equal, the side with the lowest rank goes on. Ranks
// that are known to have died or left count for neither side, and nor do those that answer, which the program is
// leaving out on purpose. Each side can only overestimate the other, so at most one wins.
//
// The partition may heal before the losing side decides, which then sees the winners answer or leave. So the winners
// mark their records, and a marked rank always counts as being on the other side.
#pragma once

#include "state/rank_control.h"

namespace tutti {

// The excluded ranks on other hosts that may be on another side. It asks those that are not known to be gone, and waits
// a moment for their answers.
std::vector<int> findOtherSide(const RankControl& control, const RankSet& excluded);
// Fails unless `members` may go on. Both lists are in rising order.
void checkMajority(const std::vector<int>& members, const std::vector<int>& otherSide);

}  // namespace tutti
