// What a call across hosts costs when each rank has a GPU, as the simulator counts it.
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <filesystem>
#include <fstream>
#include <functional>
#include <map>

#include "device.h"
#include "rank.h"

namespace conformance {
namespace {

// What each of this process's TCP connections has received, by descriptor.
std::map<int, size_t> bytesReceived() {
  std::map<int, size_t> bytes;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int fd = std::stoi(entry.path().filename());
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) == 0) bytes[fd] = info.tcpi_bytes_received;
  }
  return bytes;
}

// Between two hosts a rank has one connection for data, which stands for its NIC. The others carry the monitor's
// gossip, which grows with the time that ranks wait and not with the call.
size_t mostBytesReceivedSince(std::map<int, size_t> before) {
  size_t most = 0;
  for (const auto& [fd, bytes] : bytesReceived()) most = std::max(most, bytes - before[fd]);
  return most;
}

bool hasThreadNamed(std::string_view name) {
  return std::ranges::any_of(std::filesystem::directory_iterator("/proc/self/task"), [&](const auto& task) {
    std::string its;
    std::ifstream(task.path() / "comm") >> its;
    return its == name;
  });
}

// The test's plug-in takes GPU memory, and no setting is needed to use that.
bool hasGpuDirect() { return std::getenv("NCCL_NET_PLUGIN") != nullptr; }

// The bytes that this rank's kernels write to host memory for an all-reduce.
size_t stagedForSum(Rank& rank, const Ints& values, ncclComm_t comm) {
  sim::Counters& counters = sim::Device::current().counters;
  counters.pcie.written = 0;
  counters.countsBytes = true;
  MUST(ncclAllReduce(values.data, values.data, values.count, ncclInt32, ncclSum, comm, rank.stream()));
  rank.synchronize();
  counters.countsBytes = false;
  return counters.pcie.written;
}

void checkWithin5Percent(size_t counted, size_t least) {
  CHECK_AT_MOST(least, counted);
  CHECK_AT_MOST(counted, least + least / 20);
}

// With G GPUs on each of H hosts, a reduce-scatter or an all-gather of S bytes has to move (G - 1) / G of them from
// each GPU to the others of its host, and (H - 1) / H of its 1 / G share to other hosts. An all-reduce is one of each.
RANK_TEST(SeveralHosts, MoveEachByteOnceOnEveryRail, .ranks = {16}, .needs = kSeveralGpus | kProcesses,
          .arenaBytes = 24 * kMiB) {
  CHECK(configuration().hostOfRank(7) == 0 && configuration().hostOfRank(8) == 1);
  constexpr size_t kBytes = 8 * kMiB;
  const Ints whole = rank.ints(kBytes / sizeof(int32_t), rank.index + 1);
  const Ints block = rank.ints(whole.count / rank.size, 0);
  sim::Counters& counters = sim::Device::current().counters;
  const auto check = [&](size_t phases, const std::function<ncclResult_t()>& call) {
    const std::map<int, size_t> receivedBefore = bytesReceived();
    rank.barrier();
    for (auto* count : {&counters.nvLink.written, &counters.nvLink.read, &counters.pcie.written, &counters.pcie.read,
                        &counters.launches, &counters.streamWaits, &counters.kernelSignals}) {
      *count = 0;
    }
    counters.countsBytes = true;
    MUST(call());
    rank.synchronize();
    counters.countsBytes = false;
    const size_t share = phases * kBytes / 16;
    checkWithin5Percent(counters.nvLink.written, phases * kBytes / 8 * 7);
    CHECK_EQUAL(counters.nvLink.read.load(), 0);
    // The GPU writes all that is sent, and reads all that is received, so no CPU reduces any of it.
    // With GPUDirect it is the NIC that crosses PCIe, so no kernel touches host memory.
    const size_t staged = hasGpuDirect() ? 0 : share;
    checkWithin5Percent(counters.pcie.written, staged);
    checkWithin5Percent(counters.pcie.read, staged);
    checkWithin5Percent(mostBytesReceivedSince(receivedBefore), share);
    CHECK_EQUAL(counters.launches.load(), 1);
    CHECK_EQUAL(counters.streamWaits.load(), 0);
    CHECK_AT_MOST(counters.kernelSignals.load(), 12);
    rank.barrier();
  };
  check(1, [&] {
    return ncclReduceScatter(whole.data, block.data, block.count, ncclInt32, ncclSum, rank.comm(), rank.stream());
  });
  CHECK_ALL(rank, block, rank.triangle());
  check(1, [&] { return ncclAllGather(block.data, whole.data, block.count, ncclInt32, rank.comm(), rank.stream()); });
  check(2, [&] { return rank.sum(whole); });
  CHECK_ALL(rank, whole, rank.size * rank.triangle());
}

