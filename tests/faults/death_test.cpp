// Ranks that die, leave or abort, and how the rest go on without them.
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "suite.h"

namespace faults {
namespace {

// Long enough for ranks to be well inside a call, and for a death to be noticed.
constexpr double kMoment = 0.15;

constexpr auto kShrinkToSurvivors = [](Rank& rank) { return rank.shrinkToSurvivors(); };

Outcome sumUntilError(Rank& rank, size_t count) {
  for (;;) {
    const ncclResult_t called = rank.enqueueSum(count, rank.comm);
    const Outcome outcome = rank.finish(called);
    if (!outcome.failed()) continue;
    CHECK(rank.holdsPattern(rank.send, count, rank.index + 1));
    // The error may have come after the call had ended.
    const bool complete = rank.holdsPattern(rank.recv, count, rank.triangle());
    if (called == ncclSuccess && !complete) CHECK_POISONED(rank, rank.recv, count);
    return outcome;
  }
}

void checkDeathIsKnown(const Job& job, int victim, const Outcomes& outcomes, double died) {
  CHECK_ALL(outcomes, ncclRemoteError, rankName(victim), "died");
  CHECK_PROMPT(latest(outcomes) - died, 1);
  const Job survivors = job.without(victim);
  survivors.run([victim](Rank& rank) { CHECK(rank.failedRanks() == std::vector{victim}); });
  CHECK_ALL(survivors.run(kSum), ncclRemoteError, rankName(victim), "died");
  for (int rank = 0; rank < survivors.size(); ++rank) {
    CHECK_SOON(contains(survivors[rank].errors(), "died"));
    CHECK_EQUAL(occurrences(survivors[rank].errors(), "tutti: rank "), 1);
  }
}

FAULT_TEST(Death, InALargeLoopReachesEverySurvivor) {
  const size_t count = largeCount();
  for (const int victim : thorough() ? std::vector{0, 1, 2, 3} : std::vector{0, 2}) {
    const Job job = Job::joined(4);
    job.run([count](Rank& rank) { rank.prepare(count); });
    job.start([count](Rank& rank) { return sumUntilError(rank, count); });
    sleepFor(randomUpTo(0.2));
    const double died = job[victim].kill();
    checkDeathIsKnown(job, victim, job.without(victim).finish(), died);
  }
}

FAULT_TEST(Death, ByAFailingExitReachesIdleRanks) {
  for (const bool runHandlers : {true, false}) {
    const Job job = Job::joined(3);
    job.checkWorks();
    job.run([](Rank& rank) { CHECK(rank.failedRanks().empty()); });
    job[1].start([runHandlers](Rank&) { runHandlers ? std::exit(1) : _exit(3); });
    job[1].awaitEnd();
    const double died = now();
    checkDeathIsKnown(job, 1, job.without(1).run(kAwaitError), died);
  }
}

// Forks a child that lingers, and gives its id.
Outcome forkInMidTraffic(Rank& rank) {
  std::jthread traffic([&rank] {
    for (int round = 0; round < 20; ++round) rank.finish(rank.enqueueSum(1000, rank.comm));
  });
  // A child's exit handlers must not speak for its parent. Those of a GPU driver or a sanitizer do not survive a fork.
  const pid_t brief = fork();
  if (brief == 0) options().gpu() || kSanitized ? _exit(0) : std::exit(0);
  const pid_t lingering = forkLingeringChild();
  int status = -1;
  CHECK(waitpid(brief, &status, 0) == brief && status == 0);
  return figureOf(lingering);
}

FAULT_TEST(Death, IsSeenThoughAForkedChildLivesOn) {
  const Job job = Job::joined(3);
  job.checkWorks();
  job.without(0).start([](Rank& rank) {
    for (int round = 0; round < 20; ++round) MUST(rank.sum().result);
  });
  const Outcome forked = job[0].run([](Rank& rank) { return forkInMidTraffic(rank); });
  const Orphan child(job[0], static_cast<pid_t>(forked.figure));
  job.without(0).finish();
  sleepFor(kMoment);
  job.checkWorks();

  job.without(0).start(kSum);
  const double died = job[0].kill();
  checkDeathIsKnown(job, 0, job.without(0).finish(), died);
  CHECK(child.lives());
}

template <class Leave>
void checkLeavingIsHarmlessUntilNeeded(const Leave& leave) {
  const Job job = Job::joined(3);
  job.checkWorks();
  leave(job[0]);
  sleepFor(kMoment);
  const Job rest = job.without(0);
  rest.run([](Rank& rank) {
    CHECK(rank.holdsPattern(rank.recv, 1000, rank.triangle()));
    const ncclResult_t called = rank.index == 1 ? ncclSend(rank.send, 1000, ncclInt32, 2, rank.comm, rank.stream)
                                                : ncclRecv(rank.recv, 1000, ncclInt32, 1, rank.comm, rank.stream);
    MUST(rank.finish(called).result);
    if (rank.index == 2) CHECK(rank.holdsPattern(rank.recv, 1000, 2));
    CHECK(rank.failedRanks().empty());
  });
  for (const int rank : {1, 2}) CHECK(!contains(job[rank].errors(), "tutti: rank"));
  const double start = now();
  const Outcomes outcomes = rest.run(kSum);
  CHECK_ALL(outcomes, ncclRemoteError, "rank 0");
  CHECK_PROMPT(latest(outcomes) - start, 1);
  rest.run([](Rank& rank) { CHECK(rank.failedRanks() == std::vector{0}); });
}

FAULT_TEST(Leaving, ByDestroyIsNoErrorUntilTheRankIsNeeded) {
  checkLeavingIsHarmlessUntilNeeded([](Process& leaver) { leaver.run([](Rank& rank) { rank.destroy(); }); });
}

bool kernelKeepsExitStatuses() {
  utsname system{};
  CHECK(uname(&system) == 0);
  return strverscmp(system.release, "6.15") >= 0;
}

FAULT_TEST(Leaving, ByACleanExitIsNoErrorUntilTheRankIsNeeded) {
  for (const bool runHandlers : {true, false}) {
    // From another host, a bare exit looks like a death.
    if (!runHandlers && options().processesPerHost != 0) continue;
    checkLeavingIsHarmlessUntilNeeded([runHandlers](Process& leaver) {
      leaver.start([runHandlers](Rank&) { runHandlers ? std::exit(0) : _exit(0); });
      // On an older kernel, peers can tell a bare exit from a death only until the process is reaped.
      if (!runHandlers && !kernelKeepsExitStatuses()) sleepFor(1);
      CHECK_EQUAL(leaver.awaitEnd(), 0);
    });
  }
}

FAULT_TEST(Leaving, WaitsForAnExitHandlerThatWasSetBeforeInit) {
  skipUnless(!options().gpu(), "GPU ranks must leave before their runtime shuts down");
  // Only in a new process is the handler older than the library's own.
  closePool();
  const Job job(2);
  job.run([](Rank& rank) {
    const auto sumAndDestroy = [](int /*status*/, void* leaver) {
      MUST(static_cast<Rank*>(leaver)->sum().result);
      static_cast<Rank*>(leaver)->destroy();
      std::fputs("summed at exit\n", stderr);
    };
    CHECK(on_exit(sumAndDestroy, &rank) == 0);
  });
  job.join();
  job.start([](Rank& rank) {
    if (rank.index == 1) sleepFor(kMoment);
    std::exit(0);
  });
  for (const int rank : {0, 1}) {
    CHECK_EQUAL(job[rank].awaitEnd(), 0);
    CHECK_CONTAINS(job[rank].errors(), "summed at exit");
  }
}

// Ends the communicator from a second thread while this one is stuck in it.
Outcome endStuckCall(Rank& rank, ncclResult_t (*end)(ncclComm_t)) {
  ncclComm_t comm = std::exchange(rank.comm, nullptr);
  rank.prepare(1000);
  Outcome ended;
  std::jthread watchdog([&] {
    sleepFor(kMoment);
    const double start = now();
    ended = outcomeOf(end(comm));
    ended.figure = ended.at - start;
  });
  const ncclResult_t called = rank.enqueueSum(1000, comm);
  rank.backend.synchronize(rank.stream);
  watchdog.join();
  if (called == ncclSuccess) CHECK_POISONED(rank, rank.recv, 1000);
  return ended;
}

FAULT_TEST(Abort, OfOneRankFromASecondThreadReturnsAndFailsItsPeers) {
  const Job job = Job::joined(3);
  job[1].start(kSum);
  job[2].start(kAwaitError);
  const Outcome aborted = job[0].run([](Rank& rank) { return endStuckCall(rank, ncclCommAbort); });
  CHECK_ALL({aborted}, ncclSuccess);
  CHECK_PROMPT(aborted.figure, 1);
  const Outcomes outcomes = job.without(0).finish();
  CHECK_ALL(outcomes, ncclRemoteError, "rank 0", "abort");
  CHECK_PROMPT(latest(outcomes) - aborted.at, 1);
}

FAULT_TEST(Abort, OfTwoStuckCommunicatorsInOppositeOrdersReturns) {
  const Job job = Job::joined(2);
  job.joinAgain();
  job.run([](Rank& rank) {
    std::array comms = {std::exchange(rank.comm, nullptr), std::exchange(rank.second, nullptr)};
    if (rank.index == 1) std::swap(comms[0], comms[1]);
    rank.prepare(1000);
    ncclResult_t called = ncclSuccess;
    std::jthread stuck([&] {
      called = rank.enqueueSum(1000, comms[0]);
      rank.backend.synchronize(rank.stream);
    });
    sleepFor(kMoment);
    for (ncclComm_t comm : {comms[1], comms[0]}) {
      const double start = now();
      MUST(ncclCommAbort(comm));
      CHECK_PROMPT(now() - start, 1);
    }
    stuck.join();
    if (called == ncclSuccess) CHECK_POISONED(rank, rank.recv, 1000);
  });
}

FAULT_TEST(Abort, ByDestroyFreesAThreadInsideAHostCall) {
  skipUnless(!options().gpu(), "a GPU call does not keep its thread");
  const Job job = Job::joined(2);
  const Outcome destroyed = job[0].run([](Rank& rank) { return endStuckCall(rank, ncclCommDestroy); });
  CHECK_ALL({destroyed}, ncclSuccess);
  CHECK_PROMPT(destroyed.figure, 2);
  CHECK_ALL(job.without(0).run(kSum), ncclRemoteError, "rank 0");
}

FAULT_TEST(Abort, AndDestroyDoNotWaitForAStoppedPeer) {
  const Job job = Job::joined(3);
  job.checkWorks();
  job[2].stop();
  const double start = now();
  job[0].run([](Rank& rank) { rank.destroy(); });
  job[1].run([](Rank& rank) { rank.abort(); });
  CHECK_PROMPT(now() - start, 2);
  job[2].resume();
}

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

Outcome splitWhole(Rank& rank) {
  ncclComm_t made = nullptr;
  const ncclResult_t result = ncclCommSplit(rank.comm, 0, rank.index, &made, nullptr);
  return rank.adopt(result, made);
}

constexpr auto kSplitWhole = [](Rank& rank) { return splitWhole(rank); };
constexpr auto kRevoke = [](Rank& rank) { MUST(ncclCommRevoke(rank.comm, NCCL_REVOKE_DEFAULT)); };
constexpr auto kSplitAndRevoke = [](Rank& rank) {
  const std::jthread watchdog([&rank] {
    sleepFor(2 * kMoment);
    kRevoke(rank);
  });
  return splitWhole(rank);
};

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
  sleepFor(2 * kMoment);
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
struct Descent {
  Outcome (*make)(Rank&);
  const char* awaited;
  const char* call;
};

constexpr std::array kDescents = {
    Descent{[](Rank& rank) { return shrink(rank, 1, NCCL_SHRINK_DEFAULT); }, "rank 2", "Shrink(without rank 1)"},
    Descent{[](Rank& rank) { return shrink(rank, 1, NCCL_SHRINK_ABORT); }, "rank 2", "Shrink(without rank 1)"},
    Descent{kShrinkToSurvivors, "rank 1 and rank 2", "ShrinkToSurvivors"},
    Descent{growByOne, "rank 1, rank 2 and rank 3", "Grow"}};

FAULT_TEST(Descent, ThatStallsIsReportedByTheParentsNumbersAndEndedByRevoke) {
  for (const Descent& descent : kDescents) {
    const Job job = Job::joined(3, "TUTTI_STALL_REPORT", "0.02");
    job[0].forgetErrors();
    job[0].run([make = descent.make](Rank& rank) {
      const std::jthread watchdog([&rank] {
        sleepFor(kSanitized ? 3 * kMoment : kMoment);
        kRevoke(rank);
      });
      CHECK_ALL({make(rank)}, ncclInvalidUsage, "revoked");
    });
    CHECK_CONTAINS(job[0].errors(), std::string(" s for ") + descent.awaited + " in " + descent.call);
  }
}

FAULT_TEST(Descent, ThatIsRevokedFailsTheRanksThatCame) {
  const Job job = Job::joined(2);
  job[0].start([](Rank& rank) {
    const std::jthread watchdog([&rank] {
      sleepFor(2 * kMoment);
      kRevoke(rank);
    });
    return growByOne(rank);
  });
  CHECK_ALL({job[1].run([](Rank& rank) { return growByOne(rank); })}, ncclRemoteError, "rank 0");
  CHECK_ALL({job[0].finish()}, ncclInvalidUsage, "revoked");
}

FAULT_TEST(Descent, ObeysTheTimeoutOfCalls) {
  const Job job = Job::joined(4);
  job.set("TUTTI_TIMEOUT", kSanitized ? "1" : "0.3");
  CHECK_ALL(job.only({0, 2}).run([](Rank& rank) { return shrink(rank, 1, NCCL_SHRINK_DEFAULT); }), ncclRemoteError,
            "rank 3 did not come to Shrink(without rank 1)", "(TUTTI_TIMEOUT)");
}

FAULT_TEST(Descent, GivesNewcomersTheTimeOfAnInit) {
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
