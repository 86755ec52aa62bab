// A call that gives up waiting on the CPU for another thread.
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "rank.h"

namespace conformance {
namespace {

// Rank 1 calls only once rank 0's call has returned.
RANK_TEST(Logging, ReportsALateThreadOnce, .ranks = {2},
          .needs = kUniform | kSameProcess | kNoSpinning | kAsynchronous | kQueues, .joined = false, .fresh = true) {
  const auto path = std::filesystem::temp_directory_path() / ("tutti-late-thread-" + std::to_string(getpid()));
  if (rank.index == 0) {
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", path.c_str(), 1);
  }
  rank.barrier();
  rank.world = rank.join();
  for (int round = 0; round < 2; ++round) {
    const Ints values = rank.ints(10, 1);
    if (rank.index == 1) rank.barrier();
    MUST(rank.sum(values));
    if (rank.index == 0) rank.barrier();
    CHECK_ALL(rank, values, 2);
  }
  if (rank.index != 0) return;
  std::ifstream log(path);
  std::filesystem::remove(path);
  int reports = 0;
  for (std::string line; std::getline(log, line);)
    reports += line.find("rank 0 stops waiting") != std::string::npos ? 1 : 0;
  CHECK_EQUAL(reports, 1);
}

}  // namespace
}  // namespace conformance
