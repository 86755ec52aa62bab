// The program's allocations that other processes may map, through any communicator of this one, past or present.
#pragma once

#include <functional>

#include "gpu/driver/driver.h"

namespace tutti::gpu {

// It is on record for as long as it is held.
struct LentAllocation {
  static std::shared_ptr<LentAllocation> record(const Allocation& allocation, std::function<bool()> isMapped);
  // Whether a peer could have to unmap something before it can map a new allocation.
  static bool someAreFreedButMapped();

  Allocation allocation;
  std::function<bool()> isMapped;
};

}  // namespace tutti::gpu
