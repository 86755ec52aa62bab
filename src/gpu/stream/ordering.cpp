#include "gpu/stream/ordering.h"

#include <algorithm>

namespace tutti::gpu {

void Ordering::choose(std::span<const Call> calls) {
  context_.stream = calls[0].stream;
  context_.capture = driver().captureId(context_.stream);
  others_.clear();
  for (const Call& call : calls) {
    if (call.stream == context_.stream || std::count(others_.begin(), others_.end(), call.stream) != 0) continue;
    if (driver().captureId(call.stream) != context_.capture) {
      fail(Status::InvalidUsage, "a communicator's streams in one group must all be captured in one graph, or none");
    }
    others_.push_back(call.stream);
  }
}

void Ordering::awaitLast(bool external) const {
  if (const Event* ending = context_.processResources->endEvent(context_.rank))
    driver().await(context_.stream, *ending, external);
  driver().await(context_.stream, last(), external);
}

void Ordering::open() {
  Stream stream = context_.stream;
  if (context_.capture == 0) {
    const std::uint64_t id = driver().streamId(stream);
    const bool isAnother = std::exchange(lastStream_, id) != id;
    if (isAnother) context_.streamBlocks = isDefaultStream(stream) || driver().isBlocking(stream);
    if (isAnother || lastCapture_ != 0) awaitLast(false);
  } else if (std::exchange(lastCapture_, context_.capture) == context_.capture) {
    driver().await(stream, lastInGraph_, false);
  } else {
    driver().keepWithGraph(stream, context_.processResources);
    if (context_.hasSiblings) driver().keepWithGraph(stream, context_.processResources->replayToken());
    awaitLast(true);
  }
  for (Stream other : others_) {
    driver().record(other, junction_, false);
    driver().await(stream, junction_, false);
  }
}

void Ordering::close(const Event* ending) {
  const bool captures = context_.capture != 0;
  // A graph that has been captured knows only of `last`.
  if (context_.endGroup() || hasCaptured()) ending = nullptr;
  if (ending == nullptr) driver().record(context_.stream, last(), captures);
  if (captures) {
    driver().record(context_.stream, lastInGraph_, false);
  } else {
    context_.processResources->endEvent(context_.rank) = ending;
  }
  const Event& end = captures ? lastInGraph_ : ending != nullptr ? *ending : last();
  for (Stream other : others_) driver().await(other, end, false);
}

}  // namespace tutti::gpu
