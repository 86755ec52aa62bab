// Finds collectives on which two ranks' logs differ.
#pragma once

#include <optional>

#include "state/rank_control.h"

namespace tutti {

// Compares the collectives after number `compared`, and moves that on.
std::optional<Error> findDisagreement(const RankControl& control, int peer, std::uint64_t& compared);
// Among this rank's last collectives, with any peer.
std::optional<Error> findRecentDisagreement(const RankControl& control, std::uint64_t recent);
// A call can fail because the ranks disagreed on an earlier one. This replaces such an error with that first
// disagreement, if the logs still have it.
Error traceBack(const RankControl& control, const Error& error);

}  // namespace tutti
