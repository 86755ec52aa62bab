// The parts of a vectored read or write.
#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <span>
#include <utility>

namespace tutti::net {

inline std::size_t bytesIn(std::span<const iovec> parts) {
  std::size_t bytes = 0;
  for (const iovec& part : parts) bytes += part.iov_len;
  return bytes;
}

// Calls `transfer` with no more than the first `bytes` of the parts.
template <class Transfer>
std::size_t transferAtMost(std::span<iovec> parts, std::size_t bytes, Transfer transfer) {
  std::size_t last = 0;
  for (; last + 1 < parts.size() && parts[last].iov_len < bytes; ++last) bytes -= parts[last].iov_len;
  const std::size_t length = std::exchange(parts[last].iov_len, std::min(parts[last].iov_len, bytes));
  const std::size_t moved = transfer(parts.first(last + 1));
  parts[last].iov_len = length;
  return moved;
}

inline std::span<iovec> skip(std::span<iovec> parts, std::size_t bytes) {
  for (; !parts.empty() && parts[0].iov_len <= bytes; parts = parts.subspan(1)) bytes -= parts[0].iov_len;
  if (!parts.empty()) parts[0] = {static_cast<std::byte*>(parts[0].iov_base) + bytes, parts[0].iov_len - bytes};
  return parts;
}

}  // namespace tutti::net
