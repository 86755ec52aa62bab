// Revoking, shrinking and growing: how ranks go on after a fault.
#include <unistd.h>

#include <thread>
#include <utility>

#include "harness/suite.h"

namespace faults {
namespace {

constexpr auto kShrinkToSurvivors = [](Rank& rank) { return rank.shrinkToSurvivors(); };

Outcome shrink(Rank& rank, int excluded, int flags) {
  ncclComm_t made = nullptr;
  const ncclResult_t result = ncclCommShrink(rank.comm, &excluded, 1, &made, nullptr, flags);
  return rank.adopt(result, made);
}

FAULT_TEST(Recovery, ShrinkNeedsNothingOfTheExcludedAndGrowTakesThemBack) {
  const Job job = Job::joined(4);
  job.checkWorks();
  Job rest = job.without(1);
  CHECK_ALL(rest.run([](Rank& rank) { return shrink(rank, 1, NCCL_SHRINK_DEFAULT); }), ncclSuccess);
  rest.checkWorks();
  job[1].run([](Rank& rank) { rank.destroy(); });
  rest.grow(job.only({1}));
  rest.checkWorks();
}

FAULT_TEST(Recovery, ShrinkWithTheAbortFlagFollowsADeath) {
  const Job job = Job::joined(4);
  const Job rest = job.without(0);
  rest.start([](Rank& rank) {
    rank.prepare(1000);
    // On a GPU the call is still waiting when the shrink begins.
    const ncclResult_t called = rank.enqueueSum(1000, rank.comm);
    const Outcome shrunk = shrink(rank, 0, NCCL_SHRINK_ABORT);
    rank.backend.synchronize(rank.stream);
    if (called == ncclSuccess) CHECK_POISONED(rank, rank.recv, 1000);
    return shrunk;
  });
  job[0].kill();
  CHECK_ALL(rest.finish(), ncclSuccess);
  rest.checkWorks();
}

FAULT_TEST(Recovery, RevokeEndsAStuckCallAndLeavesShrinkPossible) {
  const Job job = Job::joined(3);
  const Job rest = job.without(2);
  rest.run([](Rank& rank) {
    rank.prepare(1000);
    ncclResult_t called = ncclSuccess;
    std::jthread stuck([&] { called = rank.enqueueSum(1000, rank.comm); });
    sleepFor(kMoment);
    CHECK_EQUAL(ncclCommRevoke(rank.comm, 1), ncclInvalidArgument);
    MUST(ncclCommRevoke(rank.comm, NCCL_REVOKE_DEFAULT));
    stuck.join();
    rank.backend.synchronize(rank.stream);
    if (called == ncclSuccess) CHECK_POISONED(rank, rank.recv, 1000);
    CHECK_EQUAL(stateOf(rank.comm), ncclSuccess);
    CHECK_EQUAL(rank.enqueueSum(1000, rank.comm), ncclInvalidUsage);
    CHECK(ncclCommFinalize(rank.comm) != ncclSuccess);
  });
  CHECK_ALL(rest.run([](Rank& rank) { return shrink(rank, 2, NCCL_SHRINK_DEFAULT); }), ncclSuccess);
  rest.checkWorks();
}

constexpr auto kRevoke = [](Rank& rank) { MUST(ncclCommRevoke(rank.comm, NCCL_REVOKE_DEFAULT)); };

Outcome revokeDuring(Outcome (*make)(Rank&), Rank& rank) {
  const std::jthread watchdog([&rank] {
    sleepFor(kTimeToStart);
    kRevoke(rank);
  });
  return make(rank);
}

constexpr auto kSplitAndRevoke = [](Rank& rank) { return revokeDuring(splitWhole, rank); };

FAULT_TEST(Recovery, RevokeAndSplitFollowASplitThatTimedOut) {
  const Job job = Job::joined(2, "TUTTI_TIMEOUT", "0.5");
  for (const int rank : {0, 1}) CHECK_ALL({job[rank].run(kSplitWhole)}, ncclRemoteError, "rank 1");
  job.set("TUTTI_TIMEOUT", "60");
  job.run(kRevoke);
  CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
  job.checkWorks();
}

FAULT_TEST(Recovery, RevokeFromASecondThreadEndsASplit) {
  const Job job = Job::joined(2);
  CHECK_ALL({job[0].run(kSplitAndRevoke)}, ncclInvalidUsage, "revoked");
  job[1].run(kRevoke);
  CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
  job.checkWorks();
}

FAULT_TEST(Recovery, RevokeEndsASplitWhoseRanksHaveAllBegun) {
  const Job job = Job::joined(2);
  job[0].start(kSplitWhole);
  sleepFor(kTimeToStart);
  job[0].stop();
  CHECK_ALL({job[1].run(kSplitAndRevoke)}, ncclInvalidUsage, "revoked");
  job[0].resume();
  CHECK_ALL({job[0].finish()}, ncclRemoteError, "rank 1");
  job[0].run(kRevoke);
  CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
  job.checkWorks();
}

Outcome growByOne(Rank& rank) {
  ncclComm_t made = nullptr;
  const ncclResult_t result = ncclCommGrow(rank.comm, rank.size + 1, nullptr, -1, &made, nullptr);
  return rank.adopt(result, made);
}

// A way to make a child, and whom rank 0 of 3 waits for if it alone calls.
struct ChildInit {
  Outcome (*make)(Rank&);
  const char* awaited;
  const char* call;
};

constexpr std::array kChildInits = {
    ChildInit{[](Rank& rank) { return shrink(rank, 1, NCCL_SHRINK_DEFAULT); }, "rank 2", "Shrink(without rank 1)"},
    ChildInit{[](Rank& rank) { return shrink(rank, 1, NCCL_SHRINK_ABORT); }, "rank 2", "Shrink(without rank 1)"},
    ChildInit{kShrinkToSurvivors, "rank 1 and rank 2", "ShrinkToSurvivors"},
    ChildInit{growByOne, "rank 1, rank 2 and rank 3", "Grow"}};

FAULT_TEST(ChildInit, ThatStallsIsReportedByTheParentsNumbersAndEndedByRevoke) {
  for (const ChildInit& init : kChildInits) {
    const Job job = Job::joined(3, "TUTTI_STALL_REPORT", "0.02");
    job[0].forgetErrors();
    job[0].run([make = init.make](Rank& rank) {
      const auto written = [] { return lseek(STDERR_FILENO, 0, SEEK_END); };
      const std::jthread watchdog([&rank, written, before = written()] {
        comesTrue([&] { return written() > before; }, kHangSeconds / 2);
        kRevoke(rank);
      });
      CHECK_ALL({make(rank)}, ncclInvalidUsage, "revoked");
    });
    CHECK_CONTAINS(job[0].errors(), std::string(" s for ") + init.awaited + " in " + init.call);
  }
}

FAULT_TEST(ChildInit, ThatIsRevokedFailsTheRanksThatCame) {
  const Job job = Job::joined(2);
  job[0].start([](Rank& rank) { return revokeDuring(growByOne, rank); });
  CHECK_ALL({job[1].run([](Rank& rank) { return growByOne(rank); })}, ncclRemoteError, "rank 0");
  CHECK_ALL({job[0].finish()}, ncclInvalidUsage, "revoked");
}

FAULT_TEST(ChildInit, ObeysTheTimeoutOfCalls) {
  const Job job = Job::joined(4);
  job.set("TUTTI_TIMEOUT", kSanitized ? "1" : "0.3");
  CHECK_ALL(job.only({0, 2}).run([](Rank& rank) { return shrink(rank, 1, NCCL_SHRINK_DEFAULT); }), ncclRemoteError,
            "rank 3 did not come to Shrink(without rank 1)", "(TUTTI_TIMEOUT)");
}

FAULT_TEST(ChildInit, GivesNewcomersTheTimeOfAnInit) {
  const Job job = Job::joined(1);
  job.set("TUTTI_TIMEOUT", "0.05");
  job.set("TUTTI_INIT_TIMEOUT", "0.3");
  CHECK_ALL(job.run([](Rank& rank) { return growByOne(rank); }), ncclRemoteError, "(TUTTI_INIT_TIMEOUT)");
}

ncclResult_t settle(ncclComm_t comm, ncclResult_t called) {
  if (called != ncclSuccess && called != ncclInProgress) return called;
  CHECK_SOON(stateOf(comm) != ncclInProgress);
  return stateOf(comm);
}

FAULT_TEST(Recovery, RevokeFollowsANonblockingSplitThatFailed) {
  const Job job(2);
  const ncclUniqueId id = job.newId();
  job.startJoining(1, id);
  job[0].run([id](Rank& rank) {
    rank.startJoining(id, 2, 0);
    MUST(settle(rank.comm, ncclInProgress));
    CHECK_EQUAL(ncclCommSplit(rank.comm, 0, 0, &rank.second, nullptr), ncclInProgress);
  });
  CHECK_ALL({job[1].finish()}, ncclSuccess);
  job[1].kill();
  job[0].run([](Rank& rank) {
    CHECK_EQUAL(settle(rank.comm, ncclInProgress), ncclRemoteError);
    MUST(settle(rank.comm, ncclCommRevoke(rank.comm, NCCL_REVOKE_DEFAULT)));
  });
}

FAULT_TEST(Recovery, AShrinkInWhichAnotherRankDiesFailsOnAll) {
  const Job job = Job::joined(4);
  const Job rest = job.only({1, 2});
  rest.start([](Rank& rank) { return shrink(rank, 0, NCCL_SHRINK_ABORT); });
  sleepFor(kMoment);
  const double died = job[3].kill();
  const Outcomes outcomes = rest.finish();
  CHECK_ALL(outcomes, ncclRemoteError);
  CHECK_PROMPT(latest(outcomes) - died, 2);
  job[0].run([](Rank& rank) { rank.abort(); });
  CHECK_ALL(rest.run(kShrinkToSurvivors), ncclSuccess);
  rest.checkWorks();
}

FAULT_TEST(Recovery, SurvivorsAgreeThroughASecondDeathAndGrowBack) {
  Job job = Job::joined(5);
  // The second to die is the first in the shrink, then a later one, then one that never comes to it.
  for (const int second : options().realGpu() && !thorough() ? std::vector{1} : std::vector{1, 2, 3}) {
    job[0].kill();
    CHECK_ALL(job.without(0).run(kSum), ncclRemoteError, "rank 0", "died");
    job[1].start(kShrinkToSurvivors);
    sleepFor(0.02);
    job[2].start(kShrinkToSurvivors);
    sleepFor(0.02);
    job[second].kill();
    if (second != 3) job[3].start(kShrinkToSurvivors);
    job[4].start(kShrinkToSurvivors);
    job = job.without(second).without(0);
    CHECK_ALL(job.finish(), ncclSuccess);
    job.checkWorks();
    job.grow(Job(2));
    job.checkWorks();
  }
}

FAULT_TEST(Recovery, AfterADisagreementKeepsEveryRank) {
  const Job job = Job::joined(3);
  CHECK_ALL(job.run([](Rank& rank) { return rank.sum(100 + rank.index); }), ncclInvalidUsage);
  job.run([](Rank& rank) { CHECK(rank.failedRanks().empty()); });
  CHECK_ALL(job.run(kShrinkToSurvivors), ncclSuccess);
  job.checkWorks();
}

}  // namespace
}  // namespace faults
