// What only GPU ranks have: stream order, graphs, and kinds of memory.
#include <array>
#include <cstdio>
#include <thread>

#include "harness/batch.h"

namespace conformance {
namespace {

// Long enough for work that wrongly ignores a held stream to have run.
constexpr int kHeadStartMilliseconds = 20;

void enqueueCopy(const Rank& rank, const Ints& to, const Ints& from, cudaStream_t stream) {
  rank.backend.enqueueCopy(to.data, from.data, from.count * sizeof(int32_t), stream);
}

// Ends a hold once every rank has made its calls, which proves that none of those calls waited for the stream.
void releaseTogether(const Rank& rank, std::unique_ptr<Hold> hold) {
  rank.barrier();
  sleepMilliseconds(kHeadStartMilliseconds);
  hold.reset();
}

RANK_TEST(Streams, OrderACallBetweenItsProducerAndConsumer, .ranks = {1, 3}, .needs = kGpu | kAsynchronous) {
  for (const size_t count : {10, 200'000}) {
    const Ints source = rank.ints(count, rank.index + 1);
    const Ints values = rank.ints(count, 0);
    const Ints result = rank.ints(count, 0);
    rank.barrier();
    auto hold = rank.index == rank.size - 1 ? rank.backend.hold(rank.stream()) : nullptr;
    enqueueCopy(rank, values, source, rank.stream());
    MUST(rank.sum(values));
    enqueueCopy(rank, result, values, rank.stream());
    CHECK(!rank.backend.isIdle(rank.stream()));
    releaseTogether(rank, std::move(hold));
    CHECK_ALL(rank, result, rank.triangle());
  }
}

RANK_TEST(Streams, KeepASendersBufferUntilItHasBeenRead, .ranks = {2}, .needs = kGpu | kAsynchronous) {
  const Ints values = rank.ints(300'000, rank.index + 1);
  const Ints later = rank.ints(values.count, -1);
  rank.barrier();
  auto hold = rank.index == 1 ? rank.backend.hold(rank.stream()) : nullptr;
  if (rank.index == 0) {
    MUST(ncclSend(values.data, values.count, ncclInt32, 1, rank.comm(), rank.stream()));
    enqueueCopy(rank, values, later, rank.stream());
  } else {
    MUST(ncclRecv(values.data, values.count, ncclInt32, 0, rank.comm(), rank.stream()));
  }
  releaseTogether(rank, std::move(hold));
  CHECK_ALL(rank, values, rank.index == 0 ? -1 : 1);
}

RANK_TEST(Streams, LetCallsReturnBeforeALateProcessComes, .ranks = {3}, .needs = kGpu | kProcesses,
          .arenaBytes = 8 * kMiB) {
  const Batch batch(rank, oneOfEach(5000, rank.size));
  const bool late = rank.index == 1;
  rank.barrier();
  if (late) rank.barrier();
  batch.issueAll(rank.stream());
  if (!late) rank.barrier();
  batch.verify();
}

RANK_TEST(Streams, LetCallsReturnInTheEndBeforeALateThreadComes, .ranks = {2},
          .needs = kGpu | kAsynchronous | kQueuesIfThreads) {
  const Ints values = rank.ints(5000, rank.index + 1);
  rank.barrier();
  if (rank.index == 1) rank.barrier();
  MUST(rank.sum(values));
  if (rank.index == 0) rank.barrier();
  CHECK_ALL(rank, values, rank.triangle());
}

RANK_TEST(Streams, ThatDifferBetweenCallsStillOrderThem, .ranks = {2}, .needs = kGpu | kAsynchronous) {
  const Stream second = rank.newStream();
  const Ints values = rank.ints(1000, rank.index + 1);
  rank.barrier();
  auto hold = rank.backend.hold(rank.stream());
  MUST(rank.sum(values));
  MUST(ncclAllReduce(values.data, values.data, values.count, ncclInt32, ncclProd, rank.comm(), second.get()));
  releaseTogether(rank, std::move(hold));
  rank.synchronize(second.get());
  CHECK_ALL(rank, values, rank.triangle() * rank.triangle());
}

RANK_TEST(Streams, InOneGroupAllWaitForEachOther, .ranks = {2}, .needs = kGpu | kAsynchronous) {
  const Stream second = rank.newStream();
  const Ints source = rank.ints(1000, rank.index + 1);
  const Ints first = rank.ints(1000, 0);
  const Ints other = rank.ints(1000, 10);
  const Ints result = rank.ints(1000, 0);
  rank.barrier();
  // The input of the call on one stream is produced on the other, and its output is consumed there.
  auto hold = rank.backend.hold(second.get());
  enqueueCopy(rank, first, source, second.get());
  MUST(ncclGroupStart());
  MUST(rank.sum(first));
  MUST(rank.sum(other, rank.comm(), second.get()));
  MUST(ncclGroupEnd());
  enqueueCopy(rank, result, first, second.get());
  releaseTogether(rank, std::move(hold));
  rank.synchronize(second.get());
  CHECK_ALL(rank, result, rank.triangle());
  CHECK_ALL(rank, other, 10 * rank.size);
}

using StreamPair = std::array<Stream, 2>;

// Whether each of all ranks' streams runs while all the others are held.
bool overtakeEachOther(const Rank& rank, const StreamPair& streams, const Ints& from, const Ints& to) {
  bool overtook = true;
  for (int turn = 0; turn < 2 * rank.size; ++turn) {
    cudaStream_t runner = turn / 2 == rank.index ? streams[turn % 2].get() : nullptr;
    std::vector<std::unique_ptr<Hold>> holds;
    for (const Stream& stream : streams) {
      if (stream.get() != runner) holds.push_back(rank.backend.hold(stream.get()));
    }
    rank.barrier();
    if (runner != nullptr) {
      enqueueCopy(rank, to, from, runner);
      for (int waited = 0; waited < 500 && !rank.backend.isIdle(runner); ++waited) sleepMilliseconds(1);
      overtook = overtook && rank.backend.isIdle(runner);
    }
    rank.barrier();
    holds.clear();
    for (const Stream& stream : streams) rank.synchronize(stream.get());
    rank.barrier();
  }
  const std::vector<int64_t> all = rank.gatherNumbers(overtook ? 1 : 0);
  return std::count(all.begin(), all.end(), 0) == 0;
}

// The driver chooses a stream's hardware queue, and a stream that waits holds up the others in it.
StreamPair streamsWithQueuesOfTheirOwn(Rank& rank) {
  const Ints from = rank.ints(1, 0);
  const Ints to = rank.ints(1, 0);
  enqueueCopy(rank, to, from, rank.stream());  // A first copy may load a kernel, which would wait for the holds.
  rank.synchronize();
  rank.barrier();
  std::vector<StreamPair> tried;
  while (tried.size() < 8) {
    StreamPair& streams = tried.emplace_back(StreamPair{rank.newStream(), rank.newStream()});
    if (overtakeEachOther(rank, streams, from, to)) return std::move(streams);
    std::fprintf(stderr, "rank %d: new streams shared a hardware queue, so it takes others\n", rank.index);
  }
  abandon("found no streams that overtake each other");
}

RANK_TEST(Streams, LetTwoCommunicatorsGoInOppositeOrders, .ranks = {2}, .needs = kGpu | kAsynchronous | kQueues) {
  const Comm secondComm = rank.join();
  const std::array comms = {rank.comm(), secondComm.get()};
  const StreamPair streams = streamsWithQueuesOfTheirOwn(rank);
  // Threads wait a while on the CPU for each other before they give up and go on.
  const bool threads = configuration().layout != Layout::Processes && !configuration().spinning;
  const int rounds = threads ? 2 : configuration().rounds(100);
  for (int round = 0; round < rounds; ++round) {
    const std::array values = {rank.ints(1000, rank.index + round), rank.ints(1000, 7)};
    rank.barrier();
    for (const int which : {rank.index, 1 - rank.index})
      MUST(rank.sum(values[which], comms[which], streams[which].get()));
    for (const Stream& stream : streams) rank.synchronize(stream.get());
    CHECK_ALL(rank, values[0], 1 + 2 * round);
    CHECK_ALL(rank, values[1], 14);
  }
  rank.barrier();
}

RANK_TEST(Streams, MayBeTheBuiltInOnes, .ranks = {1, 3}, .needs = kGpu | kNoSpinningOnOneGpu) {
  for (cudaStream_t stream : rank.backend.builtInStreams()) {
    note("stream " + std::to_string(reinterpret_cast<uintptr_t>(stream)));
    const Ints source = rank.ints(50'000, rank.index + 1);
    const Ints values = rank.ints(source.count, 0);
    rank.barrier();
    enqueueCopy(rank, values, source, stream);
    MUST(rank.sum(values, rank.comm(), stream));
    rank.synchronize(stream);
    CHECK_ALL(rank, values, rank.triangle());
  }
}

// The second thread gives in after 10 s, and its stream's wait then holds up whatever else comes to the null stream.
RANK_TEST(Streams, OfEveryKindMayBeMixedWhileAThreadIsLate, .ranks = {3},
          .needs = kGpu | kSameProcess | kUniform | kFullRun | kNoSpinning | kAsynchronous | kQueues) {
  const std::vector<cudaStream_t> builtIn = rank.backend.builtInStreams();
  cudaStream_t stream = std::array{builtIn.front(), builtIn.back(), rank.stream()}[rank.index];
  const Ints values = rank.ints(1000, rank.index + 1);
  rank.barrier();
  sleepMilliseconds(std::array{0, 100, 10'500}[rank.index]);
  MUST(rank.sum(values, rank.comm(), stream));
  rank.synchronize(stream);
  CHECK_ALL(rank, values, rank.triangle());
}

RANK_TEST(Streams, TakeCallsFromAThreadThatNeverChoseADevice, .ranks = {2}, .needs = kGpu) {
  const Ints values = rank.ints(1000, rank.index + 1);
  rank.barrier();
  std::thread([&] { MUST(rank.sum(values)); }).join();
  CHECK_ALL(rank, values, rank.triangle());
}

RANK_TEST(Graphs, ReplayEveryCallAmongUncapturedOnes, .ranks = {1, 2, 4}, .needs = kGpu | kQueuesIfThreads,
          .arenaBytes = 32 * kMiB) {
  for (const size_t count : {6, 50'001}) {
    std::vector<Call> calls = oneOfEach(count, rank.size);
    calls.push_back({.kind = Kind::Barrier});
    calls.push_back({.op = Op::PreMulDevice, .count = count});
    calls.push_back({.op = Op::PreMulHost, .count = count});
    Batch batch(rank, calls);
    rank.barrier();
    rank.backend.beginCapture(rank.stream());
    batch.issueAll(rank.stream());
    const std::unique_ptr<Graph> graph = rank.backend.endCapture(rank.stream());
    for (int round = 1; round <= (configuration().timeSliced() ? 3 : 6); ++round) {
      batch.load(round);
      rank.barrier();
      if (round % 3 == 2) {
        batch.issueAll(rank.stream());
      } else {
        note("replay " + std::to_string(round) + " of one call of each kind with count " + std::to_string(count));
        graph->launch(rank.stream());
      }
      batch.verify();
    }
    rank.barrier();
  }
}

RANK_TEST(Graphs, ReplayBackToBackAndOutliveTheirCommunicator, .ranks = {2}, .needs = kGpu | kQueuesIfThreads) {
  const Ints values = rank.ints(1000, 1);
  rank.barrier();
  rank.backend.beginCapture(rank.stream());
  MUST(rank.sum(values));
  const std::unique_ptr<Graph> graph = rank.backend.endCapture(rank.stream());
  CHECK_ALL(rank, values, 1);
  rank.barrier();
  for (int round = 0; round < 5; ++round) {
    graph->launch(rank.stream());
    graph->launch(rank.stream());
    MUST(rank.sum(values));
  }
  CHECK_ALL(rank, values, 1 << 15);
  rank.barrier();
  rank.world.reset();
}

// Ending the capture waits for an upload on the second stream, which one queue would put behind the hold.
RANK_TEST(Graphs, FollowAnUncapturedCallOnAnotherStream, .ranks = {2}, .needs = kGpu | kAsynchronous | kQueues) {
  const Stream second = rank.newStream();
  const Ints values = rank.ints(1000, rank.index + 1);
  std::unique_ptr<Graph> graph;
  for (const int sum : {3, 2 * 3 * 3}) {
    rank.barrier();
    auto hold = rank.backend.hold(rank.stream());
    MUST(rank.sum(values));
    if (!graph) {
      rank.backend.beginCapture(second.get());
      MUST(ncclAllReduce(values.data, values.data, values.count, ncclInt32, ncclProd, rank.comm(), second.get()));
      noteCall("the end of the capture");
      graph = rank.backend.endCapture(second.get());
    }
    rank.barrier();
    graph->launch(second.get());
    releaseTogether(rank, std::move(hold));
    rank.synchronize(second.get());
    CHECK_ALL(rank, values, sum * sum);
  }
  rank.barrier();
}

RANK_TEST(Graphs, MayBeCapturedByAllRanksAtOnce, .ranks = {3}, .needs = kGpu | kQueuesIfThreads) {
  const Ints from = rank.ints(1000, rank.index);
  const Ints to = rank.ints(1000, -1);
  rank.barrier();
  std::unique_ptr<Graph> graph;
  for (int round = 0; round < configuration().rounds(200); ++round) {
    rank.backend.beginCapture(rank.stream());
    MUST(ncclGroupStart());
    MUST(ncclSend(from.data, from.count, ncclInt32, rank.next(), rank.comm(), rank.stream()));
    MUST(ncclRecv(to.data, to.count, ncclInt32, rank.previous(), rank.comm(), rank.stream()));
    MUST(ncclGroupEnd());
    graph = rank.backend.endCapture(rank.stream());
  }
  rank.barrier();
  graph->launch(rank.stream());
  CHECK_ALL(rank, to, rank.previous());
  rank.barrier();
}

TEAM_TEST(Graphs, MayHoldAllRanksOfOneThread, .ranks = {2, 5},
          .needs = kGpu | kOneThread | kNoSpinning | kQueues | kAsynchronous) {
  std::vector<std::pair<Ints, Ints>> buffers;
  for (Rank& rank : team.ranks) buffers.emplace_back(rank.ints(50'000, rank.index), rank.ints(50'000, -1));
  const Rank& first = team.ranks.front();
  first.backend.beginCapture(first.stream());
  for (const Rank& rank : team.ranks) first.backend.follow(rank.stream(), first.stream());
  MUST(ncclGroupStart());
  for (const Rank& rank : team.ranks) {
    const auto& [from, to] = buffers[rank.index];
    MUST(ncclSend(from.data, from.count, ncclInt32, rank.next(), rank.comm(), rank.stream()));
    MUST(ncclRecv(to.data, to.count, ncclInt32, rank.previous(), rank.comm(), rank.stream()));
  }
  MUST(ncclGroupEnd());
  MUST(ncclGroupStart());
  for (const Rank& rank : team.ranks) MUST(rank.sum(buffers[rank.index].second));
  MUST(ncclGroupEnd());
  for (const Rank& rank : team.ranks) first.backend.follow(first.stream(), rank.stream());
  const std::unique_ptr<Graph> graph = first.backend.endCapture(first.stream());
  for (int round = 0; round < 3; ++round) graph->launch(first.stream());
  first.synchronize();
  for (const Rank& rank : team.ranks) CHECK_ALL(rank, buffers[rank.index].second, rank.triangle() - rank.size);
}

RANK_TEST(Graphs, KeepTheirMemoryThroughSuspendAndResume, .ranks = {2}, .needs = kGpu | kQueuesIfThreads) {
  const auto statistic = [&rank](ncclCommMemStat_t which) {
    uint64_t value = UINT64_MAX / 2;
    MUST(ncclCommMemStats(rank.comm(), which, &value));
    return value;
  };
  const Ints values = rank.ints(50'000, rank.index + 1);
  CHECK_EQUAL(statistic(ncclStatGpuMemPersist), 0);
  rank.barrier();
  rank.backend.beginCapture(rank.stream());
  MUST(rank.sum(values));
  const std::unique_ptr<Graph> graph = rank.backend.endCapture(rank.stream());
  MUST(ncclCommSuspend(rank.comm(), NCCL_SUSPEND_MEM));
  CHECK_EQUAL(statistic(ncclStatGpuMemSuspended), 1);
  MUST(ncclCommResume(rank.comm()));
  CHECK(statistic(ncclStatGpuMemPersist) > 0);
  CHECK_EQUAL(statistic(ncclStatGpuMemPersist), statistic(ncclStatGpuMemTotal));
  CHECK_EQUAL(statistic(ncclStatGpuMemSuspend), 0);
  rank.barrier();
  graph->launch(rank.stream());
  MUST(rank.sum(values));
  CHECK_ALL(rank, values, rank.size * rank.triangle());
  rank.barrier();
}

RANK_TEST(Graphs, DoNotShareAGroupWithUncapturedCalls, .ranks = {2}, .needs = kGpu) {
  const Stream uncaptured = rank.newStream();
  const Ints values = rank.ints(10, 1);
  rank.barrier();
  rank.backend.beginCapture(rank.stream());
  MUST(ncclGroupStart());
  MUST(rank.sum(values));
  const ncclResult_t second = rank.sum(values, rank.comm(), uncaptured.get());
  CHECK(second == ncclSuccess || second == ncclInvalidUsage);
  CHECK_RESULT(ncclGroupEnd(), ncclInvalidUsage);
  rank.backend.endCapture(rank.stream());
}

RANK_TEST(Graphs, AllowAllocationDuringCapture, .ranks = {2}, .needs = kGpu | kQueuesIfThreads) {
  void* memory = nullptr;
  rank.backend.beginCapture(rank.stream());
  MUST(ncclMemAlloc(&memory, kMiB));
  const Ints values{static_cast<int32_t*>(memory), 1000};
  MUST(rank.sum(values));
  const std::unique_ptr<Graph> graph = rank.backend.endCapture(rank.stream());
  rank.fill(values, rank.index + 1);
  rank.barrier();
  graph->launch(rank.stream());
  CHECK_ALL(rank, values, rank.triangle());
  rank.barrier();
  MUST(ncclMemFree(memory));
}

// Rank r's inputs and outputs are of the kinds at these strides from a start that goes round.
void checkMemoryKinds(Team& team, int rankStride, int outputStride) {
  constexpr std::array kNames = {"device", "pooled", "virtual", "pinned", "managed", "pageable"};
  const std::vector<MemoryKind> kinds = team.ranks.front().backend.memoryKinds();
  for (size_t start = 0; start < kinds.size(); ++start) {
    team.barrier();
    std::string setting;
    for (Rank& rank : team.ranks) {
      const MemoryKind forInputs = kinds[(start + rank.index * rankStride) % kinds.size()];
      const MemoryKind forOutputs = kinds[(start + rank.index * rankStride + outputStride) % kinds.size()];
      rank.replaceArenas(forInputs, forOutputs);
      setting.append(" [from ").append(kNames.at(static_cast<size_t>(forInputs))).append(" to ");
      setting.append(kNames.at(static_cast<size_t>(forOutputs))).append(" memory]");
    }
    noteSetting(setting);
    team.barrier();
    runEach(team, sampled(oneOfEach(start + 1, team.size()), team.size()));
    runEach(team, sampled(oneOfEach(20'000 + start, team.size()), team.size()));
    if (configuration().thinning() > 1) continue;
    runEach(team, seeded({{.count = 5'000'001, .inPlace = start % 2 == 0},
                          {.kind = Kind::AlltoAll, .count = 1'500'001},
                          {.kind = Kind::Shift, .count = 5'000'001}},
                         team.size()));
  }
}

TEAM_TEST(Memory, OfEveryKindWorks, .ranks = {1, 2}, .needs = kGpu, .arenaBytes = 20 * kMiB) {
  checkMemoryKinds(team, 0, 0);
}

TEAM_TEST(Memory, KindsMayDifferBetweenRanksAndSides, .ranks = {3}, .needs = kGpu, .arenaBytes = 20 * kMiB) {
  checkMemoryKinds(team, 2, 1);
}

// Allocators hand the same address out again, so a mapping that is cached by address goes stale.
// Each new buffer overlaps the place of one that a peer has mapped, through this communicator or the other.
RANK_TEST(Memory, MayGrowInThePlaceOfFreedMemory, .ranks = {3}, .needs = kGpu) {
  const Comm other = rank.join();
  for (int round = 0; round < 12; ++round) {
    note("round " + std::to_string(round));
    const Memory memory = rank.allocate((size_t{300} << round % 6) * kKiB);
    const Ints values{reinterpret_cast<int32_t*>(memory.get()), 1000};
    rank.fill(values, rank.index + 1);
    rank.barrier();
    if (rank.index == 0) sleepMilliseconds(2);
    MUST(rank.sum(values, round % 2 == 0 ? rank.comm() : other.get(), rank.stream()));
    CHECK_ALL(rank, values, rank.triangle());
    rank.barrier();
  }
}

// Rank 1 has mapped what rank 2 frees, and is the leader again only once rank 0, in its process, has a stream waiting.
RANK_TEST(Memory, MayBeReplacedWhileAnotherThreadsRankWaits, .ranks = {3}, .needs = kGpu | kMixed | kAsynchronous) {
  for (const int lateMilliseconds : {50, 700}) {
    const Memory memory = rank.allocate(4 * kMiB);
    const Ints values{reinterpret_cast<int32_t*>(memory.get()), 1000};
    rank.fill(values, rank.index + 1);
    rank.barrier();
    if (rank.index == 1) sleepMilliseconds(lateMilliseconds);
    MUST(rank.sum(values));
    CHECK_ALL(rank, values, rank.triangle());
    rank.barrier();
  }
}

RANK_TEST(Memory, MayBeFreedAndAllocatedAgainAndIsGivenBack, .ranks = {2}, .needs = kGpu) {
  const size_t bytes = configuration().memory == "cuda" ? 256 * kMiB : 4 * kMiB;
  const int rounds = configuration().rounds(40);
  const auto freeBytes = [&rank] {
    rank.barrier();
    return rank.gatherNumbers(static_cast<int64_t>(rank.backend.freeDeviceBytes())).front();
  };
  rank.checkWorks(rank.comm());
  const int64_t before = freeBytes();
  for (int round = 0; round < rounds; ++round) {
    note("round " + std::to_string(round));
    const Memory memory = rank.allocate(bytes);
    const Ints values{reinterpret_cast<int32_t*>(memory.get()), 100'000};
    rank.fill(values, round + rank.index);
    rank.barrier();
    if (rank.index == round % 2) sleepMilliseconds(2);  // Each rank gets turns at being the last to call.
    MUST(rank.sum(values));
    CHECK_ALL(rank, values, 2 * round + 1);
    rank.barrier();
  }
  // Mappings may keep a bounded amount alive, and nothing once the communicator is gone.
  CHECK_AT_MOST(before - freeBytes(), 16 * bytes);
  rank.world.reset();
  CHECK_AT_MOST(before - freeBytes(), bytes / 2);
}

}  // namespace
}  // namespace conformance
