// Shrinking after the network has split a job in two.
#include "harness/hosts.h"

namespace faults {
namespace {

// Rank 2 is cut off. The ranks give up by their own timeout, long before Tutti would give the link up.
FAULT_TEST(Network, ThatIsSplitLetsOnlyTheMajorityShrinkUnlessTheCallerOptsOut) {
  Cluster cluster(3, 1);
  const Job& job = cluster.job;
  job.set("TUTTI_TIMEOUT", "1.5");
  job.join();
  job.checkWorks();
  cluster.cutOff(2);
  CHECK_ALL(job.run(kSum), ncclRemoteError);
  const auto shrink = [](Rank& rank) {
    std::vector<int> excluded = rank.index == kOdd ? std::vector{0, 1} : std::vector{kOdd};
    ncclComm_t made = nullptr;
    const ncclResult_t result = ncclCommShrink(rank.comm, excluded.data(), static_cast<int>(excluded.size()), &made,
                                               nullptr, NCCL_SHRINK_ABORT);
    return rank.adopt(result, made);
  };
  CHECK_ALL(job.without(kOdd).run(shrink), ncclSuccess);
  job.without(kOdd).checkWorks();
  CHECK_ALL({job[kOdd].run(shrink)}, ncclRemoteError, "no majority: it has rank 2, but rank 0 and rank 1 may be alive");
  job[kOdd].run([](Rank& rank) { MUST(tuttiCommAllowMinority(rank.comm, 1)); });
  CHECK_ALL({job[kOdd].run(shrink)}, ncclSuccess);
  job.only({kOdd}).checkWorks();
}

}  // namespace
}  // namespace faults
