// The builds of the combiners, one an instruction set. All give the same bits, NaN payloads aside.
#pragma once

#include <span>

#include "numeric/types.h"
#include "simd/combine.h"

namespace tutti::simd {

struct InstructionSet {
  const char* name;
  Combiner combiners[kDataTypeCount][kReduceOpCount];  // By DataType, then ReduceOp.
  WideCombiner wideCombiners[kDataTypeCount][kReduceOpCount];
};

// Those that this processor runs, narrowest first. Never empty.
std::span<const InstructionSet* const> usableInstructionSets() noexcept;

namespace baseline {
extern const InstructionSet kInstructionSet;
}

#if defined(__x86_64__)
namespace avx2 {
extern const InstructionSet kInstructionSet;
}
namespace avx512 {
extern const InstructionSet kInstructionSet;
}
#endif

}  // namespace tutti::simd
