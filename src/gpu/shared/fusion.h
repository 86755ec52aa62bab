// Launches a series of collectives for all the ranks on a GPU, with many small ones to a kernel.
#pragma once

#include <vector>

#include "gpu/stream/rank_context.h"

namespace tutti::gpu {

class Fusion {
 public:
  explicit Fusion(RankContext& context) : context_(context) {}

  // `afterWait` if a stream wait on a peer comes before the series.
  void begin(bool afterWait);
  void add(const CopyReduceWork& work);
  // If a wait came before, it then says Done to the ranks in `completed`.
  void end(std::uint32_t completed);

 private:
  std::size_t calls() const { return footprints_.size() / context_.ranks(); }
  bool addedClashes() const;
  FailedWord lookForFailure();
  void flush();

  RankContext& context_;
  bool afterWait_ = false;
  FusedWork work_{};
  std::size_t mostTasks_ = 0;
  std::vector<Footprint> footprints_;  // Of every rank, since threads may pass each other's buffers.
  std::vector<Footprint> added_;
};

}  // namespace tutti::gpu
