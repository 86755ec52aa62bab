// How NVML relates virtual GPUs. Those on one card are peers behind one PCIe switch, and all else is as for their
// cards. They are given no NVLink, since libraries that find one launch kernels that spin for each other.
#pragma once

#include <cstddef>

namespace tutti::runtime {

// These take the arguments of NVML's functions, and give its result codes.
int getCommonAncestor(void* first, void* second, int* level);
int getPeerStatus(void* first, void* second, int capability, int* status);
int getNearestGpus(void* handle, int level, unsigned* count, void** handles);
int getGpusNearCpu(unsigned cpu, unsigned* count, void** handles);

// `nvidia-smi topo -m` asks a private function for the path between two PCI devices, which it names by their bus ids.
// The first of these says whether that is the function at `index` of a private table, and the second replaces it.
bool findsPciPath(const void* tableId, size_t index);
void* hookPciPath(void* function);

}  // namespace tutti::runtime
