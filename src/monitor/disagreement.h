// Finds collectives on which two ranks' logs differ.
#pragma once

#include <optional>

#include "state/rank_control.h"

namespace tutti {

// Compares the collectives after number `compared`, and moves that on.
std::optional<Error> findDisagreement(const RankControl& control, int peer, std::uint64_t& compared);
// Among this rank's last collectives, with any peer.
std::optional<Error> findRecentDisagreement(const RankControl& control, std::uint64_t recent);
// The logs show where a disagreement began, which may be before the call that came upon it.
Error traceBack(const RankControl& control, const Error& error);

}  // namespace tutti
