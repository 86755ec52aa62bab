#include "topo/log/records.h"

#include <span>

namespace tutti::cli::topo {
namespace {

constexpr auto kByKey = [](const Fact& one, const Fact& other) { return one.key() < other.key(); };

}  // namespace

Fact* Facts::findSettled(const Fact& fact) {
  const auto end = facts_.begin() + static_cast<std::ptrdiff_t>(settled_);
  const auto found = std::lower_bound(facts_.begin(), end, fact, kByKey);
  return found != end && found->key() == fact.key() ? &*found : nullptr;
}

bool Facts::add(const Fact& fact) {
  constexpr std::size_t kRecent = 24;
  const auto key = fact.key();
  const std::span recent = std::span(facts_).last(std::min(facts_.size() - settled_, kRecent));
  const auto found =
      std::find_if(recent.rbegin(), recent.rend(), [&](const Fact& other) { return other.key() == key; });
  Fact* known = found != recent.rend() ? &*found : nullptr;
  if (known != nullptr || (known = findSettled(fact)) != nullptr) {
    known->channels |= fact.channels;
    return false;
  }
  facts_.push_back(fact);
  if (facts_.size() > 2 * settled_ + kRecent) all();
  return true;
}

const std::vector<Fact>& Facts::all() {
  if (settled_ == facts_.size()) return facts_;
  const auto fresh = facts_.begin() + static_cast<std::ptrdiff_t>(settled_);
  std::stable_sort(fresh, facts_.end(), kByKey);
  std::inplace_merge(facts_.begin(), fresh, facts_.end(), kByKey);
  settled_ = 0;
  for (const Fact& fact : facts_) {
    if (settled_ > 0 && facts_[settled_ - 1].key() == fact.key()) {
      facts_[settled_ - 1].channels |= fact.channels;
    } else {
      facts_[settled_++] = fact;
    }
  }
  facts_.erase(facts_.begin() + static_cast<std::ptrdiff_t>(settled_), facts_.end());
  return facts_;
}

std::uint64_t Facts::channelsOf(const Fact& fact) {
  all();
  const Fact* known = findSettled(fact);
  return known != nullptr ? known->channels : 0;
}

}  // namespace tutti::cli::topo
