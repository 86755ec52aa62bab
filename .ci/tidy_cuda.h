// clang-tidy 14 cannot read CUDA 13's device headers. This is enough of CUDA for it to parse kernels and launches.
#pragma once

// NOLINTBEGIN
#define __CUDA_LIBDEVICE__  // makes __global__ and its kin real attributes
#include <__clang_cuda_builtin_vars.h>
#include <cuda_runtime_api.h>
#include <stdlib.h>

extern "C" unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared = 0,
                                                cudaStream_t stream = nullptr);
// NOLINTEND
