// When the library frees what it had to keep. Only the simulator lets go of a graph's resources at a known time.
#include "gpu/lifetime/deferred_freer.h"
#include "gpu/shared/memory_pressure.h"
#include "memory.h"
#include "rank.h"

namespace conformance {
namespace {

// A free would wait for the held stream, and the call that comes before its release would wait for the free.
RANK_TEST(Freeing, OfWhatAGraphKeptIsOverOnceANewCommunicatorIsMade, .ranks = {2},
          .needs = kGpu | kAsynchronous | kQueues) {
  const Ints values = rank.ints(1000, rank.index + 1);
  rank.barrier();
  rank.backend.beginCapture(rank.stream());
  MUST(rank.sum(values));
  std::unique_ptr<Graph> graph = rank.backend.endCapture(rank.stream());
  rank.world.reset();
  rank.barrier();
  graph.reset();
  rank.barrier();

  rank.world = rank.join();
  rank.barrier();
  auto hold = rank.backend.hold(rank.stream());
  sleepMilliseconds(120);  // Two of the deferred freer's rounds.
  MUST(rank.sum(values));
  rank.barrier();
  hold.reset();
  CHECK_ALL(rank, values, rank.triangle());
}

RANK_TEST(Freeing, ByAPeerIsAwaitedWhenMemoryRunsOutAfterTheCommunicatorHasGone, .ranks = {2},
          .needs = kProcesses | kUniform, .fresh = true) {
  if (configuration().spinning || configuration().paced || configuration().oneQueue()) return;
  constexpr size_t kBytes = 256 * kMiB;
  Memory memory = rank.allocate(rank.index == 0 ? kBytes : kMiB);
  const Ints values{reinterpret_cast<int32_t*>(memory.get()), 100'000};
  rank.fill(values, rank.index + 1);
  if (rank.index == 1) rank.barrier();  // The last to call maps the other's buffer.
  MUST(rank.sum(values));
  if (rank.index == 0) rank.barrier();
  CHECK_ALL(rank, values, rank.triangle());

  if (rank.index == 1) {
    const tutti::gpu::DeferredFreer::Launch keepsTheMapping;
    rank.barrier();
    rank.barrier();
    sleepMilliseconds(200);
  } else {
    const auto isGivenBack = [before = sim::bytesInUse()] { return sim::bytesInUse() + kBytes / 2 < before; };
    rank.barrier();
    rank.world.reset();
    memory.reset();
    CHECK(!isGivenBack());
    rank.barrier();
    tutti::gpu::MemoryPressure::awaitMemory(isGivenBack);
    CHECK(isGivenBack());
  }
  rank.barrier();
}

}  // namespace
}  // namespace conformance
