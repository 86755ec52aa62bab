// The environment variables through which `tutti run --gpus` configures the virtual-GPU library.
#pragma once

namespace tutti::runtime {

inline constexpr const char* kVirtualCountVariable = "TUTTI_VIRTUAL_GPUS";
inline constexpr int kMaxVirtualGpus = 64;

// CUDA_VISIBLE_DEVICES names real cards outside a job and virtual ones inside, so the outer value moves here.
inline constexpr const char* kRealCardsVariable = "TUTTI_REAL_GPUS";
inline constexpr const char* kVisibleDevicesVariable = "CUDA_VISIBLE_DEVICES";

}  // namespace tutti::runtime
