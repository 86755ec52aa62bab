// Argument checks, error reports, and the smaller entry points.
#include <nccl_device.h>
#include <tutti.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <set>
#include <thread>

#include "harness/batch.h"

// Checks that a call fails with this code, and leaves a new message that has this word in it.
#define CHECK_REFUSED(call, code, word) \
  (forgetLastError(), CHECK_RESULT(call, code), checkContains(lastErrorInLowerCase(), word, CONFORMANCE_HERE #call))
#define CHECK_INVALID(call, word) CHECK_REFUSED(call, ncclInvalidArgument, word)

namespace conformance {
namespace {

// The last error cannot be cleared, only replaced by one that no check looks for.
void forgetLastError() { ncclGroupEnd(); }

std::string lastErrorInLowerCase() {
  std::string text = ncclGetLastError(nullptr);
  for (char& letter : text) letter = static_cast<char>(std::tolower(letter));
  return text;
}

RANK_TEST(Errors, HaveAStringEach, .ranks = {1}, .joined = false) {
  std::set<std::string> strings;
  for (int code = 0; code <= ncclNumResults; ++code)
    strings.emplace(ncclGetErrorString(static_cast<ncclResult_t>(code)));
  CHECK_EQUAL(strings.size(), ncclNumResults + 1);
  CHECK(!strings.contains(""));
}

RANK_TEST(Errors, AreKeptForTheWholeProcess, .ranks = {1}) {
  std::thread([&rank] { ncclSend(nullptr, 0, ncclInt8, 4711, rank.comm(), rank.stream()); }).join();
  CHECK_CONTAINS(ncclGetLastError(nullptr), "4711");
  rank.checkWorks(rank.comm());
  CHECK_CONTAINS(ncclGetLastError(rank.comm()), "4711");
}

void failOnAnotherThread() {
  std::thread([] { ncclGetVersion(nullptr); }).join();
}

RANK_TEST(Errors, OfAThreadOutlastThoseOfOthersUntilItsNextCall, .ranks = {1}) {
  CHECK_RESULT(ncclSend(nullptr, 0, ncclInt8, 4711, rank.comm(), rank.stream()), ncclInvalidArgument);
  failOnAnotherThread();
  CHECK_CONTAINS(ncclGetLastError(nullptr), "4711");
  CHECK_CONTAINS(ncclGetLastError(rank.comm()), "4711");
  rank.checkWorks(rank.comm());
  CHECK_CONTAINS(ncclGetLastError(nullptr), "version is NULL");
}

RANK_TEST(Errors, OfAGroupNameItsFirst, .ranks = {1}) {
  MUST(ncclGroupStart());
  CHECK_RESULT(ncclSend(nullptr, 0, ncclInt8, 4711, rank.comm(), rank.stream()), ncclInvalidArgument);
  CHECK_RESULT(ncclSend(nullptr, 0, ncclInt8, 4712, rank.comm(), rank.stream()), ncclInvalidArgument);
  failOnAnotherThread();
  CHECK_RESULT(ncclGroupEnd(), ncclInvalidArgument);
  CHECK_CONTAINS(ncclGetLastError(nullptr), "4711");
}

RANK_TEST(Errors, ThatAThreadPolledOutlastThoseOfOthers, .ranks = {2}, .needs = kHost) {
  const Comm comm = rank.join();
  const Ints values = rank.ints(1 + rank.index, 0);
  CHECK_RESULT(rank.sum(values, comm.get(), nullptr), ncclInvalidUsage);
  CHECK_RESULT(stateOf(comm.get()), ncclInvalidUsage);
  failOnAnotherThread();
  CHECK_CONTAINS(ncclGetLastError(nullptr), "count 2");
}

RANK_TEST(Arguments, OfCollectivesAreChecked, .ranks = {1}) {
  ncclComm_t comm = rank.comm();
  cudaStream_t stream = rank.stream();
  void* data = rank.outputs->base();
  for (const size_t count : {0, 1}) {
    for (const int stranger : {-1, 1}) {
      CHECK_INVALID(ncclBroadcast(data, data, count, ncclInt8, stranger, comm, stream), "root");
      CHECK_INVALID(ncclBcast(data, count, ncclInt8, stranger, comm, stream), "root");
      CHECK_INVALID(ncclReduce(data, data, count, ncclInt8, ncclSum, stranger, comm, stream), "root");
      CHECK_INVALID(ncclGather(data, data, count, ncclInt8, stranger, comm, stream), "root");
      CHECK_INVALID(ncclScatter(data, data, count, ncclInt8, stranger, comm, stream), "root");
      CHECK_INVALID(ncclSend(data, count, ncclInt8, stranger, comm, stream), "peer");
      CHECK_INVALID(ncclRecv(data, count, ncclInt8, stranger, comm, stream), "peer");
    }
    CHECK_INVALID(ncclAllReduce(data, data, count, ncclNumTypes, ncclSum, comm, stream), "type");
    CHECK_INVALID(ncclAllGather(data, data, count, ncclNumTypes, comm, stream), "type");
    CHECK_INVALID(ncclAllReduce(data, data, count, ncclInt8, ncclNumOps, comm, stream), "op");
    CHECK_INVALID(ncclReduceScatter(data, data, count, ncclInt8, ncclMaxRedOp, comm, stream), "op");
    CHECK_INVALID(ncclAlltoAll(data, data, count, ncclInt8, nullptr, stream), "comm");
    for (const ncclRedOp_t bitwise : {tuttiBitAnd, tuttiBitOr, tuttiBitXor}) {
      CHECK_INVALID(ncclAllReduce(data, data, count, ncclFloat32, bitwise, comm, stream), "integer");
    }
  }
  CHECK_INVALID(tuttiAllGatherv(data, data, nullptr, nullptr, ncclInt8, comm, stream), "count");
  CHECK_INVALID(tuttiBarrier(nullptr, stream), "comm");
  ncclCollConfig_t unmarked = NCCL_COLLCONFIG_INITIALIZER;
  unmarked.magic = 0;
  CHECK_INVALID(ncclAllGatherConfig(data, data, 1, ncclInt8, comm, stream, &unmarked), "config");
  rank.checkWorks(comm);
}

RANK_TEST(Arguments, OfACallsConfigAreJudgedAsByNccl, .ranks = {2}, .needs = kProcesses) {
  const Ints values = rank.ints(10, 0);
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  const auto sum = [&](const char* algorithms) {
    config.algSelection = algorithms;
    rank.fill(values, rank.index + 1);
    const ncclResult_t result = ncclAllReduceConfig(values.data, values.data, values.count, ncclInt32, ncclSum,
                                                    rank.comm(), rank.stream(), &config);
    CHECK_ALL(rank, values, result == ncclSuccess ? rank.triangle() : rank.index + 1);
    return result;
  };
  config.minCTAs = config.maxCTAs = 0;
  for (const char* honoured : {"", "ring", "NVLS, Tree_LL128", "^symk", "ring+^ring_ll"}) MUST(sum(honoured));
  for (const char* impossible : {"nvls", "pat", "ring+tree", "^ring+^tree", ","})
    CHECK_INVALID(sum(impossible), "leaves no");
  for (const char* unknown : {"ring,spiral", "^"}) CHECK_INVALID(sum(unknown), "no algorithm");
  config.forceAlgSelection = 0;
  MUST(sum("spiral"));

  // The structure of release 2.31 ends before the event.
  config.size = offsetof(ncclCollConfig_t, launchCompletionEvent);
  config.version = NCCL_VERSION(2, 31, 2);
  config.launchCompletionEvent = reinterpret_cast<cudaEvent_t>(&config);
  MUST(sum(nullptr));
  config.CTAPolicy = 4;
  CHECK_INVALID(sum(nullptr), "ctapolicy");
}

RANK_TEST(Arguments, ThatOverflowASizeAreRefused, .ranks = {2}) {
  ncclComm_t comm = rank.comm();
  cudaStream_t stream = rank.stream();
  void* data = rank.outputs->base();
  const size_t half = SIZE_MAX / 2 + 1;
  const std::vector<size_t> halves = {half, half};
  CHECK_RESULT(ncclAllReduce(data, data, half, ncclFloat16, ncclSum, comm, stream), ncclInvalidArgument);
  CHECK_RESULT(ncclSend(data, half, ncclFloat64, rank.next(), comm, stream), ncclInvalidArgument);
  CHECK_RESULT(ncclAllGather(data, data, half, ncclInt8, comm, stream), ncclInvalidArgument);
  CHECK_RESULT(tuttiAllGatherv(data, data, halves.data(), nullptr, ncclInt8, comm, stream), ncclInvalidArgument);
  rank.checkWorks(comm);
}

RANK_TEST(Arguments, OfInitsAndQueriesAreChecked, .ranks = {1}) {
  ncclUniqueId id;
  ncclComm_t comm = nullptr;
  int number = 0;
  MUST(ncclGetUniqueId(&id));
  CHECK_INVALID(ncclGetUniqueId(nullptr), "null");
  CHECK_INVALID(ncclGetVersion(nullptr), "null");
  CHECK_INVALID(ncclCommInitRank(nullptr, 1, id, 0), "null");
  CHECK_INVALID(ncclCommInitRank(&comm, 0, id, 0), "rank");
  CHECK_INVALID(ncclCommInitRank(&comm, 2, id, 2), "rank");
  CHECK_INVALID(ncclCommInitRank(&comm, 2, id, -1), "rank");
  CHECK_INVALID(ncclCommInitAll(&comm, -1, nullptr), "-1");
  CHECK_INVALID(ncclCommCount(nullptr, &number), "comm");
  CHECK_INVALID(ncclCommCount(rank.comm(), nullptr), "null");
  CHECK_INVALID(ncclCommUserRank(rank.comm(), nullptr), "null");
  CHECK_INVALID(ncclCommCuDevice(rank.comm(), nullptr), "null");
  CHECK_INVALID(ncclCommGetAsyncError(rank.comm(), nullptr), "null");
  CHECK_INVALID(tuttiCommIsGpu(rank.comm(), nullptr), "null");

  Comm owner = joinAlone();
  ncclComm_t destroyed = owner.get();
  owner.reset();
  CHECK_INVALID(ncclCommUserRank(destroyed, &number), "comm");
  CHECK_INVALID(ncclCommDestroy(destroyed), "comm");
}

RANK_TEST(Arguments, OnTheHostIncludeNoRealStream, .ranks = {1}, .needs = kHost) {
  int notAStream = 0;
  CHECK_INVALID(rank.sum(rank.ints(1, 0), rank.comm(), reinterpret_cast<cudaStream_t>(&notAStream)), "stream");
}

RANK_TEST(Arguments, IncludeAnOperatorOnlyWithItsTypeAndWhileItLives, .ranks = {1}) {
  const Ints values = rank.ints(10, 7);
  const auto apply = [&](ncclRedOp_t op, ncclDataType_t type) {
    return ncclAllReduce(values.data, values.data, values.count, type, op, rank.comm(), rank.stream());
  };
  std::vector<ncclRedOp_t> ops(100);
  for (int32_t scalar = 0; scalar < 100; ++scalar) {
    MUST(ncclRedOpCreatePreMulSum(&ops[scalar], &scalar, ncclInt32, ncclScalarHostImmediate, rank.comm()));
  }
  CHECK_INVALID(apply(ops[3], ncclFloat32), "type");
  MUST(apply(ops[3], ncclInt32));
  MUST(apply(ops[99], ncclInt32));
  CHECK_ALL(rank, values, 7 * 3 * 99);
  for (const ncclRedOp_t op : ops) MUST(ncclRedOpDestroy(op, rank.comm()));
  CHECK_INVALID(apply(ops[3], ncclInt32), "op");
  CHECK_INVALID(ncclRedOpDestroy(ops[3], rank.comm()), "op");
  CHECK_INVALID(ncclRedOpDestroy(ncclSum, rank.comm()), "op");
}

RANK_TEST(Features, ThatAreMissingSaySo, .ranks = {1}) {
  ncclComm_t comm = rank.comm();
  const ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  ncclDevComm deviceComm{};
  if (!configuration().gpu())
    CHECK_REFUSED(ncclDevCommCreate(comm, &requirements, &deviceComm), ncclInvalidUsage, "gpu");
  rank.checkWorks(comm);
}

RANK_TEST(Features, AreListedInTheProperties, .ranks = {2}) {
  ncclCommProperties properties = NCCL_COMM_PROPERTIES_INITIALIZER;
  MUST(ncclCommQueryProperties(rank.comm(), &properties));
  CHECK_EQUAL(properties.rank, rank.index);
  CHECK_EQUAL(properties.nRanks, rank.size);
  CHECK_EQUAL(properties.cudaDev, rank.device);
  CHECK_EQUAL(properties.deviceApiSupport, configuration().gpu() && !configuration().oddOnCpu);
  CHECK(!properties.multimemSupport && !properties.cftSupport);
  CHECK_EQUAL(properties.commHash, rank.gatherNumbers(properties.commHash)[0]);
  CHECK_EQUAL(properties.ginSupport[NCCL_GIN_TYPE_PROXY], properties.ginType == NCCL_GIN_TYPE_PROXY);
  CHECK_EQUAL(ncclTeamCft(rank.comm()).nRanks, 1);
}

// PyTorch aborts a parent as soon as its own rank has the child, when other ranks may still be making theirs.
template <class Make>
Comm replaceByChild(Comm parent, Make make) {
  ncclComm_t child = nullptr;
  MUST(settle(parent.get(), make(parent.get(), &child)));
  MUST(settle(std::atomic_ref(child).load(), ncclInProgress));
  MUST(ncclCommAbort(parent.release()));
  return Comm(child);
}

// As reconfigure() of PyTorch's nccl2 back end does it: the last rank is shrunk away, and comes back as a new one.
RANK_TEST(Reconfiguring, AbortsEachParentAtOnce, .ranks = {3, 4}, .joined = false) {
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  int last = rank.size - 1;
  Comm comm = rank.join(&config);
  for (int round = 0; round < configuration().rounds(16); ++round) {
    if (round % 2 == 1) MUST(settle(comm.get(), ncclCommRevoke(comm.get(), NCCL_REVOKE_DEFAULT)));
    if (rank.index == last) {
      MUST(ncclCommAbort(comm.release()));
    } else {
      comm = replaceByChild(std::move(comm), [&](ncclComm_t parent, ncclComm_t* child) {
        return ncclCommShrink(parent, &last, 1, child, &config, NCCL_SHRINK_ABORT);
      });
    }
    ncclUniqueId id{};
    if (rank.index == 0) MUST(ncclCommGetUniqueId(comm.get(), &id));
    auto words = std::bit_cast<std::array<int64_t, sizeof id / sizeof(int64_t)>>(id);
    for (int64_t& word : words) word = rank.gatherNumbers(word)[0];
    id = std::bit_cast<ncclUniqueId>(words);
    if (rank.index == last) {
      ncclComm_t joined = nullptr;
      const ncclResult_t result = ncclCommGrow(nullptr, rank.size, &id, last, &joined, &config);
      MUST(settle(joined, result));
      comm.reset(joined);
    } else {
      comm = replaceByChild(std::move(comm), [&](ncclComm_t parent, ncclComm_t* child) {
        return ncclCommGrow(parent, rank.size, nullptr, -1, child, &config);
      });
    }
    rank.checkWorks(comm.get());
  }
}

RANK_TEST(Memory, FromTheLibraryCanBeRegisteredAndUsed, .ranks = {2}) {
  constexpr size_t kBytes = 3 * kMiB + 4;
  void* memory = nullptr;
  MUST(ncclMemAlloc(&memory, kBytes));
  CHECK_EQUAL(reinterpret_cast<uintptr_t>(memory) % NCCL_WIN_REQUIRED_ALIGNMENT, 0);
  const Ints values{static_cast<int32_t*>(memory), kBytes / sizeof(int32_t)};
  rank.fill(values, rank.index + 1);

  // Registering is local, so one rank may do it alone.
  void* registration = nullptr;
  if (rank.index == 0) MUST(ncclCommRegister(rank.comm(), memory, kBytes, &registration));
  rank.barrier();
  MUST(rank.sum(values));
  CHECK_ALL(rank, values, rank.triangle());
  rank.barrier();
  MUST(ncclCommDeregister(rank.comm(), registration));
  std::thread([memory] { CHECK_RESULT(ncclMemFree(memory), ncclSuccess); }).join();
  CHECK_RESULT(ncclMemFree(nullptr), ncclSuccess);
}

RANK_TEST(Memory, IsAccountedForAndCanBeSuspended, .ranks = {2}) {
  const auto statistic = [&rank](ncclCommMemStat_t which) {
    uint64_t value = UINT64_MAX / 2;
    MUST(ncclCommMemStats(rank.comm(), which, &value));
    return value;
  };
  rank.checkWorks(rank.comm());
  CHECK_EQUAL(statistic(ncclStatGpuMemTotal), statistic(ncclStatGpuMemSuspend) + statistic(ncclStatGpuMemPersist));
  CHECK_AT_MOST(statistic(ncclStatGpuMemTotal), configuration().gpu() ? 32 * kMiB : 0);
  CHECK_EQUAL(statistic(ncclStatGpuMemSuspended), 0);
  CHECK_RESULT(ncclCommMemStats(rank.comm(), ncclStatGpuMemTotal, nullptr), ncclInvalidArgument);
  for (int round = 0; round < 2; ++round) {
    MUST(ncclCommSuspend(rank.comm(), NCCL_SUSPEND_MEM));
    CHECK_EQUAL(statistic(ncclStatGpuMemSuspended), 1);
    MUST(ncclCommResume(rank.comm()));
    CHECK_EQUAL(statistic(ncclStatGpuMemSuspended), 0);
    rank.checkWorks(rank.comm());
  }
}

}  // namespace
}  // namespace conformance
