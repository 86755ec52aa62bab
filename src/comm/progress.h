// The progress loop: the calling thread polls the executors of all the communicators of a group until they are done.
#pragma once

#include "comm/comm_resources.h"

namespace tutti {

// The calls of a group on one communicator.
struct Submission {
  CommResources* resources;
  std::span<Call> calls;
  bool done = false;
};

// Fails, with the communicator left as it was, if the calls cannot be made.
inline Submission prepare(CommResources& resources, std::span<Call> calls) {
  resources.beginCall();
  if (resources.onGpu()) resources.executor().check(calls);
  resources.carryZeroCounts(calls);
  return {&resources, calls};
}

// Returns when CPU ranks' calls have their results and GPU calls are on their streams. A failure ends only its own
// communicator's calls; the first is thrown once the others are through.
void runSubmissions(std::span<Submission> submissions);

}  // namespace tutti
