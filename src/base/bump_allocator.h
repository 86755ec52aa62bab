#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "base/arithmetic.h"

namespace tutti {

// Lays arrays out one after another in zeroed memory. Given no memory, it only measures.
class BumpAllocator {
 public:
  explicit BumpAllocator(std::byte* memory = nullptr) : base_(reinterpret_cast<std::uintptr_t>(memory)) {}

  template <class T>
  std::span<T> take(std::size_t count, std::size_t alignment = kFalseSharingBytes) {
    const std::size_t start = roundUp(used_, alignment);
    used_ = start + count * sizeof(T);
    return {reinterpret_cast<T*>(base_ + start), count};
  }

  std::span<std::byte> takePages(std::size_t bytes) { return take<std::byte>(roundUp(bytes, kPageBytes), kPageBytes); }
  std::size_t used() const { return used_; }

 private:
  std::uintptr_t base_;
  std::size_t used_ = 0;
};

// The bytes that a Region takes, when its constructor takes its members from an allocator.
template <class Region, class... Args>
std::size_t measure(const Args&... arguments) {
  BumpAllocator allocator;
  [[maybe_unused]] const Region region(allocator, arguments...);
  return allocator.used();
}

}  // namespace tutti