// The calls have far more passes than a stream holds launches. A rank that blocked would never reach the barrier.
RANK_TEST(SeveralHosts, ReturnFromLargeCallsBeforeAPeerMakesThem, .ranks = {3},
          .needs = kSeveralGpus | kProcesses | kSeveralHosts, .arenaBytes = 8 * kMiB) {
  const Ints values = rank.ints(kMiB, 1);
  if (rank.index == 2) rank.barrier();
  for (int call = 0; call < 100; ++call)
    MUST(ncclAllReduce(values.data, values.data, values.count, ncclInt32, ncclMax, rank.comm(), rank.stream()));
  if (rank.index != 2) rank.barrier();
  CHECK_ALL(rank, values, 1);
}

RANK_TEST(SeveralHosts, NeedNoMoreRoomOnTheGpuAfterInit, .ranks = {5},
          .needs = kSeveralGpus | kProcesses | kSeveralHosts, .fresh = true, .arenaBytes = 24 * kMiB) {
  const Ints values = rank.ints(4 * kMiB, rank.index + 1);
  sim::lacks.deviceMemory = true;
  MUST(rank.sum(values));
  CHECK_ALL(rank, values, rank.triangle());
  sim::lacks.deviceMemory = false;
}

// A real driver may hold up an allocation behind another thread's work, which may be waiting for this rank.
RANK_TEST(SeveralHosts, AllocateNothingInTheCollectivesOfThreads, .ranks = {4},
          .needs = kSeveralGpus | kMixed | kSeveralHosts, .arenaBytes = 40 * kMiB) {
  const Ints values = rank.ints(8 * kMiB, 1);
  const size_t block = values.count / rank.size;
  const std::atomic<size_t>& allocations = sim::Device::current().counters.allocations;
  const size_t atInit = allocations;
  CHECK(atInit != 0);
  CHECK_EQUAL(stagedForSum(rank, values, rank.comm()) == 0, hasGpuDirect());
  MUST(ncclAlltoAll(values.data, values.data, block, ncclInt32, rank.comm(), rank.stream()));
  MUST(ncclReduce(values.data, values.data, values.count, ncclInt32, ncclMax, 0, rank.comm(), rank.stream()));
  CHECK_ALL(rank, values, rank.size);
  CHECK_EQUAL(allocations.load(), atInit);
}

RANK_TEST(SeveralHosts, UseGpuDirectOverAPluginOnAGpuThatNeedsAFlush, .ranks = {3},
          .needs = kSeveralGpus | kProcesses | kSeveralHosts, .joined = false, .fresh = true, .arenaBytes = 8 * kMiB) {
  sim::lacks.orderedNicWrites = true;
  const Comm comm = rank.join();
  sim::lacks.orderedNicWrites = false;
  const Ints values = rank.ints(kMiB, rank.index + 1);
  CHECK_EQUAL(stagedForSum(rank, values, comm.get()) == 0, hasGpuDirect());
  CHECK_ALL(rank, values, rank.triangle());
}

// The thread that poisons outputs ends only once the stream has said that it is past its last group.
RANK_TEST(SeveralHosts, FinishAGroupThatEndsInAWaitForASignal, .ranks = {3},
          .needs = kSeveralGpus | kProcesses | kSeveralHosts, .joined = false, .fresh = true) {
  Comm comm = rank.join();
  const Ints values = rank.ints(8, 1);
  ncclWaitSignalDesc_t wanted{1, rank.previous(), 0, 0};
  MUST(ncclGroupStart());
  MUST(ncclAllReduce(values.data, values.data, values.count, ncclInt32, ncclSum, comm.get(), rank.stream()));
  MUST(ncclSignal(rank.next(), 0, 0, 0, comm.get(), rank.stream()));
  MUST(ncclWaitSignal(1, &wanted, comm.get(), rank.stream()));
  MUST(ncclGroupEnd());
  CHECK_ALL(rank, values, rank.size);
  rank.barrier();
  MUST(ncclCommAbort(comm.release()));
  for (int wait = 0; wait < 500 && hasThreadNamed("tutti-poisoner"); ++wait) sleepMilliseconds(10);
  CHECK(!hasThreadNamed("tutti-poisoner"));
}

}  // namespace
}  // namespace conformance
