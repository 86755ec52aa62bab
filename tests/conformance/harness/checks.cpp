// Checks, as they run in a rank process.
#include <unistd.h>

#include <cstdio>

#include "job_control.h"

namespace conformance {
namespace {

JobControl* theControl = nullptr;
thread_local int threadRank = -1;  // stays negative on threads that a test starts
thread_local Text threadSetting{};

void store(Text& to, const std::string& text) { std::snprintf(to.data(), to.size(), "%s", text.c_str()); }

std::string describe(ncclResult_t result) { return std::to_string(result) + " (" + ncclGetErrorString(result) + ")"; }

std::string unexpected(ncclResult_t got, ncclResult_t expected, const char* check) {
  return std::string(check) + " gave " + describe(got) + ", expected " + describe(expected) +
         "; last error: " + ncclGetLastError(nullptr);
}

}  // namespace

void reportTo(JobControl& control) { theControl = &control; }
void reportAs(int rank) { threadRank = rank; }

void note(const std::string& activity) {
  if (threadRank >= 0) store(theControl->ranks[threadRank].activity, activity + threadSetting.data());
  noteCall(nullptr);
}

void noteSetting(const std::string& setting) { store(threadSetting, setting); }

// Relaxed, so that the harness adds no ordering that would hide a race from the thread sanitizer.
void noteCall(const char* check) {
  if (threadRank >= 0) theControl->ranks[threadRank].call.store(check, std::memory_order_relaxed);
  theControl->progress.fetch_add(1, std::memory_order_relaxed);
}

void fail(const std::string& message) {
  const int slot = theControl->reportCount++;
  if (slot >= kMaxReports) return;
  std::string report = message;
  if (threadRank >= 0) {
    const std::string activity = theControl->ranks[threadRank].activity.data();
    report = "rank " + std::to_string(threadRank) + ": " + message + (activity.empty() ? "" : "\n    in " + activity);
  }
  store(theControl->reports[slot], report);
}

void abandon(const std::string& message) {
  fail(message);
  theControl->abandoned = true;
  // Unwinding would run destructors that wait for peers. The test program kills this process instead.
  for (;;) pause();
}

void checkTrue(bool holds, const char* check) {
  if (!holds) fail(std::string(check) + " is false");
}

void checkEqual(int64_t got, int64_t expected, const char* check) {
  if (got != expected) fail(check + (" is " + std::to_string(got)) + ", expected " + std::to_string(expected));
}

void checkAtMost(int64_t got, int64_t limit, const char* check) {
  if (got > limit) fail(check + (" is " + std::to_string(got)) + ", expected at most " + std::to_string(limit));
}

void checkContains(const std::string& text, const std::string& part, const char* check) {
  if (text.find(part) == std::string::npos) fail(check + (" lacks \"" + part) + "\": \"" + text + "\"");
}

void checkResult(ncclResult_t got, ncclResult_t expected, const char* check) {
  if (got != expected) fail(unexpected(got, expected, check));
}

void requireSuccess(ncclResult_t got, const char* check) {
  if (got != ncclSuccess) abandon(unexpected(got, ncclSuccess, check));
}

}  // namespace conformance
