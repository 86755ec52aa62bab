// A mock libnvidia-ml.so.1, in which card c has the handle c + 1.
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <string_view>

namespace {

// All real devices are in PCI domain 0, and meet at a host bridge.
int findPciPath(const char* first, const char* second, int* path) {
  *path = 2;
  return std::string_view(first).starts_with("00000000:") && std::string_view(second).starts_with("00000000:") ? 0 : 6;
}

}  // namespace

extern "C" {

// NOLINTBEGIN(readability-identifier-naming)
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = std::getenv("MOCK_CARDS") != nullptr ? std::atoi(std::getenv("MOCK_CARDS")) : 1;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t* handle) {
  unsigned count = 0;
  nvmlDeviceGetCount_v2(&count);
  *handle = index + 1;
  return index < count ? 0 : 2;
}

int nvmlDeviceGetPciInfo_v3(uintptr_t handle, char* info) {
  constexpr int kBusIdOffset = 36;
  std::snprintf(info + kBusIdOffset, 32, "00000000:%02X:00.0", static_cast<uint8_t>(handle - 1));
  return 0;
}

int nvmlDeviceGetHandleByUUIDV(const void* /*uuid*/, uintptr_t* /*handle*/) { return 6; }
// NOLINTEND(readability-identifier-naming)

int nvmlDeviceGetBoardId(uintptr_t handle, unsigned* card) {
  *card = handle - 1;
  return handle > 64 ? 2 : 0;
}

int nvmlDeviceGetUUID(uintptr_t /*handle*/, char* text, unsigned length) {
  std::snprintf(text, length, "GPU-00000000-0000-0000-0000-000000000000");
  return 0;
}

int nvmlDeviceGetHandleByUUID(const char* /*text*/, uintptr_t* /*handle*/) { return 6; }

int nvmlDeviceGetIndex(uintptr_t handle, unsigned* index) {
  *index = handle - 1;
  return 0;
}

int nvmlDeviceGetTopologyCommonAncestor(uintptr_t first, uintptr_t second, int* level) {
  *level = 30;
  return first == second ? 2 : 0;
}

int nvmlDeviceGetP2PStatus(uintptr_t first, uintptr_t second, int /*capability*/, int* status) {
  *status = 1;
  return first == second ? 2 : 0;
}

// As the real one does, it finds the cards through its own exported functions.
int nvmlSystemGetTopologyGpuSet(unsigned /*cpu*/, unsigned* count, uintptr_t* handles) {
  for (unsigned card = 0; card < *count; ++card) nvmlDeviceGetHandleByIndex_v2(card, &handles[card]);
  return nvmlDeviceGetCount_v2(count);
}

// No card is near another.
int nvmlDeviceGetTopologyNearestGpus(uintptr_t /*handle*/, int /*level*/, unsigned* count, uintptr_t* /*handles*/) {
  *count = 0;
  return 0;
}

// It stands for a function of a later NVML.
int nvmlDeviceGetCardOfLaterRelease(uintptr_t handle, unsigned* card) { return nvmlDeviceGetBoardId(handle, card); }

// Two tables of one function each, chosen by the id's first byte, and the one that nvidia-smi uses.
int nvmlInternalGetExportTable(const void** table, const unsigned char* id) {
  struct Table {
    size_t bytes;
    uintptr_t (*function)(uintptr_t handle);
  };
  struct TableOfNvidiaSmi {
    size_t bytes;
    std::array<void*, 22> others;
    decltype(&findPciPath) pathFinder;
  };
  static constexpr TableOfNvidiaSmi kOfNvidiaSmi{sizeof(TableOfNvidiaSmi), {}, findPciPath};
  static constexpr std::array<Table, 2> kTables{{{sizeof(Table), [](uintptr_t handle) { return handle + 10; }},
                                                 {sizeof(Table), [](uintptr_t handle) { return handle + 20; }}}};
  *table = *id < kTables.size() ? static_cast<const void*>(&kTables.at(*id)) : &kOfNvidiaSmi;
  return 0;
}
}
