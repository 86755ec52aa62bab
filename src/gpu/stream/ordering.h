// Puts a group's work after the rank's earlier work, and ties it to every stream that the group names.
#pragma once

#include "gpu/stream/rank_context.h"

namespace tutti::gpu {

class Ordering {
 public:
  explicit Ordering(RankContext& context)
      : context_(context), junction_(driver().createEvent()), lastInGraph_(driver().createEvent()) {}

  // Picks the group's stream. Fails, having changed nothing, if the streams do not capture alike.
  void choose(std::span<const Call> calls);
  void open();
  // `ending` is an event that already follows all of the group's work.
  void close(const Event* ending = nullptr);
  bool hasCaptured() const { return lastCapture_ != 0; }

 private:
  const Event& last() const { return context_.processResources->events(context_.rank).last; }
  void awaitLast(bool external) const;

  RankContext& context_;
  Event junction_;
  Event lastInGraph_;
  std::vector<Stream> others_;
  std::uint64_t lastStream_ = 0;
  std::uint64_t lastCapture_ = 0;  // Once it is set, a replay may come between any two calls.
};

}  // namespace tutti::gpu
