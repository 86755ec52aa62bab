// Chooses and builds a rank's schedule.
#pragma once

#include <algorithm>

#include "plan/call.h"
#include "plan/schedule.h"

namespace tutti {

// The sizes of a path's links, and its tuning. It is the same on every rank.
struct LinkGeometry {
  int ranks;
  std::size_t collectiveSlotBytes;
  std::size_t transferSlotBytes;
  std::size_t multicastSlotBytes;  // 0 where slots are private to a link, so that there is no Multicast or Reply.
  std::size_t mostOneShotBytes;    // Up to this size one-shot beats two-shot.
  std::size_t leastChunkBytes;
  std::size_t wantedPasses;  // To overlap copies, or to give each thread block one.
  bool sharesCores = false;  // Spreading work over the ranks then gains nothing.

  constexpr std::size_t leastSlotBytes() const {
    return std::min({collectiveSlotBytes, transferSlotBytes, multicastSlotBytes});
  }
  // A call up to this size runs one-shot and in one pass, so a rank may skip the Schedule and follow the OneShot.
  constexpr std::size_t mostEagerBytes() const {
    return std::min({mostOneShotBytes, leastChunkBytes, leastSlotBytes()});
  }
};

// A one-shot call: a rank sends its input to every rank that needs it, and then makes its output of what it received.
// With a block for each rank in the input, a receiver is sent its own block; likewise a source fills its own block of
// the output. The ranges include the rank itself where it uses its own input, which needs no message.
struct OneShot {
  RankRange receivers;
  RankRange sources;
  Route route;
};

constexpr OneShot oneShotOf(const Shape& shape, int rank, int ranks, bool canMulticast) {
  const bool sameToAll = shape.is<To::All>() && !shape.is<Blocks::Input, Blocks::Both, Family::Prefix>();
  return {receiversOf(shape, rank, ranks), sourcesOf(shape, rank, ranks),
          canMulticast && ranks > 2 && sameToAll ? Route::Multicast : Route::Direct};
}

Schedule scheduleFor(const Shape& shape, int rank, const LinkGeometry& geometry);

}  // namespace tutti
