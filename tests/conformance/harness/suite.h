// How a test is declared, and how it checks. A test's body runs once for each rank, in processes that the test program
// forks and watches, so a crash or a hang fails that test and no other. GoogleTest only lists, filters and reports.
#pragma once

#include <nccl.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace conformance {

constexpr size_t kKiB = 1024;
constexpr size_t kMiB = 1024 * kKiB;

enum class Layout {
  Threads,    // one process, a thread a rank
  Processes,  // a process a rank
  Mixed,      // two threads in each process
  Grouped,    // one thread drives every rank, in groups
};

// What this run was asked to test.
struct Configuration {
  std::string memory = "host";
  Layout layout = Layout::Threads;
  bool quick = false;
  uint64_t seed = 1;
  int hangSeconds = 0;    // how long the ranks may make no progress
  int gpus = 1;           // the ranks are spread over them in turn
  bool spinning = false;  // ranks' kernels may wait for each other
  bool paced = false;     // ranks' streams may wait for CPU threads
  int queues = 8;         // the hardware queues that a process's streams share

  std::vector<int> hosts = {};  // the pretend host of each process; the pattern repeats, with new hosts each time
  bool oddOnCpu = false;        // every second process has CPU ranks

  bool gpu() const { return memory != "host"; }
  int hostOfProcess(int process) const {
    if (hosts.empty()) return 0;
    const auto period = static_cast<int>(hosts.size());
    return hosts[process % period] + process / period * (*std::max_element(hosts.begin(), hosts.end()) + 1);
  }
  int hostOfRank(int rank) const { return hostOfProcess(layout == Layout::Mixed ? rank / 2 : rank); }
  bool uniform() const { return hosts.empty() && !oddOnCpu; }
  bool severalProcesses() const { return layout == Layout::Processes || layout == Layout::Mixed; }
  bool oneQueue() const { return gpu() && queues == 1; }
  // Each rank then needs a stream and a hardware queue of its own.
  bool pacedThreads() const { return paced && layout != Layout::Processes; }
  // Every exchange between ranks costs a time slice of the GPU.
  bool timeSliced() const { return (spinning || (paced && memory == "cuda")) && severalProcesses(); }
  int maxRanks() const { return timeSliced() ? 4 : quick ? 5 : spinning || paced ? 8 : gpu() ? 32 : 64; }
  // One case in this many is run.
  int thinning() const { return timeSliced() ? 32 : quick ? 8 : 1; }
  int rounds(int full) const { return full / thinning() + (thinning() > 1 ? 2 : 0); }
};

Configuration& configuration();

// Conditions without which a test is skipped.
enum Need : unsigned {
  kHost = 1,
  kGpu = 2,
  kProcesses = 4,    // a process a rank
  kOneThread = 8,    // the grouped layout
  kFullRun = 16,     // neither quick nor time-sliced
  kNoSpinning = 32,  // not a path on which kernels wait for each other
  kQueues = 64,      // more than one hardware queue, since streams must overtake each other
  kQueuesIfThreads = 128,
  kAsynchronous = 256,         // calls return before their streams reach them
  kRaces = 512,                // the program's own buffers overlap, which ThreadSanitizer rightly reports
  kUniform = 1024,             // one host, and one kind of device
  kNoSpinningOnOneGpu = 4096,  // like kNoSpinning, unless each rank has a GPU
  kSeveralGpus = 8192,
  kSeveralHosts = 16384,  // the first three ranks are not all on one
  kSameProcess = 32768,   // the first two ranks are threads of one process
  kMixed = 65536,
  kGpuDirect = 131072,
};

struct Job {
  std::vector<int> ranks = {2};  // the body is run with each of these rank counts that the configuration allows
  unsigned needs = 0;
  bool joined = true;            // the ranks come with a communicator
  bool fresh = false;            // the processes are new, and exit when their ranks return
  bool hostBackend = false;      // fresh processes use the host whatever the configuration says
  size_t arenaBytes = 4 * kMiB;  // what a rank can take for its inputs, and again for its outputs
};

class Rank;
class Team;

// A test has one of the three bodies. The last runs in the test program itself, and starts jobs of its own.
struct TestCase {
  const char* suite = nullptr;
  const char* name = nullptr;
  const char* file = nullptr;
  int line = 0;
  Job job = {};
  void (*rankBody)(Rank&) = nullptr;
  void (*teamBody)(Team&) = nullptr;
  void (*parentBody)() = nullptr;
};

std::vector<TestCase>& allTests();
bool addTest(TestCase test);

// Runs a job to its end, and returns the report of what went wrong in it, if anything did.
std::string runJob(const TestCase& test, int ranks, const std::vector<uint64_t>& arguments = {});
// Ends the processes that are kept between jobs, and reports those that do not exit cleanly.
std::string stopWorkers();
bool backendIsAvailable();

// Says what this thread is doing, for reports of failures and hangs.
void note(const std::string& activity);
// Adds a circumstance to all of this thread's later notes.
void noteSetting(const std::string& setting);
// Fails the test and goes on.
void fail(const std::string& message);
// Fails the test and ends the job.
[[noreturn]] void abandon(const std::string& message);

// The argument `check` is a string literal with the place and the source text.
void noteCall(const char* check);
void checkTrue(bool holds, const char* check);
void checkEqual(int64_t got, int64_t expected, const char* check);
void checkAtMost(int64_t got, int64_t limit, const char* check);
void checkContains(const std::string& text, const std::string& part, const char* check);
void checkResult(ncclResult_t got, ncclResult_t expected, const char* check);
void requireSuccess(ncclResult_t got, const char* check);

}  // namespace conformance

#define CONFORMANCE_QUOTE(text) #text
#define CONFORMANCE_PLACE(line) __FILE_NAME__ ":" CONFORMANCE_QUOTE(line) ": "
#define CONFORMANCE_HERE CONFORMANCE_PLACE(__LINE__)

#define CHECK(condition) checkTrue(condition, CONFORMANCE_HERE #condition)
#define CHECK_EQUAL(got, expected) checkEqual(got, expected, CONFORMANCE_HERE #got)
#define CHECK_AT_MOST(got, limit) checkAtMost(got, limit, CONFORMANCE_HERE #got)
#define CHECK_CONTAINS(text, part) checkContains(text, part, CONFORMANCE_HERE #text)
#define CHECK_RESULT(call, expected) \
  (noteCall(CONFORMANCE_HERE #call), checkResult(call, expected, CONFORMANCE_HERE #call))
#define MUST(call) (noteCall(CONFORMANCE_HERE #call), requireSuccess(call, CONFORMANCE_HERE #call))

#define CONFORMANCE_TEST(group, title, body, parameter, ...)          \
  void test##group##title(parameter);                                 \
  const bool k##group##title = addTest({.suite = #group,              \
                                        .name = #title,               \
                                        .file = __FILE__,             \
                                        .line = __LINE__,             \
                                        .job = {__VA_ARGS__},         \
                                        .body = test##group##title}); \
  void test##group##title(parameter)

// The arguments after the two names are designated fields of a Job.
// The body runs on a thread of its own for each rank, which it gets as `rank`.
#define RANK_TEST(group, title, ...) CONFORMANCE_TEST(group, title, rankBody, [[maybe_unused]] Rank& rank, __VA_ARGS__)
// The body gets all the ranks that its thread drives as `team`, so it suits every layout.
#define TEAM_TEST(group, title, ...) CONFORMANCE_TEST(group, title, teamBody, Team& team, __VA_ARGS__)
#define PARENT_TEST(group, title, ...) CONFORMANCE_TEST(group, title, parentBody, , __VA_ARGS__)
