#include "gpu/stream/ordering.h"

#include <algorithm>

namespace tutti::gpu {

void Ordering::choose(std::span<const Call> calls) {
  station_.stream = calls[0].stream;
  station_.capture = driver().captureId(station_.stream);
  others_.clear();
  for (const Call& call : calls) {
    if (call.stream == station_.stream || std::count(others_.begin(), others_.end(), call.stream) != 0) continue;
    if (driver().captureId(call.stream) != station_.capture) {
      fail(Status::InvalidUsage, "a communicator's streams in one group must all be captured in one graph, or none");
    }
    others_.push_back(call.stream);
  }
}

void Ordering::awaitLast(bool external) const {
  if (const Event* ending = station_.site->ending(station_.rank)) driver().await(station_.stream, *ending, external);
  driver().await(station_.stream, last(), external);
}

void Ordering::open() {
  Stream stream = station_.stream;
  if (station_.capture == 0) {
    const std::uint64_t id = driver().streamId(stream);
    const bool isAnother = std::exchange(lastStream_, id) != id;
    if (isAnother) station_.streamBlocks = isDefaultStream(stream) || driver().isBlocking(stream);
    if (isAnother || lastCapture_ != 0) awaitLast(false);
  } else if (std::exchange(lastCapture_, station_.capture) == station_.capture) {
    driver().await(stream, lastInGraph_, false);
  } else {
    driver().keepWithGraph(stream, station_.site);
    if (station_.hasSiblings) driver().keepWithGraph(stream, station_.site->replayToken());
    awaitLast(true);
  }
  for (Stream other : others_) {
    driver().record(other, junction_, false);
    driver().await(stream, junction_, false);
  }
}

void Ordering::close(const Event* ending) {
  const bool captures = station_.capture != 0;
  // A graph that has been captured knows only of `last`.
  if (station_.endGroup() || hasCaptured()) ending = nullptr;
  if (ending == nullptr) driver().record(station_.stream, last(), captures);
  if (captures) {
    driver().record(station_.stream, lastInGraph_, false);
  } else {
    station_.site->ending(station_.rank) = ending;
  }
  const Event& end = captures ? lastInGraph_ : ending != nullptr ? *ending : last();
  for (Stream other : others_) driver().await(other, end, false);
}

}  // namespace tutti::gpu
