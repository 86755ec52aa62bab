// Copies into the slots of one link, in the way that is quicker at present.
#pragma once

#include "base/arithmetic.h"
#include "base/ticks.h"
#include "host/store_choice.h"
#include "simd/copy.h"

namespace tutti::host {

class SlotWriter {
 public:
  void write(const std::byte* from, std::byte* slot, std::size_t bytes) {
    if (bytes < kLeastStreamedBytes) {
      simd::copy(from, bytes, slot);
      return;
    }
    const std::uint64_t start = choice_.wantsCost() ? ticksNow() : 0;
    if (choice_.streams()) {
      copy_({&from, &slot, nullptr, bytes, 1, 1, true});
    } else {
      simd::copy(from, bytes, slot);
    }
    if (!choice_.wantsCost()) return choice_.noteWrite();
    choice_.noteWrite(static_cast<float>(ticksNow() - start) / static_cast<float>(bytes));
  }

 private:
  // Below this, waiting for memory to have the bytes costs more than it saves.
  static constexpr std::size_t kLeastStreamedBytes = 4 * kKiB;

  simd::Combiner copy_ = simd::combinerFor(DataType::Uint8, ReduceOp::Copy);
  StoreChoice choice_;
};

}  // namespace tutti::host
