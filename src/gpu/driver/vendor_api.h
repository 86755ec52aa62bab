// The vendor's host API under CUDA's names, for cuda_driver.cpp.
#pragma once

#ifdef __HIP_PLATFORM_AMD__
#include "gpu/driver/hip/cuda_names.h"
#else
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "base/os/gpu_vendors.h"

namespace tutti::gpu {

inline constexpr const char* kVendor = "CUDA";
inline constexpr GpuBackEnd kBackEnd{GpuBackEnd::Cuda, CUDART_VERSION / 1000};
inline constexpr const char* kQueuesVariable = "CUDA_DEVICE_MAX_CONNECTIONS";
inline constexpr int kDefaultQueues = 8;
// From Hopper on, a kernel sees what an adapter has written with no flush.
inline constexpr int kFirstOrderedGeneration = 9;

}  // namespace tutti::gpu
#endif
