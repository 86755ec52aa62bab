#include "window/flat_space.h"

#include <algorithm>
#include <climits>
#include <cstring>

#include "base/waiting.h"

namespace tutti::window {

FlatSpace::Range FlatSpace::take(std::size_t bytes, int rows) {
  if (rows_.use_count() == 1) usedBytes_ = 0;
  if (!rows_ || usedBytes_ + bytes > rowBytes_) {
    rows_ = gpu::driver().reserveAddresses(roundUp(bytes, kRowBytes) * rows);
    rowBytes_ = roundUp(bytes, kRowBytes);
    usedBytes_ = 0;
  }
  return {{rows_, rows_.get() + std::exchange(usedBytes_, usedBytes_ + bytes)}, rowBytes_};
}

gpu::Memory FlatSpace::publish(const Header& description, int ranks, int lsaSize) {
  Header header = description;
  std::vector<int> rows(ranks, INT_MIN);
  for (int lsa = 0; lsa < lsaSize; ++lsa) {
    rows[header.rank - header.lsaRank + lsa] = lsa * static_cast<int>(header.rowsApart);
  }
  std::vector<std::byte> bytes(roundUp(sizeof header + std::span(rows).size_bytes(), alignof(Header)));
  if (!headers_ || headerBytesUsed_ + bytes.size() > gpu::kAllocationUnit) {
    headers_ = gpu::driver().allocateVirtual(gpu::kAllocationUnit);
    headerBytesUsed_ = 0;
  }
  gpu::Memory copy(headers_, headers_.get() + std::exchange(headerBytesUsed_, headerBytesUsed_ + bytes.size()));
  header.rowsOfRanks = copy.get() + sizeof header;
  std::memcpy(bytes.data(), &header, sizeof header);
  std::memcpy(&bytes[sizeof header], rows.data(), std::span(rows).size_bytes());
  upload(copy.get(), bytes);
  return copy;
}

void upload(std::byte* to, std::span<const std::byte> from) {
  const gpu::OwnedStream stream = gpu::driver().createStream();
  gpu::driver().copy(stream.get(), to, from.data(), from.size());
  while (!gpu::driver().idle(stream.get())) yieldOrSleepBriefly();
}

// It copies zeros, since a memset may be a kernel, which could not start while other ranks' kernels fill the device.
void zero(std::span<std::byte> memory) {
  const std::vector<std::byte> zeros(std::min(memory.size(), 16 * kMiB));
  for (std::size_t done = 0; done < memory.size(); done += zeros.size()) {
    upload(&memory[done], std::span(zeros).first(std::min(zeros.size(), memory.size() - done)));
  }
}

}  // namespace tutti::window
