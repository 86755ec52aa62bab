// Which calls of a group must wait for earlier ones because they use the same memory.
//
// A group reaches an executor as a list of batches, and must give the results of running those one after another. A GPU
// does just that. On a CPU all chains (see Chains) progress together, except where that would change a result.
#pragma once

#include <span>
#include <vector>

#include "plan/call.h"

namespace tutti {

// A copy within the rank waits for no peer, so it must not queue behind a collective that does.
constexpr bool isLocalCopy(const Shape& shape) { return shape.collective == Collective::Local && shape.bytes != 0; }

class Dependencies {
 public:
  Dependencies(int rank, int ranks) : rank_(rank), ranks_(ranks) {}

  // Returns whether any call has to wait.
  bool find(std::span<const Call> calls);
  bool mayStart(int call) const { return awaited_.empty() || areAwaitedDone(call); }
  void noteDone(int call);

 private:
  struct Batch {
    int first;
    int end;
    Footprint hull;
  };
  struct Entry {
    std::size_t awaitedEnd;  // Its part of `awaited_` ends here, and starts where the previous call's ends.
    int batch;
  };

  void findAwaited(std::span<const Call> calls, const Call& call);
  bool areAwaitedDone(int call) const;

  int rank_;
  int ranks_;
  std::vector<Batch> batches_;
  std::vector<Entry> entries_;   // By call.
  std::vector<int> unfinished_;  // A count of calls: for each call, and then for each batch.
  std::vector<int> awaited_;     // Positions in `unfinished_`.
};

}  // namespace tutti
