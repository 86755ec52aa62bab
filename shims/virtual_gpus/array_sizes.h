// How much device memory a CUDA array takes. The driver does not say, so padding is left out.
#pragma once

#include <cuda.h>

#include <cstddef>

namespace tutti::runtime {

size_t bytesOfArray(const CUDA_ARRAY3D_DESCRIPTOR& array, unsigned levels);

}  // namespace tutti::runtime
