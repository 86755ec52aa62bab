// Ranks whose processes have closed their standard descriptors, have a limit on file size, or share a host's name.
#include <fcntl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <thread>

#include "harness/hosts.h"

namespace faults {
namespace {

constexpr size_t kMiB = size_t{1} << 20;

// The buffer is from ncclMemAlloc, so the ranks pass each other descriptors. The sum is at the allocation's end.
Outcome sumInAWindow(Rank& rank, size_t bytes) {
  constexpr size_t kCount = 100'000;
  void* memory = nullptr;
  ncclWindow_t window = nullptr;
  MUST(ncclMemAlloc(&memory, bytes));
  MUST(ncclCommWindowRegister(rank.comm, memory, bytes, &window, 0));
  int32_t* const values = static_cast<int32_t*>(memory) + bytes / sizeof(int32_t) - kCount;
  rank.prepare(kCount);
  rank.backend.enqueueCopy(values, rank.send, kCount * sizeof(int32_t), rank.stream);
  const Outcome outcome =
      rank.finish(ncclAllReduce(values, values, kCount, ncclInt32, ncclSum, rank.comm, rank.stream));
  CHECK(rank.holdsPattern(values, kCount, rank.triangle()));
  MUST(ncclCommWindowDeregister(rank.comm, window));
  MUST(ncclMemFree(memory));
  return outcome;
}

void closeStandardDescriptors(const Job& job) {
  job.run([](Rank&) {
    for (const int standard : {0, 1, 2}) close(standard);
  });
}

void checkStandardDescriptorsActClosed(const Job& job) {
  job.run([](Rank&) {
    for (const int standard : {0, 1, 2}) {
      // Not even an epoll set or a pidfd, which would refuse the write below.
      const int flags = fcntl(standard, F_GETFL);
      CHECK(flags < 0 || (flags & O_PATH) != 0);
      CHECK(write(standard, "x", 1) < 0 && errno == EBADF);
    }
  });
}

std::atomic<int> printsThatLanded = 0;

FAULT_TEST(StandardDescriptors, ThatAreClosedTakeNoPrintAtAnyTime) {
  skipUnless(options().memory != "sim", "the simulator's own descriptors would take those numbers");
  const Job job(3);
  job.set("NCCL_DEBUG", "INFO");
  job.set("NCCL_DEBUG_FILE", "/dev/null");
  closeStandardDescriptors(job);
  // ThreadSanitizer takes a write to a descriptor that another thread is opening for a race.
  job.run([](Rank&) {
    if (kSanitized) return;
    std::thread([] {
      for (int standard = 0;; standard = (standard + 1) % 3, std::this_thread::yield()) {
        if (write(standard, "a print\n", 8) >= 0) ++printsThatLanded;
      }
    }).detach();
  });
  job.run([](Rank&) { ncclResetDebugInit(); });
  job.join();
  job.checkWorks();
  checkStandardDescriptorsActClosed(job);
  // As a program does that becomes a daemon after it has started.
  closeStandardDescriptors(job);
  CHECK_ALL(job.run([](Rank& rank) { return sumInAWindow(rank, 2 * kMiB); }), ncclSuccess);
  checkStandardDescriptorsActClosed(job);
  closeStandardDescriptors(job);
  CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
  job.checkWorks();
  checkStandardDescriptorsActClosed(job);
  job.run([](Rank&) { CHECK_EQUAL(printsThatLanded, 0); });
  job.killAll();
}

void limitFileSize(const Job& job, rlim_t bytes) {
  job.run([bytes](Rank&) {
    const rlimit limit{bytes, bytes};
    CHECK(setrlimit(RLIMIT_FSIZE, &limit) == 0);
  });
}

FAULT_TEST(FileSizeLimit, BelowTheSharedMemoryDoesNotMatter) {
  skipUnless(options().memory != "sim", "each of the simulator's allocations is one file");
  const Job job(options().gpu() || kSanitized ? 3 : 16);
  limitFileSize(job, job.size() == 16 ? 100'000'000 : 2'000'000);
  job.join();
  CHECK_ALL(job.run([](Rank& rank) { return rank.sum(1'000'000); }), ncclSuccess);
  CHECK_ALL(job.run([](Rank& rank) { return sumInAWindow(rank, rank.size == 16 ? 250 * kMiB : 80 * kMiB); }),
            ncclSuccess);
  job.killAll();
}

FAULT_TEST(FileSizeLimit, ThatIsTooLowIsNamedOnAllRanks) {
  skipUnless(!options().gpu(), "a GPU's driver writes files of its own");
  for (const rlim_t bytes : {0, 4096}) {
    const Job job(3);
    const ncclUniqueId id = job.newId();
    limitFileSize(job, bytes);
    CHECK_ALL(job.tryToJoin(id), ncclSystemError, "ulimit -f");
    CHECK_ALL(job.run([](Rank&) {
      void* memory = nullptr;
      return outcomeOf(ncclMemAlloc(&memory, 512 * kMiB));
    }),
              ncclSystemError, "ulimit -f");
    job.killAll();
  }
}

FAULT_TEST(FileSizeLimit, EndsNoRankThatWritesALogAKeyOrATopology) {
  skipUnless(!options().gpu(), "a GPU's driver writes files of its own");
  std::string folder = "/tmp/faults-XXXXXX";
  CHECK(mkdtemp(folder.data()) != nullptr);
  const Job job(1);
  setIn(job[0], "HOME", folder);
  setIn(job[0], "NCCL_DEBUG_FILE", folder + "/log");
  setIn(job[0], "NCCL_TOPO_DUMP_FILE", folder + "/topology");
  job.set("NCCL_DEBUG", "INFO");
  job.run([](Rank&) {
    // The log falls back to standard output. Standard error is a file.
    CHECK(dup2(STDERR_FILENO, STDOUT_FILENO) >= 0 && unsetenv("TUTTI_SECRET") == 0);
    ncclResetDebugInit();
  });
  limitFileSize(job, 0);
  CHECK_ALL(job.tryToJoin(), ncclSystemError, "ulimit -f");
  // An id needs the key if its ranks may be on several hosts.
  giveEachAPretendHost(job);
  setIn(job[0], "NCCL_COMM_ID", "127.0.0.1:" + std::to_string(Probe::listen().port()));
  job.newId();
  job.run([](Rank&) { CHECK_CONTAINS(ncclGetLastError(nullptr), "File too large"); });
  job.killAll();
  CHECK(namesIn(folder) == (std::set<std::string>{".tutti", "log", "topology"}));
  std::filesystem::remove_all(folder);
}

// NCCL would take these for one host. They cannot pass each other memory, so here they use the network.
FAULT_TEST(Network, JoinsNamespacesThatHaveTheSameHostId) {
  const Cluster cluster(2, 2);
  cluster.job.set("NCCL_HOSTID", "one-node");
  cluster.job.join();
  cluster.job.checkWorks();
  CHECK_ALL(cluster.job.run([](Rank& rank) { return sumInAWindow(rank, 2 * kMiB); }), ncclSuccess);
  CHECK_ALL(cluster.job.run(kSplitWhole), ncclSuccess);
  cluster.job.checkWorks();
}

}  // namespace
}  // namespace faults
