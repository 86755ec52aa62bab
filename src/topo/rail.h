// Which NIC and NUMA node a rank takes. These functions depend on nothing but their arguments.
#pragma once

#include "base/os/numa.h"
#include "topo/machine.h"

namespace tutti::topo {

struct RankSite {
  std::uint64_t gpuBus = 0;    // As busNumber() gives it, or 0 for a rank with no GPU.
  int numaNode = kNoNumaNode;  // The one that has all the cores that the rank may use, if any does.
  int index = 0;               // Consecutive among the host's ranks that have the same `numaNode`.
};

// The number of one of the machine's ports, or -1 if it has none. A GPU has the same port in every communicator, so
// that groups with one rank on each host do not all take the first. Other ranks take the fastest ports in turn: those
// of their own node, if it has any.
int portFor(const Machine& machine, const RankSite& site);
// Whether NCCL would use GPUDirect RDMA between the rank's GPU and the machine's first port. Null if it lacks either.
std::optional<bool> allowsGpuDirect(const Machine& machine, const RankSite& site);
// The node of the rank's GPU, or else `site.numaNode`.
int numaNodeFor(const Machine& machine, const RankSite& site);

}  // namespace tutti::topo
