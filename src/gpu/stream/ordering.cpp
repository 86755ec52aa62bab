#include "gpu/stream/ordering.h"

#include <algorithm>

namespace tutti::gpu {

void Ordering::choose(std::span<const Call> calls) {
  stream_.handle = calls[0].stream;
  stream_.capture = driver().captureId(stream_.handle);
  others_.clear();
  for (const Call& call : calls) {
    if (call.stream == stream_.handle || std::count(others_.begin(), others_.end(), call.stream) != 0) continue;
    if (driver().captureId(call.stream) != stream_.capture) {
      fail(Status::InvalidUsage, "a communicator's streams in one group must all be captured in one graph, or none");
    }
    others_.push_back(call.stream);
  }
}

void Ordering::awaitLast(bool external) const {
  if (const Event* ending = context_.processResources->endEvent(context_.rank))
    driver().await(stream_.handle, *ending, external);
  driver().await(stream_.handle, last(), external);
}

void Ordering::open() {
  Stream stream = stream_.handle;
  if (stream_.capture == 0) {
    const std::uint64_t id = driver().streamId(stream);
    const bool isAnother = std::exchange(lastStream_, id) != id;
    if (isAnother) stream_.blocks = isDefaultStream(stream) || driver().isBlocking(stream);
    if (isAnother || lastCapture_ != 0) awaitLast(false);
  } else if (std::exchange(lastCapture_, stream_.capture) == stream_.capture) {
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
  const bool captures = stream_.capture != 0;
  // A graph that has been captured knows only of `last`.
  if (hasCaptured()) ending = nullptr;
  if (ending == nullptr) driver().record(stream_.handle, last(), captures);
  if (captures) {
    driver().record(stream_.handle, lastInGraph_, false);
  } else {
    context_.processResources->endEvent(context_.rank) = ending;
  }
  const Event& end = captures ? lastInGraph_ : ending != nullptr ? *ending : last();
  for (Stream other : others_) driver().await(other, end, false);
}

}  // namespace tutti::gpu
