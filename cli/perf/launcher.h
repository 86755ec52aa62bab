// Running as one process of a job that mpirun, srun or torchrun started.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "perf/posix.h"

namespace tutti::perf {

struct Launcher {
  std::string variable;  // The one that gave this process its number.
  int process = 0;
  int processes = 1;
  std::string jobName;
};

std::optional<Launcher> detectLauncher();

// A connection that closes when the other process ends.
struct PeerLink {
  int process;
  Descriptor socket;
};

// Meets the job's other processes, and replaces `memory` with process 0's. Process 0 gets a link to each of the others,
// and they get one to it. `shapeKey` must be the same in all.
std::vector<PeerLink> meetPeers(const Launcher& launcher, int shapeKey, int timeoutSeconds, Descriptor& memory);

}  // namespace tutti::perf
