#pragma once

#include "net/connection_manager.h"
#include "plan/layout.h"

namespace tutti {

// Logs a rank's peers and transports in NCCL's format, so that `tutti topo log` can draw the job.
void logLinks(const void* communicator, int rank, const Layout& layout, std::span<const net::ConnectHandle> directory,
              bool stagesThroughHost);

}  // namespace tutti
