// How a test is declared. Its body runs in the test program and sends commands to ranks. GoogleTest lists and reports.
#pragma once

#include <cstdlib>

#include "job.h"

namespace faults {

bool addTest(const char* suite, const char* name, const char* file, int line, void (*body)());

// Ends the test as skipped unless the condition holds. The reason completes "Skipped because".
void skipUnless(bool condition, const char* reason);
// Whether to run every case at full length, for which a routine run has no time.
bool thorough();
// Elements in a message far larger than any buffer between ranks: 64 MiB where that is quick.
size_t largeCount();
// From 0 up to the limit, by the run's seed.
double randomUpTo(double limit);
int occurrences(const std::string& text, const std::string& part);

// Makes the nth allocation from now fail in this process. 0 calls that off. Gives what was left of the last countdown.
int failAllocation(int nth);

inline void checkPrintedOnce(const Job& job, const std::string& words) {
  for (int rank = 0; rank < job.size(); ++rank) {
    CHECK_SOON(contains(job[rank].errors(), words));
    CHECK_CONTAINS(job[rank].errors(), "tutti: " + rankName(rank) + " of " + std::to_string(job.size()) + ": ");
    CHECK_EQUAL(occurrences(job[rank].errors(), words), 1);
  }
}

inline bool oneQueue() {
  const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
  return queues != nullptr && std::string(queues) == "1";
}

inline ncclResult_t broadcast(Rank& rank, size_t count, int root, ncclDataType_t type = ncclInt32) {
  return ncclBroadcast(rank.send, rank.recv, count, type, root, rank.comm, rank.stream);
}

inline Outcome splitWhole(Rank& rank) {
  ncclComm_t made = nullptr;
  const ncclResult_t result = ncclCommSplit(rank.comm, 0, rank.index, &made, nullptr);
  return rank.adopt(result, made);
}

// The rank that a test makes differ from the others.
inline constexpr int kOdd = 2;

inline constexpr auto kSum = [](Rank& rank) { return rank.sum(); };
inline constexpr auto kAwaitError = [](Rank& rank) { return rank.awaitError(); };
// A late rank on another host has the others' data, and may sum that before it learns that they have given up.
inline constexpr auto kSumAfterTheError = [](Rank& rank) {
  if (options().processesPerHost != 0) rank.awaitError();
  return rank.sum();
};
inline constexpr auto kSplitWhole = [](Rank& rank) { return splitWhole(rank); };
inline constexpr auto kState = [](Rank& rank) { return rank.finish(ncclSuccess); };

}  // namespace faults

#define FAULT_TEST(group, title)                                                                \
  void test##group##title();                                                                    \
  const bool k##group##title = addTest(#group, #title, __FILE__, __LINE__, test##group##title); \
  void test##group##title()
