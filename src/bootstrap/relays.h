// The tree of bootstrap roots, which keeps any one of them from serving many hosts.
#pragma once

#include <vector>

#include "bootstrap/job_id.h"

namespace tutti {

inline constexpr std::size_t kMostRelays = 4;
inline constexpr std::size_t kRelayFanOut = 16;

// Numbered bootstrap roots form a tree with 0 at its root. This gives one and those above it, but for the root.
inline std::vector<std::size_t> relaysAbove(std::size_t index) {
  std::vector<std::size_t> relays;
  for (; index > 0; index = (index - 1) / kRelayFanOut) relays.push_back(index);
  return relays;
}

// Where the ids make no such tree, it grows under a bootstrap root as hosts come and offer to convene later ones.
class DynamicRelays {
 public:
  // Gives the earlier ones that this one's host is to report through, nearest first.
  std::vector<JobId> enlist(const JobId& dynamicRelay) {
    std::vector<JobId> route;
    for (const std::size_t index : relaysAbove(ids_.size() / kRelayFanOut)) route.push_back(ids_[index - 1]);
    ids_.push_back(dynamicRelay);
    return route;
  }

 private:
  std::vector<JobId> ids_;
};

}  // namespace tutti
