#pragma once

#include <cstdint>

namespace tutti {

// The processor's cycle counter: several times cheaper than a clock, and the same on every core.
inline std::uint64_t ticksNow() {
#if defined(__x86_64__)
  return __builtin_ia32_rdtsc();
#else
  std::uint64_t ticks = 0;
  asm volatile("mrs %0, cntvct_el0" : "=r"(ticks));
  return ticks;
#endif
}

}  // namespace tutti
