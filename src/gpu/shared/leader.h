// Launches collectives for all the ranks on a GPU, once this rank has been elected to (see collectives.h).
//
// It puts its stream after every other rank's: by an event where it can claim the rank's offer, and otherwise by
// waiting for Ready. It lets them go the same way: by an event, or by a kernel's completion, which writes Done.
#pragma once

#include "gpu/shared/collective_region.h"
#include "gpu/shared/fusion.h"

namespace tutti::gpu {

class Leader {
 public:
  Leader(SharedGpu& gpu, const CollectiveRegion& region) : gpu_(gpu), region_(region), fusion_(gpu.writer) {}

  // Takes as many of `calls`, whose first has `number`, as every rank has posted, and gives their end. Fails if the
  // ranks' calls differ.
  std::uint64_t begin(std::span<const Call> calls, std::uint64_t number, bool wroteReady);
  // Gives true after the last round.
  bool launchRound();
  // Gives the event that the ranks of the claimed offers are to wait for, or null if there are none.
  const Event* completeOffers();
  void withdrawClaims() noexcept;

 private:
  Post& postOf(int rank, std::size_t index = 0) const { return region_.post(rank, number_ + index); }
  void checkPosts(std::size_t index) const;
  void describeWork(std::size_t index);
  CopyReduceWork::Buffers buffersOf(int rank, const Post& post);
  CompletionWork completionFor(std::uint32_t ranks, FailedWord failed) const;
  void launchOne(bool isLastRound);
  void launchSeries();

  SharedGpu& gpu_;
  StreamWriter& writer_ = gpu_.writer;
  const RankContext& context_ = gpu_.context;
  CollectiveRegion region_;
  Fusion fusion_;

  std::span<const Call> calls_;
  std::uint64_t number_ = 0;
  // Sets of ranks, a bit each.
  std::uint32_t claimed_ = 0;    // Joined by events.
  std::uint32_t flagged_ = 0;    // Joined by flags.
  std::uint32_t finishing_ = 0;  // Those flagged whose series end with `calls_`. The others' Ready stands.
  std::uint32_t staged_ = 0;     // Never the leader, whose kernel reaches its own buffers whatever their kind.
  StagingPlan staging_;
  bool needsFactors_ = false;  // That other processes have published.
  CopyReduceWork work_{};
};

}  // namespace tutti::gpu
