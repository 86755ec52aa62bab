// Threads that are taken away in the middle of a call: by a signal handler, or by pthread_cancel.
#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <utility>

#include "harness/suite.h"

namespace faults {
namespace {

#ifdef __SANITIZE_THREAD__
constexpr bool kDelaysSignals = true;
#else
constexpr bool kDelaysSignals = false;
#endif

ncclComm_t interruptedComm = nullptr;

void onAlarm(void (*handler)(int)) {
  std::signal(SIGALRM, handler);
  ualarm(static_cast<useconds_t>(kMoment * 1e6), 0);
}

FAULT_TEST(Signal, HandlerThatExitsMayDestroyTheCommunicatorOfTheInterruptedCall) {
  skipUnless(!options().gpu() && !kSanitized, "it needs a call that blocks, and an exit() that runs no sanitizer");
  const Job job = Job::joined(3);
  job[kOdd].start([](Rank& rank) {
    interruptedComm = rank.comm;
    std::atexit([] { ncclCommDestroy(interruptedComm); });
    onAlarm([](int) { std::exit(0); });  // NOLINT(bugprone-signal-handler): programs do it
    rank.sum();
  });
  const double start = now();
  CHECK_EQUAL(job[kOdd].awaitEnd(), 0);
  CHECK_PROMPT(now() - start, 3);
  CHECK_ALL(job.without(kOdd).run(kAwaitError), ncclRemoteError, "rank 2 left with a call under way");
}

FAULT_TEST(Signal, HandlerThatAbortsEndsTheInterruptedCall) {
  skipUnless(!options().gpu() && !kDelaysSignals, "it needs a call that blocks, and signals that come at once");
  const Job job = Job::joined(2);
  CHECK_ALL({job[0].run([](Rank& rank) {
              interruptedComm = std::exchange(rank.comm, nullptr);
              onAlarm([](int) { ncclCommAbort(interruptedComm); });
              return outcomeOf(rank.enqueueSum(10, interruptedComm));
            })},
            ncclRemoteError, "rank 0 aborted");
}

// The handler keeps the thread for a while, as a page fault on a hung file system would.
FAULT_TEST(Signal, HandlerThatKeepsAThreadInsideACallIsAStall) {
  skipUnless(!options().gpu() && !kDelaysSignals, "it needs a call that blocks, and signals that come at once");
  const Job job(3);
  job.set("TUTTI_STALL_REPORT", "0.7");
  job.set("TUTTI_TIMEOUT", "1.5");
  job.join();
  job.run([](Rank& rank) { rank.prepare(largeCount()); });
  job[kOdd].start([](Rank& rank) {
    onAlarm([](int) { sleep(3); });
    return outcomeOf(rank.enqueueSum(largeCount(), rank.comm));
  });
  sleepFor(2 * kMoment);
  const Outcomes outcomes =
      job.without(kOdd).run([](Rank& rank) { return outcomeOf(rank.enqueueSum(largeCount(), rank.comm)); });
  CHECK_ALL(outcomes, ncclRemoteError, "the thread of rank 2 is stuck inside its call", "TUTTI_TIMEOUT");
  CHECK_CONTAINS(job[0].errors(), " s for rank 2 in collective 1, AllReduce(");
  CHECK_CONTAINS(job[kOdd].errors(), " s for its own thread in collective 1, AllReduce(");
  CHECK_ALL({job[kOdd].finish()}, ncclRemoteError);
}

// A group runs its receives from one peer in order, so the last of them waits far longer than the timeout.
FAULT_TEST(Lateness, IsNotCountedWhileDataMoves) {
  skipUnless(!options().gpu(), "on a GPU a group of transfers is one step");
  const Job job = Job::joined(2, "TUTTI_TIMEOUT", "1");
  CHECK_ALL(job.run([](Rank& rank) {
    if (rank.index == 0) MUST(ncclGroupStart());
    for (int message = 0; message < 8; ++message) {
      if (rank.index == 1) sleepFor(0.2);
      MUST(rank.index == 0 ? ncclRecv(rank.recv + message, 1, ncclInt32, 1, rank.comm, rank.stream)
                           : ncclSend(rank.send, 1, ncclInt32, 0, rank.comm, rank.stream));
    }
    return rank.finish(rank.index == 0 ? ncclGroupEnd() : ncclSuccess);
  }),
            ncclSuccess);
}

// Gives what the thread returned.
void* cancelAfterAMoment(void* (*body)(void*), void* argument) {
  pthread_t thread{};
  CHECK_EQUAL(pthread_create(&thread, nullptr, body, argument), 0);
  sleepFor(kTimeToStart);
  pthread_cancel(thread);
  void* result = nullptr;
  pthread_join(thread, &result);
  return result;
}

FAULT_TEST(Cancel, EndsAThreadInInitAndTellsTheRanksThatHadCome) {
  skipUnless(!kSanitized, "the sanitizers lose track of a stack that pthread_cancel unwinds");
  const Job job(3);
  job.join();
  job.run([](Rank& rank) { rank.destroy(); });
  const Resources before = job[1].resources();
  const ncclUniqueId id = job.newId();
  job.startJoining(0, id);
  job[1].run([id](Rank&) {
    static ncclComm_t made = nullptr;
    const auto join = [](void* itsId) -> void* {
      ncclCommInitRank(&made, 3, *static_cast<const ncclUniqueId*>(itsId), 1);
      return nullptr;
    };
    ncclUniqueId copy = id;
    CHECK(cancelAfterAMoment(join, &copy) == PTHREAD_CANCELED);
    CHECK(made == nullptr);
  });
  CHECK_ALL({job[0].finish()}, ncclRemoteError, "rank 1 left before all ranks had come");
  job[1].checkHoldsNoMoreThan(before);
  job.join();
  job.checkWorks();
}

// Reporting the failure prints and sleeps, and either is a cancellation point.
FAULT_TEST(Cancel, WaitsUntilASmallCallHasFailed) {
  skipUnless(!options().gpu() && !kSanitized, "it needs a call that blocks, and no sanitizer");
  const Job job = Job::joined(2);
  job[0].start([](Rank& rank) {
    static ncclResult_t result = ncclSuccess;
    const auto sum = [](void* itsRank) -> void* {
      const Rank& own = *static_cast<Rank*>(itsRank);
      result = own.enqueueSum(2, own.comm);
      pthread_testcancel();
      return nullptr;
    };
    rank.prepare(2);
    CHECK(cancelAfterAMoment(sum, &rank) == PTHREAD_CANCELED);
    CHECK_EQUAL(result, ncclRemoteError);
  });
  sleepFor(kTimeToStart + kMoment);
  job[1].run([](Rank& rank) { rank.abort(); });
  CHECK_ALL({job[0].finish()}, ncclSuccess);
}

FAULT_TEST(Cancel, WaitsUntilADataCallHasReturned) {
  skipUnless(!options().gpu() && !kSanitized, "it needs a call that blocks, and no sanitizer");
  const Job job = Job::joined(3);
  job[kOdd].start([](Rank& rank) {
    const auto sum = [](void* itsRank) -> void* {
      const Rank& own = *static_cast<Rank*>(itsRank);
      own.enqueueSum(1000, own.comm);
      pthread_testcancel();
      return nullptr;
    };
    rank.prepare(1000);
    CHECK(cancelAfterAMoment(sum, &rank) == PTHREAD_CANCELED);
    CHECK(rank.holdsPattern(rank.recv, 1000, rank.triangle()));
  });
  sleepFor(kTimeToStart + kMoment);
  job.without(kOdd).start(kSum);
  CHECK_ALL(job.finish(), ncclSuccess);
}

}  // namespace
}  // namespace faults
