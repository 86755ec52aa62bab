#include "gpu/shared/fusion.h"

#include <algorithm>

namespace tutti::gpu {
namespace {

// A larger call takes longer than a launch does, and a vector kernel of its own is quicker.
constexpr std::size_t kMostFusedBytes = kMiB;
constexpr std::size_t kMostBlocks = kMostFusedBytes / FusedWork::kPieceBytes;

std::size_t capacityFor(int ranks) { return std::min(FusedWork::kMostCalls, FusedWork::kMostBuffers / ranks); }

}  // namespace

void Fusion::begin(bool afterWait) {
  afterWait_ = afterWait;
  work_.ranks = writer_.context.ranks();
  mostTasks_ = 0;
  footprints_.clear();
}

void Fusion::add(const CopyReduceWork& work) {
  const std::size_t ops = copyReduceCount(work.shape, work.ranks);
  const std::size_t bytes = work.shape.bytes * ops;
  const bool fuses =
      bytes == 0 || (bytes <= kMostFusedBytes && work.shape.op != ReduceOp::PreMulSum && !work.runsInOrder());
  if (!fuses) {
    flush();
    CopyReduceWork alone = work;
    alone.completion.failed = refreshFailedWord();
    launchCopyReduce(writer_, alone);
    return;
  }
  added_.clear();
  for (int rank = 0; rank < work.ranks; ++rank) {
    added_.push_back(footprintOf({work.shape, work.buffers[rank].input, work.buffers[rank].output}, rank, work.ranks));
  }
  if (calls() == capacityFor(work.ranks) || addedClashes()) flush();
  work_.shapes[calls()] = work.shape;
  for (int rank = 0; rank < work.ranks; ++rank) {
    work_.buffers[footprints_.size()] = {work.buffers[rank].input, work.buffers[rank].output};
    footprints_.push_back(added_[rank]);
  }
  mostTasks_ = std::max(mostTasks_, ops * FusedWork::piecesOf(work.shape));
}

// The failed word is never cleared, so the last read of it covers the whole series.
FailedWord Fusion::end() {
  flush();
  return work_.failed;
}

bool Fusion::addedClashes() const {
  const auto clash = [](const Footprint& added, const Footprint& other) { return added.clashesWith(other); };
  return std::ranges::find_first_of(added_, footprints_, clash) != added_.end();
}

// Each kernel reads it afresh, so that none starts on the buffers of a peer that has failed meanwhile.
FailedWord Fusion::refreshFailedWord() { return work_.failed = afterWait_ ? fetchFailedWord(writer_) : nullptr; }

void Fusion::flush() {
  if (calls() == 0) return;
  const Grid grid{static_cast<int>(std::clamp<std::size_t>(mostTasks_, 1, kMostBlocks)), static_cast<int>(calls())};
  mostTasks_ = 0;
  footprints_.clear();
  refreshFailedWord();
  writer_.launch(Kernel::Fused, grid, &work_);
}

}  // namespace tutti::gpu
