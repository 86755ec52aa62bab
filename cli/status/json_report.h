// Jobs as JSON, for programs and for trace viewers.
#pragma once

#include <string>
#include <vector>

#include "jobs.h"

namespace tutti::cli::status {

// One line, with at most `calls` calls for each rank.
std::string jsonReport(const StatusSnapshot& snapshot, const std::vector<Job>& jobs, std::size_t calls);

// Every call in the snapshot, in the Trace Event format: a group of tracks for each communicator, a track for each
// rank.
std::string traceEvents(const StatusSnapshot& snapshot, const std::vector<Job>& jobs);

}  // namespace tutti::cli::status
