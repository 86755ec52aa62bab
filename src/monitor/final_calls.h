// Compares the ranks' calls once they have finished.
//
// A send, or a collective with a root, can complete without the other rank taking part. If it is among a rank's last
// calls, no later message shows that the other rank skipped it or passed other arguments. So a rank that finishes
// publishes its final counts and a digest of its collectives, and compares them with those of every peer that has
// already finished. Of any two ranks on one host, the second to finish is certain to see the first. Across hosts both
// can finish before either has the other's counts, so a rank waits briefly for peers to confirm its calls.
#pragma once

#include <optional>

#include "state/rank_control.h"

namespace tutti {

// Whether `peer` might still turn out to have skipped one of this rank's calls, so that waiting for it can pay.
bool isUnconfirmedBy(const RankControl& control, int peer);
// For a rank that has finished: a call that only one of it and a finished peer made, or that the two made differently.
std::optional<Error> findUnmatchedCall(const RankControl& control);

}  // namespace tutti
