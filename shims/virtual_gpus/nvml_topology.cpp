#include "nvml_topology.h"

#include <cstring>
#include <vector>

#include "hook.h"
#include "nvml_handles.h"
#include "nvml_layouts.h"
#include "real_gpus.h"
#include "runtime/gpu_identity.h"

namespace tutti::runtime {
namespace {

// From nvmlGpuTopologyLevel_t, nvmlGpuP2PCapsIndex_t and nvmlGpuP2PStatus_t.
constexpr int kLevelOfOneSwitch = 10;
constexpr int kNvLinkCapability = 2;
constexpr int kLastCapability = 4;
constexpr int kPeerStatusOk = 0;
constexpr int kPeerStatusNotSupported = 5;

using PciPathFinder = int (*)(const char* firstBusId, const char* secondBusId, int* path);

constinit std::atomic<PciPathFinder> realPciPathFinder{nullptr};

bool shareACard(void* first, void* second) { return first != second && realHandleOf(first) == realHandleOf(second); }

// Gives the cards that NVML lists when `list` is called with a count and an array.
template <typename List>
std::vector<void*> listCards(List list) {
  unsigned count = 0;
  check(list(&count, nullptr));
  std::vector<void*> cards(count);
  if (count != 0) check(list(&count, cards.data()));
  return cards;
}

// Lists the virtual GPUs on those cards in NVML's way, in which a count of zero asks only for their number.
int listGpusOn(const std::vector<void*>& cards, std::optional<int> except, unsigned* count, void** handles) {
  if (count == nullptr || (*count != 0 && handles == nullptr)) return kInvalidArgument;
  std::vector<void*> found;
  for (int gpu = 0; gpu < jobGpuCount(); ++gpu) {
    void* handle = nullptr;
    check(getHandleOfGpu(gpu, &handle));
    if (gpu != except && std::ranges::find(cards, realHandleOf(handle)) != cards.end()) found.push_back(handle);
  }
  if (*count != 0) {
    found.resize(std::min<size_t>(found.size(), *count));
    std::ranges::copy(found, handles);
  }
  *count = found.size();
  return kSuccess;
}

// It keeps that of any other device, such as a network adapter.
std::string realBusIdOf(const char* busId) {
  const std::optional<GpuIdentity> named = GpuIdentity::fromBusId(busId);
  if (!named) return busId;
  void* card = nullptr;
  PciInfo info{};
  check(getRealHandleOfGpu(named->index, &card));
  check(real<"nvmlDeviceGetPciInfo_v3">(card, &info));
  return info.busId.data();
}

int findPciPath(const char* firstBusId, const char* secondBusId, int* path) {
  constexpr int kPathThroughOneSwitch = 0;  // Printed as PIX.
  return guarded([&] {
    const std::string first = realBusIdOf(firstBusId);
    const std::string second = realBusIdOf(secondBusId);
    if (first != second) return realPciPathFinder.load()(first.c_str(), second.c_str(), path);
    *path = kPathThroughOneSwitch;
    return kSuccess;
  });
}

}  // namespace

int getCommonAncestor(void* first, void* second, int* level) {
  if (level == nullptr || !shareACard(first, second))
    return real<"nvmlDeviceGetTopologyCommonAncestor">(realHandleOf(first), realHandleOf(second), level);
  *level = kLevelOfOneSwitch;
  return kSuccess;
}

int getPeerStatus(void* first, void* second, int capability, int* status) {
  if (status == nullptr || capability < 0 || capability > kLastCapability || !shareACard(first, second))
    return real<"nvmlDeviceGetP2PStatus">(realHandleOf(first), realHandleOf(second), capability, status);
  *status = capability == kNvLinkCapability ? kPeerStatusNotSupported : kPeerStatusOk;
  return kSuccess;
}

int getNearestGpus(void* handle, int level, unsigned* count, void** handles) {
  const auto list = [&](unsigned* number, void** found) {
    return real<"nvmlDeviceGetTopologyNearestGpus">(realHandleOf(handle), level, number, found);
  };
  if (jobGpuCount() == 0) return list(count, handles);
  std::vector<void*> cards = listCards(list);
  if (level >= kLevelOfOneSwitch) cards.push_back(realHandleOf(handle));
  return listGpusOn(cards, gpuOfHandle(handle), count, handles);
}

int getGpusNearCpu(unsigned cpu, unsigned* count, void** handles) {
  const auto list = [&](unsigned* number, void** found) {
    return real<"nvmlSystemGetTopologyGpuSet">(cpu, number, found);
  };
  return jobGpuCount() == 0 ? list(count, handles) : listGpusOn(listCards(list), std::nullopt, count, handles);
}

bool findsPciPath(const void* tableId, size_t index) {
  constexpr std::array<uint8_t, 16> kTableOfNvidiaSmi{0xc4, 0xfe, 0x3e, 0x6c, 0xc9, 0x8f, 0x6c, 0x4e,
                                                      0xa3, 0x27, 0xee, 0x69, 0x6e, 0x12, 0xf7, 0xc4};
  constexpr size_t kIndex = 23;
  return index == kIndex && std::memcmp(tableId, kTableOfNvidiaSmi.data(), kTableOfNvidiaSmi.size()) == 0;
}

void* hookPciPath(void* function) {
  realPciPathFinder = reinterpret_cast<PciPathFinder>(function);
  return reinterpret_cast<void*>(findPciPath);
}

}  // namespace tutti::runtime
