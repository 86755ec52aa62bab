// Reads a remote key that ucp_rkey_pack() has made. No other call of UCX's tells which of its memory domains have
// registered a buffer, and the format is stable, since releases exchange these keys with each other.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

namespace tutti::cluster {

// It starts with a 64-bit mask of the memory domains, and a byte for the type of memory. For each domain there follow a
// byte with the size of its key, and that key. The key of cuda_copy, which registers any GPU memory, is empty.
inline bool hasKeyOfAnyDomain(std::span<const std::byte> packed) {
  std::uint64_t domains = 0;
  if (packed.size() <= sizeof domains) return false;
  std::memcpy(&domains, packed.data(), sizeof domains);
  // Up to the first key that is not empty, the sizes are adjacent.
  const std::span<const std::byte> sizes = packed.subspan(sizeof domains + 1);
  return std::ranges::any_of(sizes.first(std::min<std::size_t>(std::popcount(domains), sizes.size())),
                             [](std::byte size) { return size != std::byte{0}; });
}

}  // namespace tutti::cluster
