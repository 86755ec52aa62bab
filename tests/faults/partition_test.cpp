// Shrinking and ending a communicator while the network has split a job in two.
#include <thread>
#include <utility>

#include "harness/hosts.h"

namespace faults {
namespace {

constexpr auto kShrinkToOwnSide = [](Rank& rank) {
  std::vector<int> excluded = rank.index == kOdd ? std::vector{0, 1} : std::vector{kOdd};
  ncclComm_t made = nullptr;
  const ncclResult_t result =
      ncclCommShrink(rank.comm, excluded.data(), static_cast<int>(excluded.size()), &made, nullptr, NCCL_SHRINK_ABORT);
  if (result == ncclSuccess) rank.abort();
  return rank.adopt(result, made);
};
constexpr auto kShrinkToReachable = [](Rank& rank) { return rank.shrinkToSurvivors(); };

// No call has stalled and no link has been given up, as when the program learns of the partition from outside.
FAULT_TEST(Network, ThatIsSplitLetsOnlyTheMajorityShrinkEvenAfterItHeals) {
  Cluster cluster(3, 1);
  const Job& job = cluster.job;
  job.join();
  job.checkWorks();
  cluster.cutOff(kOdd);
  const Outcomes outcomes = job.run(kShrinkToOwnSide);
  CHECK_ALL(Outcomes(outcomes.begin(), outcomes.begin() + kOdd), ncclSuccess);
  job.without(kOdd).checkWorks();
  CHECK_ALL({outcomes[kOdd]}, ncclRemoteError, "no majority: it has rank 2, but rank 0 and rank 1 may be alive");
  cluster.reconnect(kOdd);
  job[kOdd].run([](Rank& rank) { CHECK_SOON(rank.failedRanks().size() == 2); });
  CHECK_ALL({job[kOdd].run(kShrinkToReachable)}, ncclRemoteError, "no majority");
  job[kOdd].run([](Rank& rank) { MUST(tuttiCommAllowMinority(rank.comm, 1)); });
  CHECK_ALL({job[kOdd].run(kShrinkToReachable)}, ncclSuccess);
  job.only({kOdd}).checkWorks();
}

FAULT_TEST(Network, ThatIsWholeLetsAMinorityLeaveTheOthersOutOnPurpose) {
  const Cluster cluster(3, 1);
  cluster.job.join();
  CHECK_ALL({cluster.job[kOdd].run(kShrinkToOwnSide)}, ncclSuccess);
}

FAULT_TEST(Network, ThatHealsAfterOneSideHasGivenItUpShowsTheOtherNoDeath) {
  Cluster cluster(2, 1);
  const Job& job = cluster.job;
  setIn(job[0], "TUTTI_LINK_TIMEOUT", "2");
  setIn(job[1], "TUTTI_LINK_TIMEOUT", "12");
  job.join();
  job.checkWorks();
  cluster.cutOff(1);
  CHECK_ALL({job[0].run(kAwaitError)}, ncclRemoteError, "unreachable");
  CHECK_ALL({job[0].run(kShrinkToReachable)}, ncclSuccess);
  sleepFor(1);  // For the other side's own probes to go unanswered.
  cluster.reconnect(1);
  CHECK_ALL({job[1].run(kAwaitError)}, ncclRemoteError, "unreachable");
  CHECK_ALL({job[1].run(kShrinkToReachable)}, ncclRemoteError, "no majority");
}

// Its connections stand, so both ranks' broadcasts complete during the outage.
FAULT_TEST(Network, OutageHidesNoMistakeInTheLastCall) {
  Cluster cluster(2, 1);
  const Job& job = cluster.job;
  job.join();
  job.checkWorks();
  cluster.cutOff(1);
  job.start([](Rank& rank) {
    const ncclResult_t result = broadcast(rank, 1, rank.index);
    return outcomeOf(result != ncclSuccess ? result : ncclCommDestroy(std::exchange(rank.comm, nullptr)));
  });
  sleepFor(1);
  cluster.reconnect(1);
  const Outcomes outcomes = job.finish();
  CHECK_ALL({outcomes[outcomes[0].failed() ? 0 : 1]}, ncclInvalidUsage, "called Broadcast(");
}

FAULT_TEST(Network, OutageDoesNotKeepAbortBehindFinalize) {
  Cluster cluster(2, 1);
  cluster.job.join();
  cluster.job.checkWorks();
  cluster.cutOff(1);
  cluster.job[0].run([](Rank& rank) {
    const std::jthread finalizing([comm = rank.comm] { ncclCommFinalize(comm); });
    sleepFor(kTimeToStart);
    const double start = now();
    rank.abort();
    CHECK_PROMPT(now() - start, 2);
  });
  cluster.reconnect(1);
}

}  // namespace
}  // namespace faults
