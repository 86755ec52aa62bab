// Mistakes in a rank's last calls, which no later call can bring to light, and ways of ending that are no mistake.
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "harness/suite.h"

namespace faults {
namespace {

constexpr auto kFinalize = [](Rank& rank) { return outcomeOf(ncclCommFinalize(rank.comm), rank.comm); };
constexpr auto kDestroy = [](Rank& rank) { return outcomeOf(ncclCommDestroy(std::exchange(rank.comm, nullptr))); };

// Each rank makes its last calls and at once ends the communicator, so that the watchdog has no time to check.
template <class Calls>
void checkIsReported(int ranks, const Calls& calls, const char* words) {
  for (const bool finalizes : {true, false}) {
    const Job job = Job::joined(ranks);
    job.checkWorks();
    const Outcomes outcomes = job.run([=](Rank& rank) {
      const ncclResult_t result = calls(rank);
      if (result != ncclSuccess) return outcomeOf(result, rank.comm);
      return finalizes ? kFinalize(rank) : kDestroy(rank);
    });
    const auto reported = std::ranges::find_if(outcomes, &Outcome::failed);
    CHECK(reported != outcomes.end());
    CHECK_CONTAINS(reported->text(), words);
  }
}

FAULT_TEST(LastCall, WithTwoRootsIsReported) {
  for (const int ranks : {2, 4}) {
    checkIsReported(
        ranks, [](Rank& rank) { return broadcast(rank, 1, rank.index); }, "called Broadcast(4 bytes, root ");
  }
}

FAULT_TEST(LastCall, ThatOneRankSkipsIsReported) {
  checkIsReported(
      3, [](Rank& rank) { return rank.index == kOdd ? ncclSuccess : broadcast(rank, 1, 0); }, "rank 2 ");
}

FAULT_TEST(LastCall, ThatIsASendWhichNobodyReceivesIsReported) {
  // The first message opens the connection, after which a second can be sent without the receiver's help.
  const auto sendTwice = [](Rank& rank) {
    if (rank.index == kOdd) return ncclRecv(rank.recv, 1, ncclInt32, 0, rank.comm, rank.stream);
    if (rank.index != 0) return ncclSuccess;
    const ncclResult_t first = ncclSend(rank.send, 1, ncclInt32, kOdd, rank.comm, rank.stream);
    return first != ncclSuccess ? first : ncclSend(rank.send, 1, ncclInt32, kOdd, rank.comm, rank.stream);
  };
  checkIsReported(3, sendTwice, "rank 2 ");
}

FAULT_TEST(LastCall, IsComparedByTheLaterRankIfTheOtherHasLongGone) {
  skipUnless(!options().gpu(), "on a GPU a root waits for the other ranks");
  const Job job = Job::joined(3);
  CHECK_ALL(job.run([](Rank& rank) { return outcomeOf(broadcast(rank, 1, 0)); }), ncclSuccess);
  const double start = now();
  const Outcome first = job[0].run([](Rank& rank) {
    MUST(broadcast(rank, 1, 0));
    return kDestroy(rank);
  });
  CHECK_ALL({first}, ncclSuccess);
  CHECK_PROMPT(first.at - start, 1.5);
  CHECK_ALL(job.only({kOdd}).run(kDestroy), ncclRemoteError, "but rank 0 went on to collective 2, Broadcast(");
  CHECK_CONTAINS(job[kOdd].errors(), "it made 1 collectives");
}

FAULT_TEST(LastCall, ThatALateRankMakesIsNoError) {
  const Job job = Job::joined(3);
  CHECK_ALL(job.run([](Rank& rank) {
    rank.prepare(1);
    if (rank.index == kOdd) sleepFor(0.5);
    MUST(broadcast(rank, 1, 0));
    if (rank.index == 0) MUST(ncclSend(rank.send, 1, ncclInt32, kOdd, rank.comm, rank.stream));
    if (rank.index == kOdd) MUST(ncclRecv(rank.recv, 1, ncclInt32, 0, rank.comm, rank.stream));
    if (rank.index == 1) MUST(ncclCommFinalize(rank.comm));
    return kDestroy(rank);
  }),
            ncclSuccess);
  for (int rank = 0; rank < job.size(); ++rank) CHECK(job[rank].errors().empty());
}

FAULT_TEST(Leaving, FailsNobodyThoughTheDriverAnswersSlowly) {
  skipUnless(options().memory == "sim", "only the simulated driver can be made slow");
  for (const bool destroys : {true, false}) {
    const Job job(3);
    job.only({kOdd}).set("SIMULATE_SLOW_QUERIES", "1");
    job.join();
    job.checkWorks();
    if (destroys) {
      CHECK_ALL({job[kOdd].run(kDestroy)}, ncclSuccess);
    } else {
      job[kOdd].start([](Rank&) { std::exit(0); });
      CHECK_EQUAL(job[kOdd].awaitEnd(), 0);
    }
    sleepFor(kMoment);
    CHECK_ALL(job.without(kOdd).run(kState), ncclSuccess);
  }
}

FAULT_TEST(Finalize, GivesTheErrorOfAFailedCommunicatorAndDestroyDoesNotRepeatIt) {
  const Job job = Job::joined(3);
  job[kOdd].kill();
  const Job survivors = job.without(kOdd);
  survivors.run(kAwaitError);
  CHECK_ALL(survivors.run(kFinalize), ncclRemoteError, "rank 2 ", "died");
  CHECK_ALL(survivors.run(kDestroy), ncclSuccess);
}

FAULT_TEST(Finalize, InAForkedChildLeavesTheParentsRankAlone) {
  skipUnless(!options().gpu(), "a forked child cannot use a GPU");
  const Job job = Job::joined(2);
  job[0].run([](Rank& rank) {
    const pid_t child = fork();
    if (child == 0) _exit(ncclCommFinalize(rank.comm) != ncclSuccess || ncclCommDestroy(rank.comm) != ncclSuccess);
    int status = -1;
    waitpid(child, &status, 0);
    CHECK_EQUAL(status, 0);
  });
  job.checkWorks();
}

}  // namespace
}  // namespace faults
