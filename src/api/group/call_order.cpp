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
  std::size_t batchStart = calls_.size();
  std::size_t matched = 0;
  for (const Call& call : transfers) {
    if (!isSelf(call)) continue;
    if (matched < unmatched_.size() && unmatched_[matched].call.shape.collective != call.shape.collective) {
      addLocalCopy(unmatched_[matched++], call, batchStart);
    } else {
      unmatched_.push_back({call, calls_.size()});
    }
  }
  unmatched_.erase(unmatched_.begin(), unmatched_.begin() + static_cast<std::ptrdiff_t>(matched));
  std::remove_copy_if(transfers.begin(), transfers.end(), std::back_inserter(calls_), isSelf);
}

// A send to the rank itself and its matching receive become one copy. It takes the place of the later end, unless a
// call between the two uses the memory of the earlier.
void CallOrder::addLocalCopy(const UnmatchedEnd& earlier, const Call& later, std::size_t& batchStart) {
  const bool sendsFirst = later.shape.collective == Collective::Recv;
  const Call& send = sendsFirst ? earlier.call : later;
  const Call& receive = sendsFirst ? later : earlier.call;
  if (send.shape.signature() != receive.shape.signature()) throw mismatch(0, rank_, send.shape, rank_, receive.shape);
  const auto between = std::span(calls_).first(batchStart).subspan(std::min(earlier.position, batchStart));
  const auto clash = [&](const Call& one, const Call& other) {
    return footprintOf(one, rank_, ranks_).clashesWith(footprintOf(other, rank_, ranks_));
  };
  const bool goesEarly = std::ranges::any_of(between, [&](const Call& call) {
    return (!call.shape.isTransfer() || call.shape.uneven) && clash(call, earlier.call);
  });
  if (goesEarly && std::ranges::any_of(between, [&](const Call& call) { return clash(call, later); })) {
    fail(Status::InvalidUsage,
         "rank {} uses both buffers of a send to itself in calls between the send and its receive", rank_);
  }
  const std::size_t position = goesEarly ? earlier.position : calls_.size();
  calls_.insert(calls_.begin() + static_cast<std::ptrdiff_t>(position),
                {{send.shape.bytes, Collective::Local}, send.input, receive.output, receive.stream});
  if (goesEarly) {
    ++batchStart;
    for (UnmatchedEnd& end : unmatched_) ++end.position;
  }
  // An empty copy brings the sender's stream into the group too.
  if (send.stream != receive.stream) calls_.push_back({.shape = {0, Collective::Local}, .stream = send.stream});
}

std::span<Call> CallOrder::finishMixed() {
  if (!held_.empty()) releaseHeld();
  if (!unmatched_.empty()) {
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
  unmatched_.clear();
}

}  // namespace tutti::api
