// Puts a group's work after the rank's earlier work, and ties it to every stream that the group names.
#pragma once

#include "gpu/stream/rank_context.h"

namespace tutti::gpu {

// The stream that a group is enqueued on: that of its first call.
struct StreamState {
  Stream handle = nullptr;
  std::uint64_t capture = 0;  // The id of the graph that it is capturing, or 0.
  bool blocks = true;         // Outside a capture: whether it and the legacy stream wait for each other.
};

class Ordering {
 public:
  explicit Ordering(const RankContext& context) : context_(context) {}

  const StreamState& stream() const { return stream_; }
  // Picks the group's stream. Fails, having enqueued nothing, if the streams do not capture alike.
  void choose(std::span<const Call> calls);
  void open();
  // `ending` is null, or an event that already follows all of the group's work, which saves recording one.
  void close(const Event* ending);
  bool hasCaptured() const { return lastCapture_ != 0; }

 private:
  const Event& last() const { return context_.processResources->events(context_.rank).last; }
  void awaitLast(bool external) const;

  const RankContext& context_;
  StreamState stream_;
  Event junction_ = driver().createEvent();
  Event lastInGraph_ = driver().createEvent();
  std::vector<Stream> others_;
  std::uint64_t lastStream_ = 0;
  std::uint64_t lastCapture_ = 0;  // Once it is set, a replay may come between any two calls.
};

}  // namespace tutti::gpu
