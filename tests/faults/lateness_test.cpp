// Ranks that make their calls late, or wait for each other in a cycle.
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <thread>
#include <utility>

#include "harness/suite.h"

namespace faults {
namespace {

bool anyRankWrote(const Job& job, const std::string& words) {
  for (int rank = 0; rank < job.size(); ++rank) {
    if (contains(job[rank].errors(), words)) return true;
  }
  return false;
}

FAULT_TEST(Lateness, IsReportedByNameAndIsNoError) {
  const Job job = Job::joined(4, "TUTTI_STALL_REPORT", "1");
  job.checkWorks();
  job.without(kOdd).start(kSum);
  for (const int rank : {0, 1, 3}) {
    CHECK_SOON(contains(job[rank].errors(), " s for rank 2 in collective 2, AllReduce("));
    CHECK_CONTAINS(job[rank].errors(), "tutti: " + rankName(rank) + " of 4 has waited ");
  }
  CHECK(!anyRankWrote(job, "cycle"));
  job[kOdd].start(kSum);
  CHECK_ALL(job.finish(), ncclSuccess);
}

FAULT_TEST(Lateness, OfASkippingOrStoppedRankIsAnErrorUnderATimeout) {
  for (const bool stopped : {false, true}) {
    const Job job = Job::joined(3, "TUTTI_TIMEOUT", "0.5");
    if (stopped) job[kOdd].stop();
    const double start = now();
    const Outcomes outcomes = job.without(kOdd).run(kSum);
    CHECK_ALL(outcomes, ncclRemoteError, "rank 2 in collective 1, AllReduce(");
    CHECK(latest(outcomes) - start > 0.4);
    CHECK_PROMPT(latest(outcomes) - start, 2.5);
    if (stopped) job[kOdd].resume();
    CHECK_ALL(job.only({kOdd}).run(kSumAfterTheError), ncclRemoteError, "rank 2 in collective 1");
  }
}

FAULT_TEST(Lateness, DoesNotAddUpOverTheCallsOfAGroup) {
  const char* path = std::getenv("TUTTI_GPU_PATH");
  skipUnless(path != nullptr && std::string(path) == "peer", "it needs TUTTI_GPU_PATH=peer");
  const Job job = Job::joined(2, "TUTTI_TIMEOUT", "1");
  const Outcomes outcomes = job.run([](Rank& rank) {
    rank.prepare(10);
    if (rank.index == 0) MUST(ncclGroupStart());
    for (int call = 0; call < 8; ++call) {
      if (rank.index == 1) sleepFor(0.2);
      MUST(rank.enqueueSum(10, rank.comm));
    }
    return rank.finish(rank.index == 0 ? ncclGroupEnd() : ncclSuccess);
  });
  CHECK_ALL(outcomes, ncclSuccess);
}

// Rank 0 puts to rank 2, and rank 1 waits for a signal from it.
FAULT_TEST(Lateness, OrDeathEndsOneSidedCallsAcrossHosts) {
  skipUnless(options().processesPerHost != 0, "it needs --per-host");
  for (const bool isKilled : {false, true}) {
    for (const int caller : {0, 1}) {
      const Job job = Job::joined(3, "TUTTI_TIMEOUT", isKilled ? "30" : "0.5");
      static void* memory = nullptr;
      static ncclWindow_t window = nullptr;
      constexpr size_t kBytes = 32 << 20;
      const auto put = [](Rank& rank, size_t bytes) {
        return rank.finish(ncclPutSignal(memory, bytes, ncclInt8, kOdd, window, 0, 0, 0, 0, rank.comm, rank.stream));
      };
      job.run([=](Rank& rank) {
        MUST(ncclMemAlloc(&memory, kBytes));
        MUST(ncclCommWindowRegister(rank.comm, memory, kBytes, &window, 0));
        if (rank.index == 0) MUST(put(rank, 1).result);
      });
      job[kOdd].stop();
      job[caller].start([=](Rank& rank) {
        ncclWaitSignalDesc_t wanted{.opCnt = 1, .peer = kOdd, .sigIdx = 0, .ctx = 0};
        return caller == 0 ? put(rank, kBytes) : rank.finish(ncclWaitSignal(1, &wanted, rank.comm, rank.stream));
      });
      CHECK(!job[caller].repliesWithin(0.1));
      if (isKilled) job[kOdd].kill();
      CHECK_ALL({job[caller].finish()}, ncclRemoteError, "rank 2",
                isKilled      ? "died"
                : caller == 0 ? "in PutSignal"
                              : "in WaitSignal");
      if (!isKilled) job[kOdd].resume();
      (isKilled ? job.without(kOdd) : job).run([](Rank& rank) {
        rank.abort();
        MUST(ncclMemFree(memory));
      });
    }
  }
}

Job joinedWithQuickStallReports() {
  Job job(2);
  job.set("TUTTI_STALL_REPORT", "0.2");
  job.set("TUTTI_TIMEOUT", kSanitized ? "2" : "1");
  job.join();
  return job;
}

FAULT_TEST(Lateness, InACycleAcrossCommunicatorsIsShown) {
  const Job job = joinedWithQuickStallReports();
  job.joinAgain();
  const Outcomes outcomes = job.run([](Rank& rank) {
    ncclComm_t first = rank.index == 0 ? rank.comm : rank.second;
    ncclComm_t last = rank.index == 0 ? rank.second : rank.comm;
    rank.prepare(1000);
    ncclResult_t called = rank.enqueueSum(1000, first);
    if (called == ncclSuccess) called = rank.enqueueSum(1000, last);
    rank.backend.synchronize(rank.stream);
    return outcomeOf(stateOf(first) != ncclSuccess ? stateOf(first) : stateOf(last));
  });
  CHECK_ALL(outcomes, ncclRemoteError);
  CHECK(anyRankWrote(job, "cycle"));
}

FAULT_TEST(Lateness, OnTwoStreamsInOppositeOrdersIsNoCycle) {
  skipUnless(options().gpu() && !oneQueue(), "it needs streams that can overtake each other");
  const Job job = Job::joined(2, "TUTTI_STALL_REPORT", "0.2");
  job.joinAgain();
  job.run([](Rank& rank) {
    Rank other(rank.backend);
    other.adopt(ncclSuccess, std::exchange(rank.second, nullptr));
    const std::array both = {rank.index == 0 ? &rank : &other, rank.index == 0 ? &other : &rank};
    for (int round = 0; round < (thorough() ? 1000 : 30); ++round) {
      for (Rank* own : both) own->prepare(100, round);
      for (Rank* own : both) MUST(own->enqueueSum(100, own->comm));
      for (Rank* own : both) MUST(own->finish(ncclSuccess).result);
      for (Rank* own : both) CHECK(own->holdsPattern(own->recv, 100, 3, round));
    }
    other.destroy();
  });
  CHECK(!anyRankWrote(job, "cycle"));
}

FAULT_TEST(Lateness, OfTwoWhoBothSendFirstEndsOrIsShownAsACycle) {
  for (const size_t count : {size_t{2}, largeCount()}) {
    const Job job = joinedWithQuickStallReports();
    job.run([count](Rank& rank) { rank.prepare(count); });
    const Outcomes outcomes = job.run([count](Rank& rank) {
      const int peer = 1 - rank.index;
      ncclResult_t called = ncclSend(rank.send, count, ncclInt32, peer, rank.comm, rank.stream);
      if (called == ncclSuccess) called = ncclRecv(rank.recv, count, ncclInt32, peer, rank.comm, rank.stream);
      const Outcome outcome = rank.finish(called);
      if (!outcome.failed()) CHECK(rank.holdsPattern(rank.recv, count, peer + 1));
      return outcome;
    });
    if (!outcomes[0].failed() && !outcomes[1].failed()) continue;
    CHECK_ALL(outcomes, ncclRemoteError, "Send(");
    CHECK(anyRankWrote(job, "cycle"));
  }
}

Job joinedOnOneHost(int ranks) {
  skipUnless(!options().gpu() && options().processesPerHost == 0, "only there is a cycle known to be a deadlock");
  return Job::joined(ranks, "TUTTI_STALL_REPORT", "0.15");
}

ncclResult_t receiveFrom(Rank& rank, int peer) { return ncclRecv(rank.recv, 10, ncclInt32, peer, rank.comm, nullptr); }
ncclResult_t sendTo(Rank& rank, int peer) { return ncclSend(rank.send, 10, ncclInt32, peer, rank.comm, nullptr); }

FAULT_TEST(Cycle, OfACollectiveAndReceivesIsAnError) {
  const Outcomes outcomes = joinedOnOneHost(3).run([](Rank& rank) {
    rank.prepare(10);
    return rank.finish(rank.index == 0 ? broadcast(rank, 10, 2) : receiveFrom(rank, rank.index - 1));
  });
  CHECK_ALL(outcomes, ncclInvalidUsage, "deadlock", "rank 0 waits for rank 2 in collective 1, Broadcast(",
            "rank 2 waits for rank 1 in transfer 1, Recv(", "rank 1 waits for rank 0 in transfer 1, Recv(");
}

FAULT_TEST(Cycle, ThatALateRankWillOpenIsNoError) {
  const Job job = joinedOnOneHost(3);
  const auto calls = [](Rank& rank) {
    rank.prepare(10);
    if (rank.index == 1) MUST(receiveFrom(rank, 0));
    MUST(broadcast(rank, 10, 2));
    if (rank.index == 0) MUST(sendTo(rank, 1));
  };
  job.without(2).start(calls);
  for (const int rank : {0, 1}) CHECK_SOON(contains(job[rank].errors(), "has waited"));
  job[2].start(calls);
  CHECK_ALL(job.finish(), ncclSuccess);
}

FAULT_TEST(Cycle, ThroughARequestIsNoErrorSinceAnotherThreadMayOpenIt) {
  const Job job = joinedOnOneHost(2);
  job[1].start([](Rank& rank) {
    rank.prepare(10);
    MUST(receiveFrom(rank, 0));
    MUST(sendTo(rank, 0));
  });
  job[0].start([](Rank& rank) {
    rank.prepare(10);
    const auto transfer = [&rank](auto kind) {
      tuttiCall_t call{};
      call.kind = kind;
      call.sendbuff = rank.send;
      call.recvbuff = rank.recv;
      call.count = 10;
      call.datatype = ncclInt32;
      call.peer = 1;
      tuttiRequest_t request = nullptr;
      MUST(tuttiStart(&call, rank.comm, &request));
      MUST(tuttiWait(&request));
    };
    const std::jthread sender([&] {
      sleepFor(0.3);
      transfer(tuttiCallSend);
    });
    transfer(tuttiCallRecv);
  });
  CHECK_ALL(job.finish(), ncclSuccess);
}

FAULT_TEST(Lateness, CostsTheWaitersNoCore) {
  skipUnless(!kSanitized, "a sanitizer's own work would be measured");
  skipUnless(options().memory != "sim", "the simulated GPU's own work would be measured");
  const Job job = Job::joined(options().gpu() ? 4 : 16);
  job.checkWorks();
  job.without(0).start([](Rank& rank) {
    rank.prepare(1000);
    const double start = now();
    const std::clock_t before = std::clock();
    MUST(rank.enqueueSum(1000, rank.comm));
    // CUDA's own wait would spin.
    while (!rank.backend.isIdle(rank.stream)) sleepFor(0.05);
    const double share = static_cast<double>(std::clock() - before) / CLOCKS_PER_SEC / (now() - start);
    CHECK(rank.holdsPattern(rank.recv, 1000, rank.triangle()));
    CHECK_AT_MOST(share, 0.05);
  });
  sleepFor(thorough() ? 5 : 1.5);
  job[0].start(kSum);
  CHECK_ALL(job.finish(), ncclSuccess);
}

double secondsForCopies(Rank& rank, size_t count) {
  const double start = now();
  for (int copy = 0; copy < 200; ++copy) {
    rank.backend.enqueueCopy(rank.recv, rank.send, count * sizeof(int32_t), rank.stream);
  }
  rank.backend.synchronize(rank.stream);
  return now() - start;
}

// Two ranks share this process, and so the GPU's processors.
Outcome copyBesideALateReceive(Rank& rank) {
  const size_t count = options().realGpu() ? 1 << 24 : 1 << 12;
  Rank receiver(rank.backend);
  Rank sender(rank.backend);
  const std::array devices = {0, 0};
  std::array<ncclComm_t, 2> comms{};
  MUST(ncclCommInitAll(comms.data(), 2, devices.data()));
  receiver.adopt(ncclSuccess, comms[0]);
  sender.adopt(ncclSuccess, comms[1]);
  sender.prepare(1000);
  rank.prepare(count);
  secondsForCopies(rank, count);
  const double alone = secondsForCopies(rank, count);

  Outcome received;
  std::jthread receiving(
      [&] { received = receiver.finish(ncclRecv(receiver.recv, 1000, ncclInt32, 1, receiver.comm, receiver.stream)); });
  sleepFor(1);
  // The send comes only after the copies, so they hang if the receive holds them up.
  const double beside = secondsForCopies(rank, count);
  MUST(sender.finish(ncclSend(sender.send, 1000, ncclInt32, 0, sender.comm, sender.stream)).result);
  receiving.join();
  MUST(received.result);
  CHECK(receiver.holdsPattern(receiver.recv, 1000, 2));
  return figureOf(beside / alone);
}

FAULT_TEST(Lateness, OfASenderLeavesTheGpuToOtherWork) {
  skipUnless(options().gpu() && !oneQueue(), "it needs streams that can overtake each other");
  skipUnless(std::getenv("TUTTI_GPU_PATH") == nullptr, "a forced path is not meant for threads on one card");
  const Outcome outcome = Job(1)[0].run([](Rank& rank) { return copyBesideALateReceive(rank); });
  std::printf("Copies beside a waiting receive took %.2f times as long as alone\n", outcome.figure);
}

}  // namespace
}  // namespace faults
