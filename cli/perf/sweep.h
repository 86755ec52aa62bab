// Times a collective at each size, type, operation and root that the options name.
#pragma once

#include "perf/options.h"

namespace tutti::cli::perf {

// Returns the exit status.
int runSweep(const Options& options);

}  // namespace tutti::cli::perf
