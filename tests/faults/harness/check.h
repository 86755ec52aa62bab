// What a run was asked for, and checks. A check that fails throws, in the test program and in a rank alike.
#pragma once

#include <nccl.h>

#include <cstdint>
#include <string>

namespace faults {

#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr bool kSanitized = true;
#else
constexpr bool kSanitized = false;
#endif

struct Options {
  std::string memory = "host";
  uint64_t seed = 1;
  int processesPerHost = 0;  // on pretend hosts; 0 for all on this one

  bool gpu() const { return memory != "host"; }
  // A process that uses a real GPU takes a second to start, so these are few.
  bool realGpu() const { return memory == "cuda"; }
};

Options& options();
// The exit status by which CTest knows a skipped run.
constexpr int kSkipStatus = 77;

// Seconds, on a clock that all processes share.
double now();
void sleepFor(double seconds);
// Long enough for ranks to be well inside a call, and for a death to be noticed.
constexpr double kMoment = 0.15;
// For ranks to have bootstrapped or begun a call, where nothing outside the library shows when they have.
constexpr double kTimeToStart = 0.7;
// After this many seconds, a wait is a hang.
constexpr double kHangSeconds = kSanitized ? 40 : 15;

[[noreturn]] void fail(const std::string& message);
bool contains(const std::string& text, const std::string& part);
std::string rankName(int rank);

void checkTrue(bool holds, const char* check);
void checkEqual(int64_t got, int64_t expected, const char* check);
void checkAtMost(double got, double limit, const char* check);
void checkContains(const std::string& text, const std::string& part, const char* check);
void checkSuccess(ncclResult_t got, const char* check);

template <class Condition>
bool comesTrue(const Condition& condition, double seconds = kHangSeconds) {
  for (const double deadline = now() + seconds; !condition(); sleepFor(0.001)) {
    if (now() > deadline) return false;
  }
  return true;
}

}  // namespace faults

#define FAULTS_QUOTE(text) #text
#define FAULTS_PLACE(line) __FILE_NAME__ ":" FAULTS_QUOTE(line) ": "
#define FAULTS_HERE FAULTS_PLACE(__LINE__)

#define CHECK(condition) checkTrue(condition, FAULTS_HERE #condition)
#define CHECK_EQUAL(got, expected) checkEqual(got, expected, FAULTS_HERE #got)
#define CHECK_AT_MOST(got, limit) checkAtMost(got, limit, FAULTS_HERE #got)
#define CHECK_CONTAINS(text, part) checkContains(text, part, FAULTS_HERE #text)
#define CHECK_SOON(condition) checkTrue(comesTrue([&] { return condition; }), FAULTS_HERE "in the end, " #condition)
// A sanitizer is too slow to be held to the library's deadlines.
#define CHECK_PROMPT(seconds, limit) checkAtMost(seconds, kSanitized ? kHangSeconds : (limit), FAULTS_HERE #seconds)
#define MUST(call) checkSuccess(call, FAULTS_HERE #call)
