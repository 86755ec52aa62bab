// The shape of the tree of relays, which bounds the number of connections of any one process.
#pragma once

#include <vector>

#include "bootstrap/job_id.h"

namespace tutti {

inline constexpr std::size_t kMostRelays = 4;
inline constexpr std::size_t kRelayFanOut = 16;

// Relays are numbered as in a heap, with the bootstrap root as 0. Gives `index` and its ancestors below the root.
inline std::vector<std::size_t> relaysAbove(std::size_t index) {
  std::vector<std::size_t> relays;
  for (; index > 0; index = (index - 1) / kRelayFanOut) relays.push_back(index);
  return relays;
}

// With only one unique id, the tree is built as hosts join: each offers a relay, and the root numbers them in order.
class DynamicRelays {
 public:
  // Gives the relays that the new one's host is to go through, nearest first. There are none for the first 16.
  std::vector<JobId> add(const JobId& relay) {
    std::vector<JobId> route;
    for (const std::size_t index : relaysAbove(ids_.size() / kRelayFanOut)) route.push_back(ids_[index - 1]);
    ids_.push_back(relay);
    return route;
  }

 private:
  std::vector<JobId> ids_;
};

}  // namespace tutti
