// The memory that the test program shares with its rank processes: jobs go one way, progress and failures the other.
#pragma once

#include <pthread.h>
#include <semaphore.h>

#include <array>
#include <atomic>

#include "suite.h"

namespace conformance {

constexpr int kMaxRanks = 64;
constexpr int kMaxReports = 12;
constexpr size_t kMaxArguments = 128;
constexpr int kSkipStatus = 77;

using Text = std::array<char, 2048>;

// Function and string addresses hold in every process, since all are forks of one.
struct JobSpec {
  bool stop = false;
  void (*rankBody)(Rank&) = nullptr;
  void (*teamBody)(Team&) = nullptr;
  int ranks = 0;
  int ranksPerProcess = 1;
  int ranksPerThread = 1;
  bool joined = false;
  bool exitAfterwards = false;
  size_t arenaBytes = 0;
  size_t argumentCount = 0;
  std::array<uint64_t, kMaxArguments> arguments{};
};

struct RankState {
  Text activity{};
  std::atomic<const char*> call = nullptr;
  std::atomic<bool> finished = false;
  int64_t sharedNumber = 0;
};

struct JobControl {
  JobSpec spec;
  std::array<sem_t, kMaxRanks> start{};  // one for each process
  sem_t done{};                          // posted by each process at the end of a job
  pthread_barrier_t barrier{};           // for all of a job's threads
  ncclUniqueId sharedId{};
  std::array<RankState, kMaxRanks> ranks;
  std::atomic<uint64_t> progress = 0;
  std::atomic<bool> abandoned = false;
  std::atomic<bool> noBackend = false;
  std::atomic<int> reportCount = 0;
  std::array<Text, kMaxReports> reports{};
};

// The life of a rank process: runs jobs until it is told to stop.
[[noreturn]] void runJobs(JobControl& control, int process, std::string memory);

// Direct this process's checks to a JobControl, and this thread's to a rank.
void reportTo(JobControl& control);
void reportAs(int rank);

}  // namespace conformance
