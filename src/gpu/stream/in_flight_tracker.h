// Remembers the groups that are on a rank's streams and may wait there, so that the control thread can tell what a
// stream is stuck in without asking the driver.
#pragma once

#include <deque>
#include <map>
#include <mutex>

#include "gpu/stream/flags.h"

namespace tutti::gpu {

class InFlightTracker {
 public:
  InFlightTracker(RankFlags& signals, int rank, int ranks) : signals_(signals), rank_(rank), ranks_(ranks) {}

  // A flag with no note tells nothing.
  static bool isInside(std::uint32_t state) { return (state & Flag::kReady) != 0 && state >> Flag::kNoteShift != 0; }

  struct Entry {
    std::uint32_t
        note;  // What the stream writes to a position flag, with Ready on entering the group and Passed on leaving.
    std::shared_ptr<void> keep;  // For a captured group, to live as long as its graph.
  };

  Entry add(std::span<const Call> calls, bool captured, bool withOutputs);
  StreamPosition position();
  // The outputs of the group whose note is in `state`.
  std::vector<std::span<std::byte>> outputsAt(std::uint32_t state);
  // Whether a group with outputs is sure to come to its gate, or is there.
  bool hasQueuedOutputs();
  bool allPassed();
  // All have passed, and no graph is left that could replay one.
  bool isEmpty();

 private:
  struct Group {
    std::uint32_t note = 0;
    CallKinds kinds = 0;
    std::uint64_t peers = 0;
    std::uint64_t firstTransfer = 0;
    std::uint64_t firstCollective = 0;
    std::uint64_t lastCollective = 0;
    std::vector<std::span<std::byte>> outputs;
  };

  void describe(Group& group, std::uint32_t note, std::span<const Call> calls, bool withOutputs) const;
  void forgetPassed();
  const Group* find(std::uint32_t state, std::shared_ptr<const Group>& held) const;

  RankFlags& signals_;
  int rank_;
  int ranks_;
  std::mutex mutex_;
  std::uint32_t eagerCount_ = 0;
  std::uint32_t capturedCount_ = 0;
  std::size_t capturedKept_ = 0;
  std::deque<Group> eager_;
  std::vector<Group> spare_;
  std::map<std::uint32_t, std::weak_ptr<const Group>> captured_;
};

}  // namespace tutti::gpu
