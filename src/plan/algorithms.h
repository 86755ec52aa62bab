// Chooses and builds a rank's schedule.
#pragma once

#include <algorithm>

#include "plan/call.h"
#include "plan/schedule.h"

namespace tutti {

// What a back end's links offer. It is the same on every rank.
struct LinkGeometry {
  int ranks;
  std::size_t collectiveSlotBytes;
  std::size_t transferSlotBytes;
  std::size_t multicastSlotBytes;  // 0 where slots are private to a link, so that there is no Multicast or Reply.
  std::size_t wholeMessageBytes;   // Up to this size one hop with the whole message beats two with parts.
  std::size_t leastChunkBytes;
  std::size_t wantedPasses;  // To overlap copies, or to give each thread block one.
  bool sharesCores = false;  // Spreading work over the ranks then gains nothing.

  constexpr std::size_t leastSlotBytes() const {
    return std::min({collectiveSlotBytes, transferSlotBytes, multicastSlotBytes});
  }
};

Schedule scheduleFor(const Shape& shape, int rank, const LinkGeometry& geometry);

}  // namespace tutti
