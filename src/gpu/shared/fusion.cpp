#include "gpu/shared/fusion.h"

#include <algorithm>

namespace tutti::gpu {
namespace {

// A larger call takes longer than a launch does, and a sweep of its own is quicker.
constexpr std::size_t kMostFusedBytes = kMiB;
constexpr std::size_t kMostBlocks = kMostFusedBytes / FusedWork::kPieceBytes;

std::size_t capacityFor(int ranks) { return std::min(FusedWork::kMostCalls, FusedWork::kMostBuffers / ranks); }

}  // namespace

void countConcurrent(std::span<const Call> calls, int rank, int ranks, std::vector<std::uint8_t>& counts) {
  std::array<Footprint, FusedWork::kMostCalls> recent;
  counts.resize(calls.size());
  for (std::size_t index = 0; index < calls.size(); ++index) {
    const Footprint footprint = footprintOf(calls[index], rank, ranks);
    const std::size_t most = std::min(index, capacityFor(ranks));
    std::uint8_t count = 0;
    while (count < most && !footprint.clashesWith(recent[(index - 1 - count) % recent.size()])) ++count;
    counts[index] = count;
    recent[index % recent.size()] = footprint;
  }
}

void Fusion::begin(FailedWord failed) {
  work_.failed = failed;
  work_.ranks = station_.ranks();
  calls_ = mostTasks_ = 0;
}

void Fusion::add(const ServeWork& work, std::size_t concurrent) {
  const std::size_t crossings = crossingCount(work.shape, work.ranks);
  const std::size_t bytes = work.shape.bytes * crossings;
  const bool fuses = bytes == 0 || (bytes <= kMostFusedBytes && work.shape.op != ReduceOp::PreMulSum);
  if (!fuses || concurrent < calls_ || calls_ == capacityFor(work.ranks)) flush();
  if (!fuses) return station_.launchUnanswered(work, work_.failed);
  for (int rank = 0; rank < work.ranks; ++rank) {
    work_.buffers[calls_ * work.ranks + rank] = {work.buffers[rank].input, work.buffers[rank].output};
  }
  work_.shapes[calls_++] = work.shape;
  mostTasks_ = std::max(mostTasks_, crossings * FusedWork::piecesOf(work.shape));
}

void Fusion::flush() {
  if (calls_ == 0) return;
  const Grid grid{static_cast<int>(std::clamp<std::size_t>(mostTasks_, 1, kMostBlocks)), static_cast<int>(calls_)};
  calls_ = mostTasks_ = 0;
  station_.launch(Kernel::ServeFused, grid, &work_);
}

}  // namespace tutti::gpu
