// Shields the reductions from the caller's floating-point mode; linking with -ffast-math, for one, flushes subnormals.
#pragma once

#include <cstdint>

namespace tutti::simd::TUTTI_SIMD_SET {

// While it lives the thread rounds to nearest even, keeps subnormals and traps nothing.
// Writing the register is slow, so a thread already in that mode pays only for reading it.
class StandardFloatMode {
 public:
  StandardFloatMode() : saved_(read()) {
    if (differs()) [[unlikely]] {
      write(kStandard);
    }
  }
  ~StandardFloatMode() {
    if (differs()) [[unlikely]] {
      write(saved_);
    }
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;

 private:
  // The memory clobbers hold the arithmetic between the two writes, since it starts from loads and ends in stores.
#if defined(__x86_64__)
  using Register = std::uint32_t;
  static constexpr Register kStandard = 0x1f80;
  static constexpr Register kStatusFlags = 0x3f;
  static Register read() {
    Register value = 0;
    asm volatile("stmxcsr %0" : "=m"(value));
    return value;
  }
  static void write(Register value) { asm volatile("ldmxcsr %0" : : "m"(value) : "memory"); }
#else
  using Register = std::uint64_t;
  static constexpr Register kStandard = 0;
  static constexpr Register kStatusFlags = 0;
  static Register read() {
    Register value = 0;
    asm volatile("mrs %0, fpcr" : "=r"(value));
    return value;
  }
  static void write(Register value) { asm volatile("msr fpcr, %0" : : "r"(value) : "memory"); }
#endif

  [[nodiscard]] bool differs() const { return (saved_ & ~kStatusFlags) != kStandard; }

  Register saved_;
};

}  // namespace tutti::simd::TUTTI_SIMD_SET
