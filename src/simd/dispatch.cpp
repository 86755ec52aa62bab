// Chooses among the builds of kernels.cpp by what the processor and the operating system support.
#include <cstddef>
#include <cstdint>
#include <span>

#include "simd/combine.h"
#include "simd/instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace tutti::simd {
namespace {

#if defined(__x86_64__)

constexpr const InstructionSet* kBuilds[] = {&baseline::kInstructionSet, &avx2::kInstructionSet,
                                             &avx512::kInstructionSet};

struct CpuidLeaf {
  explicit CpuidLeaf(unsigned leaf) { __get_cpuid_count(leaf, 0, &eax, &ebx, &ecx, &edx); }
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;  // An absent leaf stays zero.
};

// The register files that the kernel saves on a context switch.
std::uint32_t savedRegisters() {
  std::uint32_t low = 0;
  std::uint32_t high = 0;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}

constexpr bool hasAll(std::uint32_t word, std::uint32_t bits) { return (word & bits) == bits; }

// __builtin_cpu_supports would add a static constructor to the library, and Clang 14's does not know F16C.
std::size_t countUsableBuilds() {
  constexpr std::uint32_t kAvxRegisters = 0x06;
  constexpr std::uint32_t kAvx512Registers = 0xe6;
  if (!hasAll(CpuidLeaf(1).ecx, bit_OSXSAVE | bit_AVX | bit_F16C)) return 1;
  const std::uint32_t features = CpuidLeaf(7).ebx;
  const std::uint32_t registers = savedRegisters();
  if (!hasAll(features, bit_AVX2) || !hasAll(registers, kAvxRegisters)) return 1;
  const bool hasAvx512 = hasAll(features, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return hasAvx512 && hasAll(registers, kAvx512Registers) ? 3 : 2;
}

#else

constexpr const InstructionSet* kBuilds[] = {&baseline::kInstructionSet};

std::size_t countUsableBuilds() { return 1; }

#endif

}  // namespace

std::span<const InstructionSet* const> usableInstructionSets() noexcept {
  static const std::size_t kCount = countUsableBuilds();
  return {kBuilds, kCount};
}

Combiner combinerFor(DataType type, ReduceOp op) noexcept {
  return usableInstructionSets().back()->combiners[static_cast<int>(type)][static_cast<int>(op)];
}

WideCombiner wideCombinerFor(DataType type, ReduceOp op) noexcept {
  return usableInstructionSets().back()->wideCombiners[static_cast<int>(type)][static_cast<int>(op)];
}

}  // namespace tutti::simd
