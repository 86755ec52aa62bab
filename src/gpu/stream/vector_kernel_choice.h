// Which work the vector kernels can take over from the general one.
#pragma once

#include <optional>

#include "gpu/driver/driver.h"
#include "gpu/kernels/work.h"

namespace tutti::gpu {

struct VectorLaunch {
  Kernel kernel;
  Grid grid;
  VectorWork work;
};

// It may leave a last few bytes that make no whole vector.
std::optional<VectorLaunch> vectorLaunchFor(const CopyReduceWork& general, std::size_t cacheBytes);

}  // namespace tutti::gpu
