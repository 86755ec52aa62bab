// Shareable and registered memory, and windows.
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <fstream>
#include <functional>
#include <random>
#include <utility>

#include "batch.h"
#include "window.h"

namespace conformance {
namespace {

enum class Source { Ordinary, Registered, FromTheLibrary };

// Gives a rank arenas of such memory. The handles are for ncclCommDeregister.
std::array<void*, 2> useMemory(Rank& rank, Source source) {
  const MemoryKind kind = source == Source::FromTheLibrary || (source == Source::Registered && configuration().gpu())
                              ? MemoryKind::Virtual
                              : MemoryKind::Device;
  rank.replaceArenas(kind, kind);
  std::array<void*, 2> handles{};
  for (size_t side = 0; source == Source::Registered && side < handles.size(); ++side) {
    const Arena& arena = side == 0 ? *rank.inputs : *rank.outputs;
    MUST(ncclCommRegister(rank.comm(), arena.base(), arena.capacity(), &handles[side]));
    CHECK(handles[side] != nullptr);
  }
  return handles;
}

void checkEveryCallOn(Team& team, Source (*sourceOf)(int rank)) {
  team.barrier();
  std::vector<std::array<void*, 2>> handles;
  for (Rank& rank : team.ranks) handles.push_back(useMemory(rank, sourceOf(rank.index)));
  team.barrier();
  std::vector<Call> calls;
  for (const size_t count : {8'200, 270'001}) {
    for (Call call : oneOfEach(count, team.size())) {
      for (const bool inPlace : {false, true}) {
        call.type = calls.size() % 3 == 0 ? ncclInt32 : ncclFloat32;
        call.op = std::array{Op::Sum, Op::Avg, Op::PreMulHost, Op::Max, Op::Sum}[calls.size() % 5];
        call.inPlace = inPlace;
        call.misaligned = calls.size() % 4 < 2;
        calls.push_back(call);
      }
    }
  }
  runEach(team, sampled(calls, team.size()));
  std::vector<Step> steps;
  for (const Call& call : sampled(oneOfEach(9'000, team.size()), team.size())) steps.push_back({call});
  runSteps(team, steps);
  team.barrier();
  for (size_t index = 0; index < handles.size(); ++index) {
    for (void* handle : handles[index]) MUST(ncclCommDeregister(team.ranks[index].comm(), handle));
  }
}

TEAM_TEST(Memory, FromTheLibraryGivesRightSumsPastTheCache, .needs = kHost | kUniform, .arenaBytes = 20 * kMiB) {
  team.barrier();
  for (Rank& rank : team.ranks) useMemory(rank, Source::FromTheLibrary);
  const size_t count = 4 * kMiB + 33;
  runEach(team, seeded({{.count = count, .inPlace = true}, {.count = count, .misaligned = true}}, team.size()));
}

TEAM_TEST(ZeroCopy, GivesTheSameBits, .ranks = {2, 3}, .needs = kHost | kProcesses, .arenaBytes = 8 * kMiB) {
  checkEveryCallOn(team, [](int) { return Source::FromTheLibrary; });
}

TEAM_TEST(ZeroCopy, LetsRanksDiffer, .ranks = {3}, .needs = kProcesses | kNoSpinning, .arenaBytes = 8 * kMiB) {
  checkEveryCallOn(team, [](int rank) {
    return std::array{Source::Registered, Source::Ordinary, Source::FromTheLibrary}[rank % 3];
  });
}

RANK_TEST(ZeroCopy, IsTakenIfEveryRankCan, .needs = kHost | kProcesses, .joined = false, .fresh = true,
          .arenaBytes = kMiB) {
  const std::string path = "/tmp/tutti-zero-copy-" + std::to_string(getpid());
  setenv("NCCL_DEBUG", "INFO", 1);
  setenv("NCCL_DEBUG_SUBSYS", "COLL,P2P", 1);
  setenv("NCCL_DEBUG_FILE", path.c_str(), 1);
  ncclResetDebugInit();
  rank.world = rank.join();
  std::ifstream log(path);
  const auto zeroCopyCalls = [&](Source source) {
    const auto handles = useMemory(rank, source);
    const Ints values{reinterpret_cast<int32_t*>(rank.outputs->base()), rank.outputs->capacity() / sizeof(int32_t)};
    const Ints received{reinterpret_cast<int32_t*>(rank.inputs->base()), values.count};
    rank.fill(values, rank.index + 1);
    MUST(rank.sum(values));
    MUST(ncclGroupStart());
    MUST(ncclSend(values.data, values.count, ncclInt32, rank.next(), rank.comm(), nullptr));
    MUST(ncclRecv(received.data, values.count, ncclInt32, rank.previous(), rank.comm(), nullptr));
    MUST(ncclGroupEnd());
    for (void* handle : handles) MUST(ncclCommDeregister(rank.comm(), handle));
    CHECK_ALL(rank, values, 3);
    CHECK_ALL(rank, received, 3);
    int calls = 0;
    log.clear();
    for (std::string line; std::getline(log, line);) calls += line.find("is zero-copy") != std::string::npos ? 1 : 0;
    return calls;
  };
  if (propertiesOf(rank.comm()).nLsaTeams == 1) {
    CHECK_EQUAL(zeroCopyCalls(Source::Ordinary), 0);
    CHECK_EQUAL(zeroCopyCalls(Source::FromTheLibrary), 2);
    CHECK_EQUAL(zeroCopyCalls(Source::Registered), 0);
    CHECK_EQUAL(zeroCopyCalls(rank.index == 0 ? Source::FromTheLibrary : Source::Ordinary), rank.index == 0 ? 1 : 0);
  }
  std::remove(path.c_str());
}

RANK_TEST(ZeroCopy, NamesRanksThatDisagree, .needs = kHost) {
  for (const bool transfers : {false, true}) {
    for (const size_t theirCount : {100, 299'999}) {
      const Comm comm = rank.join();
      const Window buffer(rank, 300'000, 1);
      const Ints values = buffer.part(0, rank.index == 0 ? 300'000 : theirCount);
      ncclResult_t result = !transfers        ? rank.sum(values, comm.get(), nullptr)
                            : rank.index == 0 ? ncclSend(values.data, values.count, ncclInt32, 1, comm.get(), nullptr)
                                              : ncclRecv(values.data, values.count, ncclInt32, 0, comm.get(), nullptr);
      // A network may buffer a whole send, which then returns before the receiver has found the mismatch.
      while (transfers && rank.index == 0 && result == ncclSuccess) {
        usleep(100);
        result = stateOf(comm.get());
      }
      rank.barrier();
      CHECK_RESULT(result, ncclInvalidUsage);
      CHECK_CONTAINS(ncclGetLastError(comm.get()), transfers ? "1200000 bytes" : "count 300000");
    }
  }
}

void inForkedChild(const std::function<void()>& body) {
  const pid_t child = fork();
  if (child == 0) {
    body();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  CHECK_EQUAL(status, 0);
}

Ints mapInts(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return {static_cast<int32_t*>(pages), bytes / sizeof(int32_t)};
}

RANK_TEST(Registering, LeavesPrivateMemoryPrivate, .needs = kHost | kProcesses) {
  constexpr size_t kBytes = 2 * kMiB;
  const Ints values = mapInts(kBytes);
  const auto checkChildsWritesStayThere = [&] {
    inForkedChild([&] {
      if (mprotect(values.data, kBytes, PROT_READ | PROT_WRITE) != 0) _exit(1);
      std::memset(values.data, 0, kBytes);
    });
    CHECK_ALL(rank, values, 2);
  };
  rank.fill(values, 1);
  void* handle = nullptr;
  MUST(ncclCommRegister(rank.comm(), values.data, kBytes, &handle));
  MUST(rank.sum(values));
  checkChildsWritesStayThere();
  CHECK_EQUAL(mprotect(values.data, kBytes, PROT_READ), 0);
  checkChildsWritesStayThere();
  MUST(ncclCommDeregister(rank.comm(), handle));
  CHECK_FAILS(ncclCommDeregister(rank.comm(), handle), ncclInvalidArgument, "not registered");
  checkChildsWritesStayThere();
  // Only private anonymous pages come back from this as zeros.
  CHECK_EQUAL(madvise(values.data, kBytes, MADV_DONTNEED), 0);
  CHECK_ALL(rank, values, 0);
  munmap(values.data, kBytes);
}

int64_t sharedMappings() {
  std::ifstream maps("/proc/self/maps");
  int64_t found = 0;
  for (std::string line; std::getline(maps, line);) found += line.find("memfd:tutti") != std::string::npos ? 1 : 0;
  return found;
}

RANK_TEST(Registering, AndFreeingLeaveNoMappingInAPeer, .needs = kHost | kProcesses | kUniform, .fresh = true) {
  const auto cycle = [&](size_t bytes) {
    const Ints own = mapInts(bytes);
    void* handle = nullptr;
    MUST(ncclCommRegister(rank.comm(), own.data, bytes, &handle));
    MUST(rank.sum(own));
    MUST(ncclCommDeregister(rank.comm(), handle));
    munmap(own.data, bytes);
    Window window(rank, own.count, 1);
    MUST(window.join(rank.comm()));
    MUST(rank.sum(window.all));
    CHECK_ALL(rank, window.all, 2);
  };
  cycle(kMiB);
  const int64_t before = sharedMappings();
  CHECK(before > 0);
  for (size_t round = 1; round <= 20; ++round) cycle(kMiB + round * 4 * kKiB);
  CHECK_EQUAL(sharedMappings(), before);
}

Ints allocateInts(size_t count) {
  Ints ints{nullptr, count};
  MUST(ncclMemAlloc(reinterpret_cast<void**>(&ints.data), count * sizeof(int32_t)));
  return ints;
}

RANK_TEST(Memory, FromTheLibraryIsZeroed, .ranks = {1}) {
  for (const size_t count : {1, 1, 300'001, 300'001, 4'500'000, 4'500'000}) {
    const Ints ints = allocateInts(count);
    CHECK_ALL(rank, ints, 0);
    rank.fill(ints, 7);
    MUST(ncclMemFree(ints.data));
  }
}

RANK_TEST(Memory, FromTheLibraryIsZeroedWhateverBecameOfIt, .ranks = {1}, .needs = kHost | kProcesses, .fresh = true) {
  const Ints first = allocateInts(1024);
  const auto checkReused = [&] {
    CHECK(allocateInts(first.count).data == first.data);
    CHECK_ALL(rank, first, 0);
  };
  MUST(ncclMemFree(first.data));
  inForkedChild([&] { std::fill_n(first.data, first.count, 7); });
  checkReused();
  CHECK_EQUAL(mlock(first.data, first.count * sizeof(int32_t)), 0);
  rank.fill(first, 7);
  MUST(ncclMemFree(first.data));
  checkReused();
  MUST(ncclMemFree(first.data));
}

RANK_TEST(Memory, FromTheLibraryNeverOverlaps, .ranks = {1}, .needs = kHost | kProcesses) {
  std::mt19937 random(configuration().seed);
  std::vector<Ints> held(40);
  for (int round = 1; round <= 400; ++round) {
    const size_t index = random() % held.size();
    Ints& ints = held[index];
    const auto ends = [&] { return std::array{&ints.data[0], &ints.data[ints.count / 2], &ints.data[ints.count - 1]}; };
    if (ints.data != nullptr) {
      for (const int32_t* end : ends()) CHECK_EQUAL(*end, index + 1);
    }
    if (round % 100 == 0) inForkedChild([&] { ncclMemFree(held[(index + 1) % held.size()].data); });
    MUST(ncclMemFree(ints.data));
    ints.count = 1 + random() % (size_t{1} << random() % 26);
    MUST(ncclMemAlloc(reinterpret_cast<void**>(&ints.data), ints.count * sizeof(int32_t)));
    for (const int32_t* end : ends()) CHECK_EQUAL(*end, 0);
    for (int32_t* end : ends()) *end = static_cast<int32_t>(index + 1);
  }
  for (const Ints& ints : held) MUST(ncclMemFree(ints.data));
  void* memory = nullptr;
  CHECK_FAILS(ncclMemAlloc(&memory, size_t{1} << 50), ncclSystemError, "cannot allocate");
}

TEAM_TEST(Windows, ShowEachRankItsNeighbours, .ranks = {1, 3}) {
  std::deque<Window> windows;
  for (const Rank& rank : team.ranks) windows.emplace_back(rank, 20'000 + rank.index, rank.index + 1);
  inOneGroup(team, [&](Rank& rank, size_t index) { MUST(windows[index].join(rank.comm())); });
  for (size_t index = 0; index < windows.size(); ++index) {
    const Rank& rank = team.ranks[index];
    const Window& window = windows[index];
    void* address = nullptr;
    MUST(ncclWinGetUserPtr(rank.comm(), window.handle, &address));
    CHECK(address == window.all.data);
    const ncclTeam near = ncclTeamLsa(rank.comm());
    CHECK_EQUAL(near.nRanks * propertiesOf(rank.comm()).nLsaTeams, rank.size);
    CHECK_EQUAL(near.nRanks * ncclTeamRail(rank.comm()).nRanks, rank.size);
    for (int peer = 0; peer < rank.size; ++peer) {
      MUST(ncclGetPeerDevicePointer(window.handle, 400, peer, &address));
      CHECK_EQUAL(address != nullptr, ncclTeamRankIsMember(near, ncclTeamWorld(rank.comm()), peer));
      if (address != nullptr) CHECK_ALL(rank, (Ints{static_cast<int32_t*>(address), 19'900}), peer + 1);
    }
    MUST(ncclGetLsaMultimemDevicePointer(window.handle, 0, &address));
    CHECK(address == nullptr);
  }
  team.barrier();
  inOneGroup(team, [&](Rank& rank, size_t index) { MUST(rank.sum(windows[index].part(0, 20'000))); });
  for (size_t index = 0; index < windows.size(); ++index) {
    CHECK_ALL(team.ranks[index], windows[index].part(0, 20'000), team.ranks[index].triangle());
  }
  team.barrier();
}

// Between GPUs the ranks read each other's windows, until one of them no longer has its own.
TEAM_TEST(Windows, CarryCollectives, .ranks = {3}, .needs = kGpu, .arenaBytes = 16 * kMiB) {
  const size_t total = configuration().memory == "cuda" ? 3'000'000 : 180'000;  // Too many for one-shot.
  std::vector<std::array<ncclWindow_t, 2>> handles(team.ranks.size());
  team.barrier();
  for (Rank& rank : team.ranks) useMemory(rank, Source::FromTheLibrary);
  inOneGroup(team, [&](Rank& rank, size_t index) {
    for (const size_t side : {0, 1}) {
      const Arena& arena = side == 0 ? *rank.inputs : *rank.outputs;
      MUST(ncclCommWindowRegister(rank.comm(), arena.base(), arena.capacity(), &handles[index][side], 0));
    }
  });
  for (const size_t side : {1, 0}) {
    std::vector<Call> calls;
    for (const Kind kind :
         {Kind::AllReduce, Kind::ReduceScatter, Kind::AllGather, Kind::AlltoAll, Kind::Scan, Kind::Exscan}) {
      if (kind != Kind::AllReduce && (!configuration().spinning || (side == 0 && kind != Kind::ReduceScatter)))
        continue;
      const size_t count = hasBlocks(kind) ? total / team.size() : total;
      calls.push_back({.kind = kind, .op = Op::PreMulDevice, .count = count + 1, .misaligned = true});
      calls.push_back({.kind = kind, .count = count, .inPlace = true});
    }
    runEach(team, seeded(calls, team.size()));
    team.barrier();
    for (size_t index = 0; index < handles.size(); ++index) {
      const Rank& rank = team.ranks[index];
      if (rank.index == 1) MUST(ncclCommWindowDeregister(rank.comm(), std::exchange(handles[index][side], nullptr)));
    }
  }
  for (size_t index = 0; index < handles.size(); ++index) {
    for (ncclWindow_t handle : handles[index]) MUST(ncclCommWindowDeregister(team.ranks[index].comm(), handle));
  }
  team.barrier();
}

// As PyTorch does.
RANK_TEST(Windows, MayBeFreedWithoutDeregistering, .needs = kGpu) {
  const Comm comm = rank.join();
  for (int32_t round = 1; round <= 2; ++round) {
    Ints values{nullptr, configuration().memory == "cuda" ? 4'200'000U : 270'000U};
    MUST(ncclMemAlloc(reinterpret_cast<void**>(&values.data), values.count * sizeof(int32_t)));
    rank.fill(values, 3 + round);
    ncclWindow_t window = nullptr;
    if (round == 1) MUST(ncclCommWindowRegister(comm.get(), values.data, values.count * sizeof(int32_t), &window, 0));
    rank.barrier();
    MUST(rank.sum(values, comm.get(), rank.stream()));
    CHECK_ALL(rank, values, 6 + 2 * round);
    rank.barrier();
    MUST(ncclMemFree(values.data));
    rank.barrier();
  }
}

// Each rank has another number of segments, and starts part of the way into its first.
RANK_TEST(Windows, MaySpanSeveralSegments, .ranks = {3}, .needs = kGpu) {
  const auto countOf = [](int owner) { return (owner * kSegmentBytes + 64 * kKiB) / sizeof(int32_t); };
  const Memory memory = rank.allocate((rank.index + 1) * kSegmentBytes, MemoryKind::Segmented);
  const Ints values{reinterpret_cast<int32_t*>(memory.get() + NCCL_WIN_REQUIRED_ALIGNMENT), countOf(rank.index)};
  rank.fill(values, rank.index + 1);
  rank.barrier();
  ncclWindow_t window = nullptr;
  MUST(ncclCommWindowRegister(rank.comm(), values.data, values.count * sizeof(int32_t), &window, 0));
  for (int peer = 0; peer < rank.size; ++peer) {
    void* theirs = nullptr;
    MUST(ncclGetPeerDevicePointer(window, 0, peer, &theirs));
    CHECK_EQUAL(theirs != nullptr, ncclTeamRankIsMember(ncclTeamLsa(rank.comm()), ncclTeamWorld(rank.comm()), peer));
    if (theirs != nullptr) CHECK_ALL(rank, (Ints{static_cast<int32_t*>(theirs), countOf(peer)}), peer + 1);
  }
  rank.barrier();
  // These lie across the end of a segment, except on rank 0.
  const Ints last{values.data + values.count - countOf(0), countOf(0)};
  MUST(rank.sum(last));
  CHECK_ALL(rank, last, rank.triangle());
  rank.barrier();
  MUST(ncclCommWindowDeregister(rank.comm(), window));
  rank.barrier();
}

RANK_TEST(Windows, FailOnAllRanksIfOneHasTheWrongMemory, .needs = kProcesses) {
  Window good(rank, 16 * kKiB, 0);
  ncclWindow_t window = nullptr;
  const Ints wholePages = mapInts(64 * kKiB);
  void* wrong = configuration().gpu() ? static_cast<void*>(rank.outputs->base()) : wholePages.data;
  void* buffer = rank.index == 0 ? good.all.data : wrong;
  if (propertiesOf(rank.comm()).nLsaTeams == 1) {
    CHECK_FAILS(ncclCommWindowRegister(rank.comm(), buffer, 64 * kKiB, &window, 0), ncclInvalidArgument,
                "ncclMemAlloc");
    if (rank.index == 0) CHECK_CONTAINS(ncclGetLastError(nullptr), "rank 1 could not register");
    CHECK(window == nullptr);
  }
  CHECK_FAILS(ncclCommWindowRegister(rank.comm(), nullptr, 4000, &window, 0), ncclInvalidArgument, "buff");
  CHECK_FAILS(ncclCommWindowRegister(rank.comm(), buffer, 0, &window, 0), ncclInvalidArgument, "empty");
  CHECK_FAILS(ncclCommWindowDeregister(rank.comm(), static_cast<ncclWindow_t>(buffer)), ncclInvalidArgument, "not reg");
  MUST(good.join(rank.comm()));
  rank.checkWorks(rank.comm());
  munmap(wholePages.data, 64 * kKiB);
}

}  // namespace
}  // namespace conformance
