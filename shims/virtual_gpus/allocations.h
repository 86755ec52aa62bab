// Which virtual device each allocation belongs to, and the frees that wait for the context to be idle.
#pragma once

#include <cstddef>
#include <optional>

#include "capacity.h"

namespace tutti::runtime {

using Release = int (*)(void*);

// The runtime allocates through the driver. While one of these lasts, a hook of the runtime's is accounting for the
// thread's allocation, so the driver's hook must not.
class RuntimeAllocation {
 public:
  RuntimeAllocation() { ++depth(); }
  RuntimeAllocation(const RuntimeAllocation&) = delete;
  RuntimeAllocation& operator=(const RuntimeAllocation&) = delete;
  ~RuntimeAllocation() { --depth(); }

  static bool isUnderWay() { return depth() != 0; }

 private:
  static int& depth() {
    static constinit thread_local int count = 0;
    return count;
  }
};

// `release` is what a reset of the device does with the allocation; null for nothing. `context` is the one whose end
// frees it, if that is known.
void addAllocation(const void* start, size_t size, int device, Release release, Charge charge = nullptr,
                   const void* context = nullptr);
void removeAllocations(const void* start, size_t size);
void removeAllocationsIn(const void* context);
std::optional<int> ownerOfAddress(const void* address);
// For memory that the driver places on `realDevice`.
int deviceOfAddress(const void* address, int realDevice);

// A free that waits for its own device alone. The memory really goes once no device has work pending.
int freeAllocation(void* start, Release release);

// Frees all that a device holds, or, after a real reset, only forgets everything.
void freeAllocationsOf(int device);
void forgetAllocations();

// Carries out postponed frees and stream destructions, if that cannot block.
void collectGarbage();

// When memory has run out: waits a while for the chance to carry out postponed frees, and tells whether it came.
bool reclaimMemory();

}  // namespace tutti::runtime
