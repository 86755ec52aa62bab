// `tutti run --gpu-memory`: how much of each virtual GPU's capacity the job's processes have allocated.
//
// Each process keeps its counts in a row of a file that the job shares, and holds a lock on that row. So the counts of
// a process that has died stop counting, as its memory is freed.
#pragma once

#include <cstddef>
#include <memory>

#include "base/arithmetic.h"

namespace tutti::runtime {

// 0 if virtual GPUs simply share their card's memory.
size_t capacityOfEach();
// The GPU is given by its index in the job.
size_t bytesInUseOn(int gpu);

// Turns what the real GPU has into what the device has. Either pointer may be null.
void limitToCapacity(int device, size_t* available, size_t* total);

// The bytes count until the result is dropped. Throws CudaFailure if they do not fit. Null if there is no capacity.
using Charge = std::shared_ptr<void>;
Charge charge(int device, size_t bytes);

// The driver chooses the pitch, and pads each row to this on every GPU so far.
inline size_t bytesOfRows(size_t width, size_t rows) {
  constexpr size_t kPitchUnit = 512;
  return roundUp(width, kPitchUnit) * rows;
}

}  // namespace tutti::runtime
