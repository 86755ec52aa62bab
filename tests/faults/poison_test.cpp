// What failed and aborted calls leave in their outputs.
#include <cstdlib>
#include <thread>
#include <utility>

#include "suite.h"

namespace faults {
namespace {

FAULT_TEST(Poison, AndTheErrorComeBeforeTheStreamMovesOn) {
  skipUnless(options().gpu(), "host calls return their errors");
  // With one hardware queue only the small count is sure to be poisoned in time.
  for (const size_t count : oneQueue() ? std::vector<size_t>{10} : std::vector<size_t>{10, 100'000}) {
    const Job job = Job::joined(2);
    job[0].run([count](Rank& rank) {
      rank.prepare(2 * count);
      MUST(rank.enqueueSum(count, rank.comm));
      rank.backend.enqueueCopy(rank.recv + count, rank.recv, count * sizeof(int32_t), rank.stream);
    });
    job[1].start([count](Rank& rank) { return rank.sum(count + 1); });
    job[0].start([count](Rank& rank) {
      const Outcome outcome = rank.finish(ncclSuccess);
      CHECK_POISONED(rank, rank.recv, 2 * count);
      return outcome;
    });
    CHECK_ALL(job.finish(), ncclInvalidUsage, "collective 1");
    checkPrintedOnce(job, "collective 1");
  }
}

FAULT_TEST(Poison, CoversEveryQueuedCallButNoSource) {
  skipUnless(options().gpu(), "host calls return their errors");
  constexpr size_t kBlock = 10'240;
  const Job job = Job::joined(2);
  job[0].run([](Rank& rank) {
    rank.prepare(5 * kBlock);
    const auto block = [&rank](int number) { return rank.send + number * kBlock; };
    MUST(ncclAllReduce(block(0), block(0), kBlock, ncclInt32, ncclSum, rank.comm, rank.stream));
    MUST(ncclBroadcast(block(1), block(1), kBlock, ncclInt32, 0, rank.comm, rank.stream));
    MUST(ncclAllGather(block(2), block(2), kBlock, ncclInt32, rank.comm, rank.stream));
    MUST(ncclAllReduce(block(4), rank.recv, kBlock, ncclInt32, ncclSum, rank.comm, rank.stream));
  });
  job[1].run([](Rank& rank) { rank.abort(); });
  job[0].run([](Rank& rank) {
    CHECK_EQUAL(rank.finish(ncclSuccess).result, ncclRemoteError);
    for (const int source : {0, 1, 2, 4}) CHECK(rank.holdsPattern(rank.send + source * kBlock, kBlock, 1));
    CHECK_POISONED(rank, rank.send + 3 * kBlock, kBlock);
    CHECK_POISONED(rank, rank.recv, kBlock);
  });
}

FAULT_TEST(Poison, CoversALargeReceiveFromARankThatDies) {
  skipUnless(options().gpu() && !oneQueue(), "it needs a GPU that can fill a large output in time");
  constexpr size_t kCount = 1'000'000;
  constexpr auto kTransfer = [](Rank& rank) {
    return rank.finish(rank.index == 0 ? ncclRecv(rank.recv, kCount, ncclInt32, 1, rank.comm, rank.stream)
                                       : ncclSend(rank.send, kCount, ncclInt32, 0, rank.comm, rank.stream));
  };
  for (const bool startsSending : {false, true}) {
    const Job job = Job::joined(2);
    job.run([](Rank& rank) { rank.prepare(kCount); });
    CHECK_ALL(job.run(kTransfer), ncclSuccess);
    job.run([](Rank& rank) { rank.prepare(kCount, 1); });
    job[0].run([](Rank& rank) { MUST(ncclRecv(rank.recv, kCount, ncclInt32, 1, rank.comm, rank.stream)); });
    if (startsSending) job[1].start(kTransfer);
    sleepFor(randomUpTo(0.005));
    job[1].kill();
    CHECK_ALL(job.without(1).run(kAwaitError), ncclRemoteError, "rank 1");
    job[0].run([startsSending](Rank& rank) {
      rank.backend.synchronize(rank.stream);
      sleepFor(0.1);  // For any bytes that are still on their way.
      if (!startsSending || !rank.holdsPattern(rank.recv, kCount, 2, 1)) CHECK_POISONED(rank, rank.recv, kCount);
    });
  }
}

// The group would take the simulated GPU many seconds.
FAULT_TEST(Poison, IsNotOverwrittenByTheRestOfALongGroup) {
  skipUnless(options().gpu() && !options().realGpu() && !kSanitized && !oneQueue(), "it needs a slow GPU");
  skipUnless(std::getenv("TUTTI_GPU_PATH") == nullptr && options().processesPerHost == 0, "it needs a shared GPU");
  constexpr size_t kCount = 2'000'000;
  const Job job = Job::joined(2);
  for (const int caller : {0, 1}) {
    job[caller].run([](Rank& rank) {
      rank.prepare(kCount);
      MUST(ncclGroupStart());
      for (int call = 0; call < 1000; ++call) MUST(rank.enqueueSum(kCount, rank.comm));
      MUST(ncclGroupEnd());
    });
  }
  job[0].run([](Rank& rank) {
    rank.abort();
    rank.backend.synchronize(rank.stream);
    sleepFor(0.1);
    CHECK_POISONED(rank, rank.recv, kCount);
  });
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
  CHECK_ALL(job.without(0).run(kSumAfterTheNews), ncclRemoteError, "rank 0");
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

}  // namespace
}  // namespace faults
