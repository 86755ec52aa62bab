// The memory behind ncclMemAlloc.
#pragma once

#include <cstddef>

namespace tutti {

// Zeroed, on the current device, or in host memory if new ranks would run on the CPU.
void* allocateForUser(std::size_t bytes);
void freeForUser(void* address);

}  // namespace tutti
