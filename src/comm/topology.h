// What the library does with a machine's topology.
#pragma once

#include "base/settings/settings.h"
#include "plan/layout.h"

namespace tutti {

// Honours NCCL_TOPO_FILE, by marking the GPUs that are too far for peer access, and NCCL_TOPO_DUMP_FILE.
PeerInfo applyTopology(PeerInfo peerInfo, const Settings& settings, int rank);

}  // namespace tutti
