// Copies into the slots of one link, with the kind of store that is quicker at present.
#pragma once

#include "base/arithmetic.h"
#include "base/os/ticks.h"
#include "cpu/non_temporal_tuner.h"
#include "link/ends.h"
#include "simd/copy.h"

namespace tutti::cpu {

class SlotWriter {
 public:
  void write(const std::byte* from, std::byte* slot, std::size_t bytes, Placement placement) {
    if (bytes < kLeastNonTemporalBytes) {
      simd::copy(from, bytes, slot);
      return;
    }
    NonTemporalTuner& tuner = placement.cells > 1 ? forCells_ : forSlots_;
    const bool isTimed = tuner.wantsCost(placement.cells);
    const std::uint64_t start = isTimed ? ticksNow() : 0;
    if (tuner.isNonTemporal()) {
      copy_({&from, &slot, nullptr, bytes, 1, 1, true});
    } else {
      simd::copy(from, bytes, slot);
    }
    if (!isTimed) return tuner.noteWrite();
    tuner.noteCost(static_cast<float>(ticksNow() - start) / static_cast<float>(bytes));
  }

 private:
  // Below this, waiting for memory to have the bytes costs more than it saves.
  static constexpr std::size_t kLeastNonTemporalBytes = kLeastCellBytes + 1;

  simd::Combiner copy_ = simd::combinerFor(DataType::Uint8, ReduceOp::Copy);
  NonTemporalTuner forCells_{2.5};
  NonTemporalTuner forSlots_{1.5};  // Both kinds' times include fetching a source that has left the cache.
};

}  // namespace tutti::cpu
