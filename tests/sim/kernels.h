#pragma once

#include "gpu/driver/driver.h"
#include "streams.h"

namespace sim {

// The library's own kernel, compiled for the CPU, with a copy of its parameters.
Work bindKernel(tutti::gpu::Kernel kernel, tutti::gpu::Grid grid, const void* parameters);

}  // namespace sim
