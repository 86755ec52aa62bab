// Disjoint sets of small numbers.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

namespace tutti::cli::topo {

class Partition {
 public:
  explicit Partition(std::size_t size) : above_(size) { std::iota(above_.begin(), above_.end(), 0); }

  // The least number in its set.
  int find(int item) {
    while (above_[item] != item) item = above_[item] = above_[above_[item]];
    return item;
  }

  void join(int one, int other) {
    const int first = find(one);
    const int second = find(other);
    above_[std::max(first, second)] = std::min(first, second);
  }

 private:
  std::vector<int> above_;
};

}  // namespace tutti::cli::topo
