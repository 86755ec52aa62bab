// A program that is linked to NVML. For each GPU it prints the index, UUID, bus id, and what GET_CARD says of its card.
#include <array>
#include <cstdio>

extern "C" {
// NOLINTBEGIN(readability-identifier-naming)
int nvmlInit_v2();
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** handle);
int nvmlDeviceGetPciInfo_v3(void* handle, char* info);
// NOLINTEND(readability-identifier-naming)
int nvmlDeviceGetIndex(void* handle, unsigned* index);
int nvmlDeviceGetUUID(void* handle, char* text, unsigned length);
int GET_CARD(void* handle, unsigned* card);
}

int main() {
  constexpr int kBusIdOffset = 36;
  if (nvmlInit_v2() != 0) return 1;
  void* handle = nullptr;
  for (unsigned gpu = 0; nvmlDeviceGetHandleByIndex_v2(gpu, &handle) == 0; ++gpu) {
    unsigned index = 0;
    unsigned card = 0;
    std::array<char, 96> uuid{};
    std::array<char, 96> pci{};
    if (nvmlDeviceGetIndex(handle, &index) != 0 || nvmlDeviceGetUUID(handle, uuid.data(), uuid.size()) != 0 ||
        nvmlDeviceGetPciInfo_v3(handle, pci.data()) != 0 || GET_CARD(handle, &card) != 0)
      return 1;
    std::printf("%u %s %s %u\n", index, uuid.data(), &pci[kBusIdOffset], card);
  }
}
