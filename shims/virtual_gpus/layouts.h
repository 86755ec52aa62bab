// The structures of CUDA's that the hooks make or copy. One build of this library serves the runtimes of CUDA 12 and
// 13, whichever toolkit it was built with, so each structure must be as large as any runtime takes it to be.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstddef>

namespace tutti::runtime {

// CUDA 13 added 64 bytes to the end of cudaPointerAttributes. Hooks must make this one instead.
struct PointerAttributes : cudaPointerAttributes {
  std::array<std::byte, 64> addedByCuda13;
};

// These have one size in both. cudaDeviceProp does not, so its hook writes by offset.
static_assert(sizeof(CUlaunchConfig) == 56 && sizeof(cudaLaunchConfig_t) == 56);
static_assert(sizeof(CUmemPoolProps) == 88 && sizeof(cudaMemPoolProps) == 88);
static_assert(sizeof(CUmemAllocationProp) == 32);
static_assert(sizeof(CUDA_MEM_ALLOC_NODE_PARAMS) == 120 && sizeof(cudaMemAllocNodeParams) == 120);
static_assert(sizeof(cudaMemcpy3DPeerParms) == 168);

}  // namespace tutti::runtime
