// Collectives that share kernels, in ways that only the simulator can count or observe.
#include <bit>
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

// Waiting for the other thread's stream stands for a cudaFree, which waits for the whole device.
RANK_TEST(Groups, LeaveNoStreamWaitingForASiblingThatKeepsComing, .ranks = {2, 4}, .needs = kUniform | kSameProcess) {
  constexpr size_t kCalls = 8;
  const Ints values = rank.ints(kCalls, 1);
  const auto sum = [&](size_t call) { MUST(rank.sum({values.data + call, 1})); };
  auto* const siblingsStream =
      std::bit_cast<cudaStream_t>(rank.gatherNumbers(std::bit_cast<int64_t>(rank.stream()))[0]);
  if (rank.index != 1) MUST(ncclGroupStart());
  for (size_t call = 0; call < kCalls; ++call) {
    if (rank.index != 1) {
      sum(call);
      continue;
    }
    sleepMilliseconds(80);
    sum(call);
    rank.synchronize(siblingsStream);
  }
  if (rank.index != 1) MUST(ncclGroupEnd());
  CHECK_ALL(rank, values, rank.size);
  rank.barrier();
}

RANK_TEST(Groups, KeepTheirOrderWhereThreadsShareABuffer, .ranks = {2},
          .needs = kUniform | kSameProcess | kNoSpinning | kAsynchronous) {
  const Ints ones = rank.ints(100'000, 1);
  const Ints result = rank.ints(ones.count, 0);
  auto* const shared =
      std::bit_cast<int32_t*>(rank.gatherNumbers(std::bit_cast<int64_t>(rank.ints(ones.count, 0).data))[0]);
  MUST(ncclGroupStart());
  MUST(ncclReduce(ones.data, shared, ones.count, ncclInt32, ncclSum, 0, rank.comm(), rank.stream()));
  MUST(ncclBroadcast(shared, result.data, ones.count, ncclInt32, 1, rank.comm(), rank.stream()));
  MUST(ncclGroupEnd());
  CHECK_ALL(rank, result, 2);
  rank.barrier();
}

}  // namespace
}  // namespace conformance
