// Ranks that die or leave.
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>
#include <utility>

#include "harness/suite.h"

namespace faults {
namespace {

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

// Forks a child that stays alive, and gives its id.
Outcome forkInMidTraffic(Rank& rank) {
  std::jthread traffic([&rank] {
    for (int round = 0; round < 20; ++round) rank.finish(rank.enqueueSum(1000, rank.comm));
  });
  // A child's exit handlers must not speak for its parent. Those of a GPU driver or a sanitizer do not survive a fork.
  const pid_t brief = fork();
  if (brief == 0) options().gpu() || kSanitized ? _exit(0) : std::exit(0);
  const pid_t idleChild = forkIdleChild();
  int status = -1;
  CHECK(waitpid(brief, &status, 0) == brief && status == 0);
  return figureOf(idleChild);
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

}  // namespace
}  // namespace faults
