// Decides whether a GPU rank uses GPUDirect RDMA when TUTTI_GPU_DIRECT is `auto`.
//
// A NIC may accept GPU memory and then lose its reads or writes, as behind an IOMMU or a PCIe switch with ACS. So the
// rank first sends a pattern to itself, from one buffer on its GPU to another, through endpoints like those of its
// calls. A failed trial can leave a transport broken, so the trial opens one of its own.
#pragma once

#include "transport/rdma_transport.h"

namespace tutti::cluster {

// A transport whose NIC has been chosen, and that has yet to be opened.
struct RdmaCandidate {
  std::string name;      // Of the transport and the NIC.
  const topo::Nic* nic;  // Null if the transport chooses its own.
  std::string obstacle;  // Why it cannot have GPUDirect, if that is known without opening it.
  std::function<std::unique_ptr<RdmaTransport>(GpuDirect)> open;
};

// Opens it with `asked`, except that Auto becomes Off unless the trial has passed. A process keeps the verdict for each
// GPU and candidate.
std::unique_ptr<RdmaTransport> openAfterTrial(const RdmaCandidate& candidate, GpuDirect asked,
                                              const Locality& locality);

// The trial's transfer, between buffers of one size that the transport has registered. Fails if it has not ended within
// timeouts::kGpuDirectTrial.
void transferToSelf(RdmaTransport& transport, std::span<std::byte> from, std::span<std::byte> to);

}  // namespace tutti::cluster
