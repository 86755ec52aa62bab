// A group's transfers all progress together. But code written as one group after another is often wrapped in an outer
// group, so that one thread can run several ranks. If a later inner group sends what an earlier one receives,
// running them together would send stale bytes, so that send starts a new batch. Batches run one after another.
#pragma once

#include <map>
#include <span>
#include <vector>

#include "link/dependencies.h"

namespace tutti::api {

class DependencyBatches {
 public:
  // Call after adding a transfer within an inner group. `innerGroup` differs from one such group to the next.
  void note(std::span<const Call> transfers, std::uint64_t innerGroup);
  // Empty past the last batch.
  std::span<const Call> select(std::span<const Call> transfers, std::size_t batch) const;
  bool areSeveral() const { return !starts_.empty(); }
  void clear();

 private:
  void noteReceived(Footprint::Range range);

  std::vector<std::size_t> starts_;  // Of each batch but the first.
  std::uint64_t innerGroup_ = 0;
  std::size_t innerGroupStart_ = 0;
  // Bounds all that this batch receives. Most sends lie outside it, so `received_` is filled in only once one does not.
  Footprint::Range hull_{};
  std::size_t indexedEnd_ = 0;
  std::map<const std::byte*, const std::byte*> received_;  // By this batch's earlier inner groups: end, then start.
};

}  // namespace tutti::api
