// The device API's structures as each release of NCCL's header lays them out. A kernel built with NVIDIA's header has
// its own code for pointers and LSA barriers, and needs only to find the fields where it expects them.
#pragma once

#include <nccl_device.h>

#include <cstdint>

namespace tutti::api {

// Whether a structure with this version comes from Tutti's header.
inline bool isOurs(unsigned version) { return (version & TUTTI_DEVICE_API_MARK) != 0; }

// In Tutti's layout. The result's version says in which layout the program's kernels read a device communicator.
ncclDevCommRequirements readRequirements(const ncclDevCommRequirements* given);
void writeDevComm(const ncclDevComm& comm, unsigned version, void* to);
ncclWindow_t resourceWindowOf(const ncclDevComm* comm);

// Zeroed, but for the size and the version of the caller's structure.
ncclCommProperties blankProperties(const ncclCommProperties* given);
void writeProperties(const ncclCommProperties& properties, std::uint64_t commHash, void* to);

}  // namespace tutti::api
