// The structures of NVML's that the hooks read or amend. The CUDA toolkit need not have its header.
#pragma once

#include <array>
#include <cstdint>

namespace tutti::runtime {

struct PciAddress {
  unsigned domain;
  unsigned bus;
  unsigned device;
};

// The layout of nvmlPciInfo_t. Before its third version it had no second bus id.
struct PciInfo {
  std::array<char, 16> legacyBusId;
  PciAddress address;
  std::array<unsigned, 2> ids;
  std::array<char, 32> busId;
};

// The layout of nvmlPciInfoExt_t.
struct ExtendedPciInfo {
  unsigned version;
  PciAddress address;
  std::array<unsigned, 4> idsAndClasses;
  std::array<char, 32> busId;
};

// The layouts of nvmlMemory_t and nvmlMemory_v2_t.
struct MemoryInfo {
  uint64_t total;
  uint64_t free;
  uint64_t used;
};

struct VersionedMemoryInfo {
  unsigned version;
  uint64_t total;
  uint64_t reserved;
  uint64_t free;
  uint64_t used;
};

// The layout of nvmlUUID_t.
struct VersionedUuid {
  static constexpr unsigned kText = 1;
  static constexpr unsigned kBinary = 2;

  unsigned version;
  unsigned type;
  std::array<char, 41> value;
};

}  // namespace tutti::runtime
