// Launches a series of collectives for all the ranks on a GPU, with many small ones to a kernel.
#pragma once

#include <vector>

#include "gpu/station.h"

namespace tutti::gpu {

// For each call, how many of those just before it may run at the same time as it, as far as this rank's buffers go.
void countConcurrent(std::span<const Call> calls, int rank, int ranks, std::vector<std::uint8_t>& counts);

class Fusion {
 public:
  explicit Fusion(Station& station) : station_(station) {}

  void begin(FailedWord failed);
  // `concurrent` is the least of the ranks' counts.
  void add(const ServeWork& work, std::size_t concurrent);
  void flush();

 private:
  Station& station_;
  FusedWork work_{};
  std::size_t calls_ = 0;
  std::size_t mostTasks_ = 0;
};

}  // namespace tutti::gpu
