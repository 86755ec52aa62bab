// Ending communicators and processes, and what a communicator costs while it lives.
#include <dirent.h>
#include <nccl_device.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <numeric>
#include <thread>

#include "harness/batch.h"

namespace conformance {
namespace {

int entriesIn(const char* folder) {
  const std::unique_ptr<DIR, int (*)(DIR*)> listing(opendir(folder), closedir);
  int entries = 0;
  while (readdir(listing.get()) != nullptr) ++entries;
  return entries;
}

std::vector<std::string> linesWith(const char* path, const std::string& part) {
  std::vector<std::string> found;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.find(part) != std::string::npos) found.push_back(line);
  }
  return found;
}

// Shared pages count once over all the processes that map them.
int64_t residentBytesOfJob(const Rank& rank) {
  const std::vector<int64_t> pids = rank.gatherNumbers(getpid());
  int64_t own = 0;
  if (rank.index == 0 || pids[rank.index - 1] != getpid()) {
    for (const std::string& line : linesWith("/proc/self/smaps", "Pss:")) {
      if (line.starts_with("Pss:")) own += std::stoll(line.substr(4)) * kKiB;
    }
  }
  const std::vector<int64_t> all = rank.gatherNumbers(own);
  return std::accumulate(all.begin(), all.end(), int64_t{0});
}

int64_t usedBytes(const Rank& rank) {
  if (!configuration().gpu()) return residentBytesOfJob(rank);
  rank.barrier();
  return -rank.gatherNumbers(static_cast<int64_t>(rank.backend.freeDeviceBytes())).front();
}

RANK_TEST(Teardown, OfNullSucceeds, .ranks = {1}) {
  CHECK_RESULT(ncclCommFinalize(nullptr), ncclSuccess);
  CHECK_RESULT(ncclCommDestroy(nullptr), ncclSuccess);
  CHECK_RESULT(ncclCommAbort(nullptr), ncclSuccess);
  CHECK_RESULT(ncclCommDeregister(rank.comm(), nullptr), ncclSuccess);
}

RANK_TEST(Teardown, FinalizeHappensOnceAndLeavesDeregisterWorking, .ranks = {2}) {
  void* registration = nullptr;
  MUST(ncclCommRegister(rank.comm(), rank.inputs->base(), rank.inputs->capacity(), &registration));
  rank.checkWorks(rank.comm());
  MUST(ncclCommFinalize(rank.comm()));
  CHECK_RESULT(ncclCommFinalize(rank.comm()), ncclInvalidArgument);
  CHECK_RESULT(ncclCommDeregister(rank.comm(), registration), ncclSuccess);
}

RANK_TEST(Teardown, WaitsForNoPeerAndAlarmsNone, .ranks = {3}) {
  for (const bool lastFirst : {false, true}) {
    Comm comm = rank.join();
    rank.checkWorks(comm.get());
    for (int turn = 0; turn < rank.size; ++turn) {
      if (rank.index == (lastFirst ? rank.size - 1 - turn : turn)) {
        sleepMilliseconds(20);  // time for a false alarm to arrive
        CHECK_RESULT(stateOf(comm.get()), ncclSuccess);
        MUST(ncclCommFinalize(comm.get()));
        comm.reset();
      }
      rank.barrier();
    }
  }
}

