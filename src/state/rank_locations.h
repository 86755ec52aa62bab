// Lets a person find the ranks that a message names.
#pragma once

#include <span>
#include <string>

#include "base/error.h"
#include "plan/layout.h"

namespace tutti {

// A rank's number in a subgroup says nothing about which process to look at. So for a subgroup this appends the
// launcher's rank, the pid and the host of each "rank N" in the message. Other messages stay as they are.
std::string withRankLocations(std::string message, std::span<const PeerInfo> peerInfos);

inline Error withRankLocations(const Error& error, std::span<const PeerInfo> peerInfos) {
  return {error.status(), withRankLocations(std::string(error.what()), peerInfos)};
}

}  // namespace tutti
