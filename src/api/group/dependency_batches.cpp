#include "api/group/dependency_batches.h"

namespace tutti::api {

void DependencyBatches::note(std::span<const Call> transfers, std::uint64_t innerGroup) {
  const Call& newest = transfers.back();
  if (innerGroup != innerGroup_) {
    for (; innerGroupStart_ + 1 < transfers.size(); ++innerGroupStart_) {
      const Call& earlier = transfers[innerGroupStart_];
      if (earlier.output != nullptr) hull_.enclose({earlier.output, earlier.output + earlier.shape.bytes});
    }
    innerGroup_ = innerGroup;
  }
  if (newest.input == nullptr || !hull_.overlaps({newest.input, newest.input + newest.shape.bytes})) return;
  for (; indexedEnd_ < innerGroupStart_; ++indexedEnd_) {
    const Call& earlier = transfers[indexedEnd_];
    if (earlier.output != nullptr) noteReceived({earlier.output, earlier.output + earlier.shape.bytes});
  }
  const auto candidate = received_.upper_bound(newest.input);
  if (candidate == received_.end() || candidate->second >= newest.input + newest.shape.bytes) return;
  starts_.push_back(innerGroupStart_);
  received_.clear();
  hull_ = {};
}

// A lookup tests only one range, so ranges that overlap are merged.
void DependencyBatches::noteReceived(Footprint::Range range) {
  auto other = received_.lower_bound(range.start);
  for (; other != received_.end() && other->second <= range.end; other = received_.erase(other)) {
    range = {std::min(range.start, other->second), std::max(range.end, other->first)};
  }
  if (range.start != range.end) received_.emplace(range.end, range.start);
}

std::span<const Call> DependencyBatches::select(std::span<const Call> transfers, std::size_t batch) const {
  if (batch > starts_.size()) return {};
  const std::size_t end = batch < starts_.size() ? starts_[batch] : transfers.size();
  return transfers.first(end).subspan(batch == 0 ? 0 : starts_[batch - 1]);
}

void DependencyBatches::clear() {
  starts_.clear();
  innerGroupStart_ = indexedEnd_ = 0;
  hull_ = {};
  if (!received_.empty()) received_.clear();
}

}  // namespace tutti::api
