// Net plug-ins: how one is found, each version of the ABI, and what follows when one fails. tests/plugin has the
// plug-in.
#include <pthread.h>

#include <thread>
#include <tuple>
#include <utility>

#include "harness/hosts.h"
#include "harness/log.h"

namespace faults {
namespace {

std::string pluginOfVersion(int version) { return PLUGIN_FOLDER "/libnccl-net-v" + std::to_string(version) + ".so"; }

// Ranks on pretend hosts. A process never unloads a plug-in, so these end with the test.
struct PluginJob : Job {
  explicit PluginJob(int ranks, const std::string& plugins = pluginOfVersion(12)) : Job(ranks) {
    giveEachAPretendHost(*this);
    for (int rank = 0; rank < ranks; ++rank) setIn((*this)[rank], "NCCL_NET_PLUGIN", plugins);
    set("NCCL_IB_DISABLE", "1");
    logToErrors(*this);
  }
  PluginJob(const PluginJob&) = delete;
  PluginJob& operator=(const PluginJob&) = delete;
  ~PluginJob() {
    for (int rank = 0; rank < size(); ++rank) {
      if (!(*this)[rank].ended()) (*this)[rank].kill();
    }
  }
};

constexpr auto kLargeSum = [](Rank& rank) { return rank.sum(3'000'001); };
constexpr auto kDestroyComm = [](Rank& rank) { rank.destroy(); };

ncclResult_t sendTo(Rank& rank, int peer, size_t count) {
  return ncclSend(rank.send, count, ncclInt32, peer, rank.comm, rank.stream);
}

Outcome receiveFrom(Rank& rank, int peer, size_t count, int salt = 0) {
  const Outcome outcome = rank.finish(ncclRecv(rank.recv, count, ncclInt32, peer, rank.comm, rank.stream));
  CHECK(outcome.failed() || rank.holdsPattern(rank.recv, count, peer + 1, salt));
  return outcome;
}

FAULT_TEST(Network, IsThePluginInEachVersionOfTheAbi) {
  for (int version = 6; version <= 12; ++version) {
    const PluginJob job(2, pluginOfVersion(version));
    for (int round = 0; round < 2; ++round) {
      const Outcomes joined = job.run([id = job.newId()](Rank& rank) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.trafficClass = 5;
        ncclComm_t made = nullptr;
        const ncclResult_t result =
            ncclCommInitRankConfig(&made, 2, id, std::atoi(std::getenv("NCCL_HOSTID")), &config);
        return rank.adopt(result, made);
      });
      CHECK_ALL(joined, ncclSuccess);
      job.checkWorks();
      CHECK_ALL(job.run(kLargeSum), ncclSuccess);
      job.run(kDestroyComm);
    }
    const std::string log = job[0].errors();
    CHECK_CONTAINS(log, "via NET/Strict/0");
    CHECK_CONTAINS(log, "v" + std::to_string(version) + " connects through device 0 with traffic class " +
                            (version >= 10 ? "5" : "-1"));
    CHECK(!contains(log, "WARN"));
  }
}

FAULT_TEST(Network, IsTheFirstPluginOfTheListThatStarts) {
  const PluginJob job(2, "absent,libm.so.6," + pluginOfVersion(9) + "," + pluginOfVersion(12));
  job.join();
  CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
  job.checkWorks();
  CHECK_EQUAL(
      occurrences(job[0].errors(), "tutti: the net plug-in absent of NCCL_NET_PLUGIN is not on the library path"), 1);
  CHECK_CONTAINS(job[0].errors(), "tutti: the net plug-in libm.so.6 has none of versions 6 to 12");
  CHECK_CONTAINS(job[0].errors(), "v9 connects");
  CHECK(!contains(job[0].errors(), "(v12)"));
}

FAULT_TEST(Network, IsNoPluginIfThatIsRefused) {
  for (const auto& [name, value] : {std::pair{"NCCL_NET_PLUGIN", "None"}, {"NCCL_NET", "Socket"}}) {
    const PluginJob job(2);
    job.set(name, value);
    job.join();
    job.checkWorks();
    CHECK(!contains(job[0].errors(), "Strict"));
  }
}

FAULT_TEST(Network, IsTcpForARankWhosePluginFailsUnlessThatIsAskedForByName) {
  for (const auto& [function, words] : {std::pair{"init", "cannot start: NET/Strict : no fabric was found"},
                                        {"listen", "cannot listen: NET/Strict : the port is down"},
                                        {"connect", "cannot connect: NET/Strict : no route to the peer"},
                                        {"regMr", "cannot register memory: NET/Strict : cannot pin memory"},
                                        {"", "cannot be used: its devices need NCCL's own kernels"}}) {
    const PluginJob job(3);
    job.only({kOdd}).set(*function != '\0' ? "STRICT_NET_FAIL" : "STRICT_NET_OFFLOAD", function);
    job.join();
    CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
    job.checkWorks();
    CHECK_EQUAL(occurrences(job[kOdd].errors(), std::string("tutti: the net plug-in Strict ") + words), 1);
    CHECK_CONTAINS(job[0].errors(), "-> 1[0] [send] via NET/Strict/");
    CHECK_CONTAINS(job[kOdd].errors(), "[send] via NET/Socket/");
    job.run(kDestroyComm);

    job.set("NCCL_NET", "strict");
    CHECK_ALL(job.tryToJoin(), ncclInvalidUsage, "rank 2", "NCCL_NET=strict", words);
  }
  const PluginJob job(2);
  job.set("NCCL_NET", "Libfabric");
  CHECK_ALL(job.tryToJoin(), ncclInvalidUsage, "NCCL_NET=Libfabric", "is named Strict");
}

FAULT_TEST(Network, IsTcpBetweenAPluginAndUcx) {
  const PluginJob job(2);
  job.only({1}).set("NCCL_IB_DISABLE", "0");
  job.only({1}).set("NCCL_NET", "UCX");
  job.only({1}).set("UCX_TLS", "tcp");
  job.only({1}).set("UCX_NET_DEVICES", "lo");
  job.join();
  CHECK_CONTAINS(job[0].errors(), "[send] via NET/Socket/");
  CHECK_ALL(job.run(kSum), ncclInvalidUsage, "NCCL_NET makes rank 1 use UCX, which rank 0 does not");
}

// The first sender has left its call by the time its plug-in fails, so only the receiver can say so.
FAULT_TEST(Network, ErrorsOfAPluginNameItAndBothRanks) {
  for (const size_t count : {10, 100'000}) {
    const PluginJob job(2);
    job.join();
    job.only({0}).set("STRICT_NET_FAIL", "isend");
    job.run([count](Rank& rank) {
      rank.prepare(count);
      return rank.index == 0 ? rank.finish(sendTo(rank, 1, count)) : receiveFrom(rank, 0, count);
    });
    for (const Outcome& outcome : job.run(kAwaitError)) {
      for (const char* part :
           {"rank 0", "rank 1", "the net plug-in Strict cannot send: NET/Strict : the connection was lost"})
        CHECK_CONTAINS(outcome.text(), part);
    }
  }
}

FAULT_TEST(Network, OverAPluginLetsSmallSendsGoBeforeTheirReceives) {
  const PluginJob job(2);
  job.join();
  CHECK_ALL(job.run([](Rank& rank) {
    for (int salt = 0; salt < 8; ++salt) {
      rank.prepare(1024, salt);
      MUST(sendTo(rank, 1 - rank.index, 1024));
    }
    for (int salt = 0; salt < 8; ++salt) MUST(receiveFrom(rank, 1 - rank.index, 1024, salt).result);
  }),
            ncclSuccess);
}

// The plug-in cannot send them until they are received, and its connection may or may not have been made by then.
FAULT_TEST(Network, OverAPluginKeepsTheSmallSendsOfARankThatHasLeft) {
  for (const bool isConnected : {false, true}) {
    const PluginJob job(2);
    job.join();
    if (isConnected) {
      CHECK_ALL(job.run([](Rank& rank) {
        rank.prepare(100'000);
        return rank.index == 0 ? rank.finish(sendTo(rank, 1, 100'000)) : receiveFrom(rank, 0, 100'000);
      }),
                ncclSuccess);
    }
    job[0].start([](Rank& rank) {
      for (int salt = 0; salt < 16; ++salt) {
        rank.prepare(1024, salt);
        MUST(sendTo(rank, 1, 1024));
      }
      std::exit(0);
    });
    CHECK_EQUAL(job[0].awaitEnd(), 0);
    CHECK_ALL({job[1].run([](Rank& rank) {
                for (int salt = 0; salt < 16; ++salt) MUST(receiveFrom(rank, 0, 1024, salt).result);
                return receiveFrom(rank, 0, 1024);
              })},
              ncclRemoteError, "rank 0");
  }
}

FAULT_TEST(Network, OverAPluginOutlivesTheAbortOfAnotherCommunicator) {
  const PluginJob job(2);
  job.join();
  job.joinAgain();
  const auto sumOnSecond = [](Rank& rank) {
    std::swap(rank.comm, rank.second);
    const Outcome outcome = rank.sum(100'000);
    std::swap(rank.comm, rank.second);
    return outcome;
  };
  CHECK_ALL(job.run(sumOnSecond), ncclSuccess);
  job.checkWorks();
  job[0].start(kLargeSum);
  sleepFor(kMoment);
  job[1].run([](Rank& rank) { rank.abort(); });
  CHECK(job[0].finish().failed());
  CHECK_SOON(contains(job[0].errors(), "closing a connection with requests in flight"));
  CHECK_ALL(job.run(sumOnSecond), ncclSuccess);
}

FAULT_TEST(Network, OverAPluginLeavesNothingOpen) {
  const PluginJob job(2);
  const auto useOnce = [&] {
    job.join();
    CHECK_ALL(job.run(kLargeSum), ncclSuccess);
    job.run(kDestroyComm);
  };
  useOnce();
  const Resources before = job[0].resources();
  for (int round = 0; round < 3; ++round) useOnce();
  job[0].checkHoldsNoMoreThan(before);
}

constexpr size_t kDirectCount = 131'072;
constexpr const char* kPins = "NET/Strict : pins GPU memory";
constexpr const char* kReleases = "NET/Strict : releases GPU memory";

constexpr const char* kUsesGpuDirect = " uses GPUDirect for collectives";

struct SimulatedGpuJob : PluginJob {
  explicit SimulatedGpuJob(int ranks) : PluginJob(ranks) {
    skipUnless(options().memory == "sim", "the plug-in can reach only the simulator's GPU memory");
  }
};

// Two ranks that have joined, and give the plug-in their GPU buffers.
struct DirectJob : SimulatedGpuJob {
  DirectJob() : SimulatedGpuJob(2) {
    set("TUTTI_GPU_DIRECT", "1");
    join();
  }
};

constexpr auto kDirectTransfer = [](Rank& rank) {
  rank.prepare(kDirectCount);
  return rank.index == 0 ? rank.finish(sendTo(rank, 1, kDirectCount)) : receiveFrom(rank, 0, kDirectCount);
};

FAULT_TEST(GpuDirect, IsForCollectivesAloneByDefaultAfterOneTrial) {
  const SimulatedGpuJob job(2);
  job.join();
  CHECK_EQUAL(occurrences(job[0].errors(), kPins), 1);
  CHECK_EQUAL(occurrences(job[0].errors(), kReleases), 1);
  CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
  CHECK_ALL(job.run(kDirectTransfer), ncclSuccess);
  for (const int rank : {0, 1}) CHECK_EQUAL(occurrences(job[rank].errors(), kPins), 1);
  CHECK_ALL(job.run(kLargeSum), ncclSuccess);
  for (const int rank : {0, 1}) {
    CHECK_CONTAINS(job[rank].errors(), kUsesGpuDirect);
    CHECK_EQUAL(occurrences(job[rank].errors(), kPins), 2);
    CHECK(!contains(job[rank].errors(), "WARN"));
  }
}

FAULT_TEST(GpuDirect, IsNotTriedIfItIsTurnedOffOrNotOffered) {
  for (const auto& [name, value] :
       {std::pair{"TUTTI_GPU_DIRECT", "0"}, {"NCCL_NET_GDR_LEVEL", "LOC"}, {"STRICT_NET_GPU", "not offered"}}) {
    const SimulatedGpuJob job(2);
    job.set(name, value);
    job.join();
    CHECK_ALL(job.run(kLargeSum), ncclSuccess);
    CHECK_CONTAINS(job[0].errors(), "via NET/Strict/");
    CHECK(!contains(job[0].errors(), kPins));
  }
}

// The defect stays, so a collective that went direct would fail or hang too.
FAULT_TEST(GpuDirect, GivesWayToStagingOnAllRanksIfOneTrialFails) {
  for (const auto& [name, value, why] :
       {std::tuple{"STRICT_NET_GPU", "wrong", "a trial transfer delivered wrong bytes"},
        {"STRICT_NET_GPU", "stuck", "a trial transfer did not end within 3 s"},
        {"STRICT_NET_FAIL", "iflush", "cannot flush GPU memory: NET/Strict : cannot read from the GPU"},
        {"STRICT_NET_FAIL", "regMr of a GPU", "cannot register memory: NET/Strict : cannot pin memory"}}) {
    const SimulatedGpuJob job(3);
    job.only({kOdd}).set(name, value);
    job.join();
    CHECK_ALL(job.run(kLargeSum), ncclSuccess);
    const std::string log = job[kOdd].errors();
    CHECK_CONTAINS(log, "GPUDirect is off for GPU");
    const size_t line = log.find("GPUDirect is off for GPU");
    CHECK_CONTAINS(log.substr(line, log.find('\n', line) - line), why);
    CHECK_CONTAINS(job[0].errors(), "GPUDirect is off for rank 0: rank 2 does not have it");

    job[kOdd].forgetErrors();
    CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
    CHECK_ALL(job.run(kLargeSum), ncclSuccess);
    CHECK_CONTAINS(job[kOdd].errors(), "via NET/Strict/");
    CHECK(!contains(job[kOdd].errors(), kPins) && !contains(job[kOdd].errors(), "WARN"));
    for (int rank = 0; rank < job.size(); ++rank) CHECK(!contains(job[rank].errors(), kUsesGpuDirect));
  }
}

// Rank 1 shares a host with rank 0, so of its peers only rank 2 depends on its trial.
FAULT_TEST(GpuDirect, AndStagingCanBeAtTheTwoEndsOfAConnection) {
  const SimulatedGpuJob job(3);
  setIn(job[1], "NCCL_HOSTID", "0");
  job.only({1}).set("STRICT_NET_GPU", "wrong");
  job.join();
  CHECK_ALL(job.run(kLargeSum), ncclSuccess);
  CHECK_CONTAINS(job[0].errors(), kUsesGpuDirect);
  for (const int rank : {1, 2}) CHECK(!contains(job[rank].errors(), kUsesGpuDirect));
}

FAULT_TEST(GpuDirect, IsNotTriedWhereUcxWouldCopyThroughTheDriver) {
  const SimulatedGpuJob job(2);
  job.set("NCCL_IB_DISABLE", "0");
  job.set("NCCL_NET", "UCX");
  job.set("UCX_TLS", "tcp,cuda_copy");
  job.set("UCX_NET_DEVICES", "lo");
  job.join();
  CHECK_ALL(job.run(kLargeSum), ncclSuccess);
  CHECK_CONTAINS(job[0].errors(), "GPUDirect is off for GPU 0 and UCX on lo: UCX may use TCP");
  CHECK_CONTAINS(job[0].errors(), "via NET/UCX/");
}

// The program may have freed the buffer between the calls, and got other pages at the same address.
FAULT_TEST(GpuDirect, OverAPluginPinsABufferAfreshAfterItsCallHasEnded) {
  const DirectJob job;
  job.set("STRICT_NET_SLOW", "deregMr of a GPU");
  for (int round = 0; round < 2; ++round) CHECK_ALL(job.run(kDirectTransfer), ncclSuccess);
  CHECK_EQUAL(occurrences(job[0].errors(), kPins), 2);
  CHECK_SOON(occurrences(job[0].errors(), kReleases) == 2);
}

FAULT_TEST(GpuDirect, OverAPluginRegistersOneBufferWhileItDeregistersAnother) {
  const DirectJob job;
  job.set("STRICT_NET_SLOW", "deregMr of a GPU");
  CHECK_ALL(job.run(kDirectTransfer), ncclSuccess);
  sleepFor(0.45);  // The second of the buffer's two registrations is then ending.
  CHECK_ALL(job.run([](Rank& rank) {
    std::swap(rank.send, rank.recv);
    return kDirectTransfer(rank);
  }),
            ncclSuccess);
}

FAULT_TEST(GpuDirect, OverAPluginReleasesAGraphsBuffersButNotInItsDestructor) {
  for (const bool outlivesComm : {false, true}) {
    const DirectJob job;
    job[1].start(kDirectTransfer);
    job[0].run([outlivesComm](Rank& rank) {
      rank.prepare(kDirectCount);
      rank.backend.beginCapture(rank.stream);
      MUST(sendTo(rank, 1, kDirectCount));
      std::unique_ptr<conformance::Graph> graph = rank.backend.endCapture(rank.stream);
      graph->launch(rank.stream);
      MUST(rank.finish(ncclSuccess).result);
      if (outlivesComm) rank.destroy();
      std::thread([&] {
        pthread_setname_np(pthread_self(), "graph-callback");
        graph.reset();
      }).join();
    });
    CHECK_ALL({job[1].finish()}, ncclSuccess);
    CHECK_SOON(occurrences(job[0].errors(), kReleases) == 1);
  }
}

// Otherwise the peer's NIC could write over the poison.
FAULT_TEST(GpuDirect, OverAPluginReleasesAFailedCallsBufferBeforeItClosesAnything) {
  const DirectJob job;
  CHECK_ALL(job.run(kDirectTransfer), ncclSuccess);
  CHECK_SOON(occurrences(job[1].errors(), kReleases) == 1);
  job.only({1}).set("STRICT_NET_SLOW", "close");
  job[1].start(kDirectTransfer);
  sleepFor(kMoment);
  job[0].run([](Rank& rank) { rank.abort(); });
  CHECK(job[1].finish().failed());
  CHECK_SOON(contains(job[1].errors(), "closing a connection"));
  const std::string log = job[1].errors();
  CHECK_EQUAL(occurrences(log.substr(0, log.find("closing a connection")), kReleases), 2);
}

FAULT_TEST(GpuDirect, OverAPluginStagesWhatIsNotDeviceMemory) {
  const DirectJob job;
  job[1].start(kDirectTransfer);
  job[0].run([](Rank& rank) {
    std::vector<int32_t> values(kDirectCount);
    for (size_t index = 0; index < values.size(); ++index) values[index] = pattern(index, 0);
    MUST(rank.finish(ncclSend(values.data(), values.size(), ncclInt32, 1, rank.comm, rank.stream)).result);
  });
  CHECK_ALL({job[1].finish()}, ncclSuccess);
  CHECK(!contains(job[0].errors(), kPins));
  CHECK_CONTAINS(job[1].errors(), kPins);
}

}  // namespace
}  // namespace faults
