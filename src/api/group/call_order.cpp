#include "api/group/call_order.h"

#include <algorithm>

#include "base/error.h"

namespace tutti::api {

void CallOrder::addInOrder(const Call& call) {
  if (!held_.empty() && (call.shape.uneven || clashesWithHeld(call))) releaseHeld();
  calls_.push_back(call);
}

bool CallOrder::clashesWithHeld(const Call& call) {
  for (; enclosed_ < held_.size(); ++enclosed_) hull_.enclose(footprintOf(held_[enclosed_], rank_, ranks_));
  const Footprint footprint = footprintOf(call, rank_, ranks_);
  return footprint.clashesWith(hull_) && std::any_of(held_.begin(), held_.end(), [&](const Call& transfer) {
           return footprint.clashesWith(footprintOf(transfer, rank_, ranks_));
         });
}

void CallOrder::releaseHeld() {
  for (std::size_t batch = 0; !batches_.select(held_, batch).empty(); ++batch) {
    const std::span<const Call> transfers = batches_.select(held_, batch);
    // An executor runs adjacent transfers together, so an empty copy is put between two batches.
    if (batch > 0) calls_.push_back({.shape = {0, Collective::Local}, .stream = transfers[0].stream});
    appendBatch(transfers);
  }
  dropHeld();
}

void CallOrder::appendBatch(std::span<const Call> transfers) {
  const auto isSelf = [&](const Call& call) { return call.shape.peer == rank_; };
  for (const Call& call : transfers) {
    if (isSelf(call)) (call.shape.collective == Collective::Send ? selfSends_ : selfReceives_).push_back(call);
  }
  // A send to the rank itself and its matching receive become one local copy.
  auto send = selfSends_.begin();
  auto receive = selfReceives_.begin();
  for (; send != selfSends_.end() && receive != selfReceives_.end(); ++send, ++receive) {
    if (send->shape.signature() != receive->shape.signature()) {
      throw mismatch(0, rank_, send->shape, rank_, receive->shape);
    }
    calls_.push_back({{send->shape.bytes, Collective::Local}, send->input, receive->output, receive->stream});
    // An empty copy brings the sender's stream into the group too.
    if (send->stream != receive->stream) calls_.push_back({.shape = {0, Collective::Local}, .stream = send->stream});
  }
  selfSends_.erase(selfSends_.begin(), send);
  selfReceives_.erase(selfReceives_.begin(), receive);
  std::remove_copy_if(transfers.begin(), transfers.end(), std::back_inserter(calls_), isSelf);
}

std::span<Call> CallOrder::finishMixed() {
  if (!held_.empty()) releaseHeld();
  if (!selfSends_.empty() || !selfReceives_.empty()) {
    fail(Status::InvalidUsage, "rank {} must send to itself and receive from itself in one group", rank_);
  }
  return calls_;
}

void CallOrder::dropHeld() {
  held_.clear();
  batches_.clear();
  holdsSelfTransfers_ = false;
  hull_ = {};
  enclosed_ = 0;
}

void CallOrder::clear() {
  dropHeld();
  calls_.clear();
  selfSends_.clear();
  selfReceives_.clear();
}

}  // namespace tutti::api
