#pragma once

#include <vector>

#include "system.h"

namespace tutti::cli::run {

struct RelayedPipe {
  FileDescriptor source;
  int destination;  // STDOUT_FILENO or STDERR_FILENO.
};

// Copies each pipe to its destination in whole lines, until all have ended. A pipe whose reader has gone is closed too,
// so its writer learns of it as it would in a pipeline. If a destination fails otherwise, as on a full disk, this says
// so and goes on, since there may be room again later. It then returns false.
bool relayLines(std::vector<RelayedPipe> relayedPipes);

}  // namespace tutti::cli::run
