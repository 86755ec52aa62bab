// Launches a series of collectives for all the ranks on a GPU, with many small ones to a kernel.
#pragma once

#include <vector>

#include "gpu/stream/launch.h"

namespace tutti::gpu {

class Fusion {
 public:
  explicit Fusion(StreamWriter& writer) : writer_(writer) {}

  // `afterWait` if a stream wait on a peer comes before the series.
  void begin(bool afterWait);
  void add(const CopyReduceWork& work);
  // Gives the last kernel's failed word, for the completion that follows.
  FailedWord end();

 private:
  std::size_t calls() const { return footprints_.size() / writer_.context.ranks(); }
  bool addedClashes() const;
  FailedWord refreshFailedWord();
  void flush();

  StreamWriter& writer_;
  bool afterWait_ = false;
  FusedWork work_{};
  std::size_t mostTasks_ = 0;
  std::vector<Footprint> footprints_;  // Of every rank, since threads may pass each other's buffers.
  std::vector<Footprint> added_;
};

}  // namespace tutti::gpu
