#include "window/flat_space.h"

#include <algorithm>
#include <climits>
#include <cstring>

#include "base/waiting.h"

namespace tutti::window {

FlatSpace::Plot FlatSpace::take(std::size_t bytes, int rows) {
  if (rows_.use_count() == 1) usedBytes_ = 0;
  if (!rows_ || usedBytes_ + bytes > rowBytes_) {
    rows_ = gpu::driver().reserveAddresses(roundUp(bytes, kRowBytes) * rows);
    rowBytes_ = roundUp(bytes, kRowBytes);
    usedBytes_ = 0;
  }
  return {{rows_, rows_.get() + std::exchange(usedBytes_, usedBytes_ + bytes)}, rowBytes_};
}

gpu::Memory FlatSpace::publish(const Head& description, int ranks, int lsaSize) {
  Head head = description;
  std::vector<int> rows(ranks, INT_MIN);
  for (int lsa = 0; lsa < lsaSize; ++lsa) {
    rows[head.rank - head.lsaRank + lsa] = lsa * static_cast<int>(head.rowsApart);
  }
  std::vector<std::byte> bytes(roundUp(sizeof head + std::span(rows).size_bytes(), alignof(Head)));
  if (!heads_ || headBytesUsed_ + bytes.size() > gpu::kAllocationUnit) {
    heads_ = gpu::driver().allocateVirtual(gpu::kAllocationUnit);
    headBytesUsed_ = 0;
  }
  gpu::Memory copy(heads_, heads_.get() + std::exchange(headBytesUsed_, headBytesUsed_ + bytes.size()));
  head.rowsOfRanks = copy.get() + sizeof head;
  std::memcpy(bytes.data(), &head, sizeof head);
  std::memcpy(&bytes[sizeof head], rows.data(), std::span(rows).size_bytes());
  upload(copy.get(), bytes);
  return copy;
}

void upload(std::byte* to, std::span<const std::byte> from) {
  const gpu::OwnedStream stream = gpu::driver().createStream();
  gpu::driver().copy(stream.get(), to, from.data(), from.size());
  while (!gpu::driver().idle(stream.get())) yieldOrNap();
}

// A copy engine does this even while other ranks' kernels fill the device.
void zero(std::span<std::byte> memory) {
  const std::vector<std::byte> zeros(std::min(memory.size(), 16 * kMiB));
  for (std::size_t done = 0; done < memory.size(); done += zeros.size()) {
    upload(&memory[done], std::span(zeros).first(std::min(zeros.size(), memory.size() - done)));
  }
}

}  // namespace tutti::window
