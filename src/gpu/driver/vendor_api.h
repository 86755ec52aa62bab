// The vendor's host API under CUDA's names, for cuda_driver.cpp: checked calls, and what CUDA and HIP do differently.
#pragma once

#ifdef __HIP_PLATFORM_AMD__
#include "gpu/driver/hip/cuda_names.h"
#else
#include <cuda.h>
#include <cuda_runtime_api.h>
#endif

#include "base/error.h"
#include "gpu/driver/driver.h"

namespace tutti::gpu {

inline void check(cudaError_t result, const char* call) {
  if (result == cudaSuccess) return;
  cudaGetLastError();
  fail(Status::DeviceError, "{} failed: {}", call, cudaGetErrorString(result));
}

inline bool isReady(cudaError_t result, const char* call) {
  if (result != cudaErrorNotReady) check(result, call);
  return result == cudaSuccess;
}

#ifdef __HIP_PLATFORM_AMD__
#define TUTTI_LOADED(function, spelling) function
#else
// The two APIs number their errors alike.
inline void check(CUresult result, const char* call) { check(static_cast<cudaError_t>(result), call); }

template <class Function>
Function* load(const char* name) {
  void* address = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableLegacyStream, nullptr), name);
  if (address == nullptr) fail(Status::DeviceError, "the CUDA driver lacks {}", name);
  return reinterpret_cast<Function*>(address);
}

// A function of the driver API, looked up on first use. The header turns some names into versioned ones, so the text
// is taken before they expand.
#define TUTTI_LOADED(function, spelling)                               \
  [] {                                                                 \
    static auto* const kFunction = load<decltype(function)>(spelling); \
    return kFunction;                                                  \
  }()
#endif
#define TUTTI_CU(name) TUTTI_LOADED(name, #name)
#define TUTTI_CHECK_CU(name, ...) check(TUTTI_LOADED(name, #name)(__VA_ARGS__), #name)
#define TUTTI_CHECK(name, ...) check(name(__VA_ARGS__), #name)

#ifndef __HIP_PLATFORM_AMD__
// ---- HIP's versions of these are in hip/cuda_names.h ----

inline constexpr const char* kVendor = "CUDA";
inline constexpr GpuBackEnd kBackEnd{GpuBackEnd::Cuda, CUDART_VERSION / 1000};
inline constexpr const char* kQueuesVariable = "CUDA_DEVICE_MAX_CONNECTIONS";
inline constexpr int kDefaultQueues = 8;
// From Hopper on, a kernel sees what an adapter has written with no flush.
inline constexpr int kFirstOrderedGeneration = 9;
inline constexpr PeerFacts kHiddenPeerFacts{.coherent = true, .nativeAtomics = false};

inline PeerFacts factsBetween(int device, int peer) {
  int atomics = 0;
  TUTTI_CHECK(cudaDeviceGetP2PAttribute, &atomics, cudaDevP2PAttrNativeAtomicSupported, device, peer);
  return {.coherent = true, .nativeAtomics = atomics != 0};
}

// What to try before `plain`, best first. Other libraries may register ncclMemAlloc's memory with a network adapter,
// or export it over an NVLink fabric. A card that supports fabric handles refuses them without an IMEX channel.
inline std::vector<CUmemAllocationProp> moreCapable(CUmemAllocationProp plain) {
  const auto supports = [&](CUdevice_attribute attribute) {
    int value = 0;  // An older driver does not know the attribute.
    return TUTTI_CU(cuDeviceGetAttribute)(&value, attribute, plain.location.id) == CUDA_SUCCESS && value != 0;
  };
  std::vector<CUmemAllocationProp> better;
  if (supports(CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED)) {
    plain.allocFlags.gpuDirectRDMACapable = 1;
    better.push_back(plain);
  }
  if (supports(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)) {
    plain.requestedHandleTypes =
        static_cast<CUmemAllocationHandleType>(plain.requestedHandleTypes | CU_MEM_HANDLE_TYPE_FABRIC);
    better.insert(better.begin(), plain);
  }
  return better;
}
#endif

}  // namespace tutti::gpu
