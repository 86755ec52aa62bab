// The device addresses of windows. A kernel finds a peer's memory by adding a multiple of 4 GiB, so windows go side by
// side into rows of that length, a row for each rank.
#pragma once

#include <array>
#include <vector>

#include "gpu/driver/driver.h"

namespace tutti::window {

// What an ncclWindow_t points to, laid out as programs built with any of NCCL's device headers expect.
struct alignas(128) Head {
  void* unused;
  std::byte* firstRanksStart;
  int lsaRank;
  int rank;
  std::uint32_t rowsApart;  // In units of kRowBytes.
  std::array<std::uint32_t, 17> multimemAndGin{};
  // Kernels built with NCCL 2.32.7 find a peer through this table. For each rank of the communicator it has the rows
  // from the first rank's start, or INT_MIN if the rank is no neighbour.
  const std::byte* rowsOfRanks = nullptr;
};

class FlatSpace {
 public:
  static constexpr std::size_t kRowBytes = std::size_t{4} << 30;

  struct Plot {
    gpu::Memory start;  // In the first row. It keeps the addresses.
    std::size_t rowBytes;
  };

  Plot take(std::size_t bytes, int rows);
  // Puts a copy in device memory, with its table. Unlike an allocation of its own, dropping it never waits for the
  // device.
  gpu::Memory publish(const Head& description, int ranks, int lsaSize);

 private:
  gpu::Memory rows_;
  std::size_t rowBytes_ = 0;
  std::size_t usedBytes_ = 0;
  gpu::Memory heads_;
  std::size_t headBytesUsed_ = 0;
};

// Both have finished on return, and wait for none of the program's streams.
void upload(std::byte* to, std::span<const std::byte> from);
void zero(std::span<std::byte> memory);

}  // namespace tutti::window
