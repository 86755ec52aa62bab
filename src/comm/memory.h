// The memory behind ncclMemAlloc.
#pragma once

#include <cstddef>

namespace tutti {

// Zeroed, on the current device, which is the host if new ranks would run there.
void* allocateForUser(std::size_t bytes);
void freeForUser(void* address);

}  // namespace tutti
