// Puts the calls that a group holds for one rank in the order in which its executor takes them.
//
// The sends and receives of a group must progress together, even with collectives between them. So they are held back,
// and follow the collectives. They stay ahead only of a call that must not overtake them: one that uses their memory,
// or an uneven all-to-all, whose transfers match in order with them.
#pragma once

#include <span>
#include <vector>

#include "api/group/dependency_batches.h"

namespace tutti::api {

// It keeps its capacity, so that a warm group allocates nothing.
class CallOrder {
 public:
  void start(int rank, int ranks) {
    rank_ = rank;
    ranks_ = ranks;
  }

  // `innerGroup` differs from one inner group to the next, and is 0 outside them.
  void add(const Call& call, std::uint64_t innerGroup) {
    if (!call.shape.isTransfer() || call.shape.uneven) return addInOrder(call);
    held_.push_back(call);
    holdsSelfTransfers_ |= call.shape.peer == rank_;
    if (innerGroup != 0) batches_.note(held_, innerGroup);
  }

  // Fails if a transfer with the rank itself lacks its other end.
  std::span<Call> finish() {
    // Most groups of transfers hold nothing else, and need no rearranging.
    if (calls_.empty() && !holdsSelfTransfers_ && !batches_.areSeveral()) return held_;
    return finishMixed();
  }

  template <class Visit>
  void forEach(Visit visit) const {
    for (const Call& call : calls_) visit(call);
    for (const Call& call : held_) visit(call);
    for (const UnmatchedEnd& end : unmatched_) visit(end.call);
  }

  void clear();

 private:
  // A transfer with the rank itself whose other end has not been added yet.
  struct UnmatchedEnd {
    Call call;
    std::size_t position;  // In `calls_`, where it would be.
  };

  void addInOrder(const Call& call);
  bool clashesWithHeld(const Call& call);
  void releaseHeld();
  void appendBatch(std::span<const Call> transfers);
  void addLocalCopy(const UnmatchedEnd& earlier, const Call& later, std::size_t& batchStart);
  void dropHeld();
  std::span<Call> finishMixed();

  int rank_ = 0;
  int ranks_ = 0;
  std::vector<Call> calls_;
  std::vector<Call> held_;
  DependencyBatches batches_;
  bool holdsSelfTransfers_ = false;
  Footprint hull_{};  // The bounding ranges of the buffers of the first `enclosed_` held transfers.
  std::size_t enclosed_ = 0;
  std::vector<UnmatchedEnd> unmatched_;  // All sends or all receives, oldest first.
};

}  // namespace tutti::api
