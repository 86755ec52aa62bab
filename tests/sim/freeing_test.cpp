// When the library frees what it had to keep. Only the simulator lets go of a graph's resources at a known time.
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

}  // namespace
}  // namespace conformance
