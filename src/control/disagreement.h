// Finds collectives on which two ranks' logs differ.
#pragma once

#include <optional>

#include "control/commons.h"

namespace tutti {

// Compares the collectives after number `compared`, and moves that on.
std::optional<Error> findDisagreement(const Commons& commons, int peer, std::uint64_t& compared);
// Among this rank's last few collectives, with any peer.
std::optional<Error> findRecentDisagreement(const Commons& commons);

}  // namespace tutti