RANK_TEST(Teardown, LetsWorkInFlightFinish, .ranks = {3}) {
  const Ints values = rank.ints(200'000, rank.index + 1);
  rank.barrier();
  if (rank.index == 1) sleepMilliseconds(30);
  MUST(rank.sum(values));
  MUST(ncclBcast(values.data, 10, ncclInt32, 0, rank.comm(), rank.stream()));
  rank.world.reset();
  CHECK_ALL(rank, values, rank.triangle());
}

RANK_TEST(Teardown, AbortFromAnotherThreadFreesAStuckCall, .ranks = {2}, .joined = false) {
  const Ints values = rank.ints(100'000, 1);
  // A GPU call among threads waits first on the CPU and then on the device. The longer delay finds it there.
  for (const int delay : {150, 700}) {
    if (delay > 500 && !configuration().gpu()) break;
    ncclComm_t comm = rank.join().release();
    void* registration = nullptr;
    MUST(ncclCommRegister(comm, values.data, values.count * sizeof(int32_t), &registration));
    rank.barrier();
    if (rank.index == 0) {
      std::thread watchdog([&] {
        sleepMilliseconds(delay);
        CHECK_RESULT(ncclCommDeregister(comm, registration), ncclSuccess);
        CHECK_RESULT(ncclCommAbort(comm), ncclSuccess);
      });
      note("an all-reduce that rank 1 skips, aborted after " + std::to_string(delay) + " ms");
      const ncclResult_t result = rank.sum(values, comm, rank.stream());
      // Some bindings have no name for the codes above this one.
      CHECK_AT_MOST(result, ncclRemoteError);
      if (!configuration().gpu()) CHECK(result != ncclSuccess);
      rank.synchronize();
      watchdog.join();
    }
    rank.barrier();
    if (rank.index == 1) MUST(ncclCommAbort(comm));
  }
  rank.checkWorks(rank.join().get());
}

RANK_TEST(Teardown, ErrorsCanBePolledThroughout, .ranks = {2}) {
  const Ints values = rank.ints(1000, 0);
  std::atomic<bool> done = false;
  std::thread watchdog([&] {
    while (!done && stateOf(rank.comm()) == ncclSuccess) std::this_thread::yield();
    CHECK(done);
  });
  rank.barrier();
  for (int round = 0; round < configuration().rounds(200); ++round) MUST(rank.sum(values));
  rank.synchronize();
  done = true;
  watchdog.join();
}

RANK_TEST(Exit, WithALiveCommunicatorLeavesNoFileAndNoAlarm, .ranks = {2}, .needs = kProcesses, .joined = false,
          .fresh = true) {
  const size_t filesBefore = linesWith("/proc/self/maps", "/dev/shm/").size();
  ncclComm_t comm = rank.join().release();
  rank.checkWorks(comm);
  if (!configuration().gpu()) CHECK_EQUAL(linesWith("/proc/self/maps", "/dev/shm/").size(), filesBefore);
  const auto leaver = static_cast<pid_t>(rank.gatherNumbers(getpid()).front());
  if (rank.index == 0) return;
  note("the wait for rank 0 to exit");
  while (kill(leaver, 0) == 0) sleepMilliseconds(5);
  sleepMilliseconds(100);
  CHECK_RESULT(stateOf(comm), ncclSuccess);
}

RANK_TEST(Exit, HandlesAreStillCheckedInStaticDestructors, .ranks = {1}, .needs = kHost, .joined = false,
          .fresh = true) {
  static ncclComm_t destroyed = nullptr;
  static ncclComm_t alive = nullptr;
  // Registered before the library has made anything static, and so run after all of that is gone.
  std::atexit([] {
    int size = 0;
    const ncclDevComm deviceComm{};
    ncclDevCommDestroy(destroyed, &deviceComm);
    CHECK_RESULT(ncclCommCount(destroyed, &size), ncclInvalidArgument);
    CHECK_RESULT(ncclCommDestroy(alive), ncclSuccess);
  });
  alive = joinAlone().release();
  destroyed = joinAlone().get();
}

RANK_TEST(Cost, AHostJobLoadsNoCudaDriver, .ranks = {2}, .needs = kGpu, .fresh = true, .hostBackend = true) {
  rank.checkWorks(rank.comm());
  void* memory = nullptr;
  MUST(ncclMemAlloc(&memory, kMiB));
  MUST(ncclMemFree(memory));
  CHECK_EQUAL(linesWith("/proc/self/maps", "libcuda.so").size(), 0);
}

void checkAtMost32MiBARank(Rank& rank) {
  const Ints send = rank.ints(2 * kMiB, 1);
  const Ints recv = rank.ints(2 * kMiB, 0);
  const int64_t before = usedBytes(rank);
  const Comm comm = rank.join();
  // Links may be made, and their pages touched, only when they are first needed.
  const size_t block = send.count / rank.size;
  for (int round = 0; round < 3; ++round) {
    MUST(ncclAllReduce(send.data, recv.data, send.count, ncclInt32, ncclSum, comm.get(), rank.stream()));
    MUST(ncclAlltoAll(send.data, recv.data, block, ncclInt32, comm.get(), rank.stream()));
    MUST(ncclGroupStart());
    for (int peer = 0; peer < rank.size; ++peer) {
      MUST(ncclSend(send.data + peer * block, block, ncclInt32, peer, comm.get(), rank.stream()));
      MUST(ncclRecv(recv.data + peer * block, block, ncclInt32, peer, comm.get(), rank.stream()));
    }
    MUST(ncclGroupEnd());
    rank.synchronize();
  }
  const int64_t bytesPerRank = (usedBytes(rank) - before) / rank.size;
  if (rank.index == 0) CHECK_AT_MOST(bytesPerRank, 32 * kMiB);
}

RANK_TEST(Cost, IsAtMost32MiBARank, .ranks = {2, 8}, .needs = kFullRun, .joined = false, .arenaBytes = 16 * kMiB) {
  checkAtMost32MiBARank(rank);
}

RANK_TEST(Scale, CostIsStillAtMost32MiBARank, .ranks = {32, 64}, .joined = false, .arenaBytes = 16 * kMiB) {
  checkAtMost32MiBARank(rank);
}

RANK_TEST(Cost, StaysFlatOverCreateSplitAndDestroy, .ranks = {3}, .joined = false) {
  const auto churn = [&rank](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      const Comm parent = rank.join();
      ncclComm_t child = nullptr;
      MUST(ncclCommSplit(parent.get(), rank.index % 2, 0, &child, nullptr));
      rank.checkWorks(child);
      MUST(round % 2 == 0 ? ncclCommDestroy(child) : ncclCommAbort(child));
    }
    rank.barrier();
  };
  const auto descriptors = [] { return entriesIn("/proc/self/fd"); };
  const auto threads = [] { return entriesIn("/proc/self/task"); };
  const auto sharedMappings = [] { return linesWith("/proc/self/maps", "memfd:").size(); };
  churn(2);
  const int descriptorsBefore = descriptors();
  const int threadsBefore = threads();
  const size_t mappingsBefore = sharedMappings();
  rank.barrier();
  churn(configuration().rounds(configuration().gpu() ? 10 : 100));
  // One rank at a time, since counting takes a descriptor. A helper thread may need a moment to close things.
  for (int turn = 0; turn < rank.size; ++turn) {
    if (turn == rank.index) {
      for (int wait = 0; wait < 200; ++wait) {
        if (descriptors() <= descriptorsBefore && threads() <= threadsBefore && sharedMappings() <= mappingsBefore)
          break;
        sleepMilliseconds(10);
      }
      CHECK_AT_MOST(descriptors(), descriptorsBefore);
      CHECK_AT_MOST(threads(), threadsBefore);
      CHECK_AT_MOST(sharedMappings(), mappingsBefore);
    }
    rank.barrier();
  }
}

}  // namespace
}  // namespace conformance
