// The launcher's key-value service, through the PMIx library if this machine has one.
#pragma once

#include <span>
#include <string>

#include "base/settings/settings.h"

namespace tutti::launch {

// Gives every rank rank 0's `bytes`. All ranks call it, with a `key` that they have not used before.
// Returns false at once if there is no library, or if it cannot reach the launcher.
bool broadcastByPmix(const std::string& key, std::span<char> bytes, const Settings& settings);

}  // namespace tutti::launch
