// A plain copy through the cache.
#pragma once

#include <algorithm>
#include <cstdint>

#include "simd/combine.h"

namespace tutti::simd {

// memcpy's `rep movsb` overwrites cache lines that a peer holds without fetching them, and so is usually the quickest.
// But on Zen 3 it is twenty times slower if the destination lies just after the source within a page, which is how a
// large buffer from malloc lies to a slot in shared memory.
inline void copy(const std::byte* from, std::size_t bytes, std::byte* to) {
  constexpr std::size_t kLeastStringBytes = 2048;
  constexpr std::uintptr_t kAliasingBytes = 4096;
  const std::uintptr_t lead =
      (reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from)) % kAliasingBytes;
  if (bytes < kLeastStringBytes || lead == 0 || lead >= kCacheLineBytes / 2) {
    std::copy_n(from, bytes, to);
  } else {
    combinerFor(DataType::Uint8, ReduceOp::Copy)({&from, &to, nullptr, bytes, 1, 1, false});
  }
}

}  // namespace tutti::simd
