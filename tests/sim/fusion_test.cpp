// How many kernels a group takes, which only the simulator can count.
#include <numeric>

#include "rank.h"
#include "streams.h"

namespace conformance {
namespace {

// More than a rank may post ahead of its peers.
RANK_TEST(Groups, OfManySmallCallsShareKernels, .ranks = {2, 4}, .needs = kAsynchronous | kUniform) {
  constexpr size_t kCalls = 1500;
  constexpr size_t kCount = 8;
  const Ints values = rank.ints(kCalls * kCount, rank.index + 1);
  rank.barrier();
  const int before = sim::kernelsLaunched;
  MUST(ncclGroupStart());
  for (size_t call = 0; call < kCalls; ++call) MUST(rank.sum({values.data + call * kCount, kCount}));
  MUST(ncclGroupEnd());
  const std::vector<int64_t> launches = rank.gatherNumbers(sim::kernelsLaunched - before);
  CHECK_ALL(rank, values, rank.triangle());
  if (configuration().paced) return;
  const int64_t inAll = std::accumulate(launches.begin(), launches.end(), int64_t{0});
  CHECK(inAll > 0);
  CHECK_AT_MOST(configuration().spinning ? launches[rank.index] : inAll, kCalls / 15);
}

}  // namespace
}  // namespace conformance
