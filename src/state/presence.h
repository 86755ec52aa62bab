#pragma once

#include <array>
#include <cstdint>

namespace tutti {

// A revoked rank makes no more calls, but can still help to form a new communicator. A lost one is out of reach.
enum class Presence : std::uint32_t { Joining, Present, Revoked, Left, Aborted, Died, Lost };

constexpr bool isGone(Presence presence) { return presence >= Presence::Left; }

constexpr const char* nameOf(Presence presence) {
  constexpr std::array kNames = {"joining", "present", "revoked", "left", "aborted", "died", "became unreachable"};
  return kNames[static_cast<std::size_t>(presence)];
}

}  // namespace tutti
