// The calls about devices.
#include <cstdio>
#include <cstring>
#include <set>
#include <thread>

#include "allocations.h"
#include "base/immortal.h"
#include "scheduler.h"

namespace tutti::hostrt {
namespace {

// All memory can be reached from everywhere. This only lets the calls give CUDA's results.
struct PeerAccess {
  std::mutex mutex;
  std::set<std::pair<int, int>> enabled;
};

cudaDeviceProp propertiesOf(int device) {
  const int place = machine().devices[checkedDevice(device)];
  cudaDeviceProp properties{.name = {},
                            .uuid = {"tutti-hostrt"},
                            .totalGlobalMem = machine().memoryBytes,
                            .sharedMemPerBlock = 48 * kKiB,
                            .warpSize = 32,
                            .maxThreadsPerBlock = 1024,
                            .maxThreadsPerMultiProcessor = 2048,
                            .major = 9,
                            .minor = 0,
                            .multiProcessorCount = static_cast<int>(std::max(1U, std::thread::hardware_concurrency())),
                            .canMapHostMemory = 1,
                            .managedMemory = 1,
                            .unifiedAddressing = 1,
                            .pciDomainID = place / 128,
                            .pciBusID = place % 128 + 1,
                            .pciDeviceID = 0};
  std::snprintf(properties.name, sizeof properties.name, "Tutti host device %d", place);
  std::memcpy(std::end(properties.uuid.bytes) - sizeof place, &place, sizeof place);
  return properties;
}

int attributeOf(const cudaDeviceProp& properties, cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrMaxThreadsPerBlock:
      return properties.maxThreadsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock:
      return static_cast<int>(properties.sharedMemPerBlock);
    case cudaDevAttrWarpSize:
      return properties.warpSize;
    case cudaDevAttrMultiProcessorCount:
      return properties.multiProcessorCount;
    case cudaDevAttrCanMapHostMemory:
      return properties.canMapHostMemory;
    case cudaDevAttrPciBusId:
      return properties.pciBusID;
    case cudaDevAttrPciDeviceId:
      return properties.pciDeviceID;
    case cudaDevAttrMaxThreadsPerMultiProcessor:
      return properties.maxThreadsPerMultiProcessor;
    case cudaDevAttrUnifiedAddressing:
      return properties.unifiedAddressing;
    case cudaDevAttrPciDomainId:
      return properties.pciDomainID;
    case cudaDevAttrComputeCapabilityMajor:
      return properties.major;
    case cudaDevAttrComputeCapabilityMinor:
      return properties.minor;
    case cudaDevAttrManagedMemory:
      return properties.managedMemory;
  }
  refuse(cudaErrorInvalidValue, "there is no attribute {}", static_cast<int>(attribute));
}

}  // namespace
}  // namespace tutti::hostrt

using namespace tutti;
using namespace tutti::hostrt;

cudaError_t cudaGetDeviceCount(int* count) {
  if (count != nullptr) *count = 0;
  return guarded(__func__, [&] { required(count, "count") = static_cast<int>(machine().devices.size()); });
}

cudaError_t cudaGetDevice(int* device) {
  return guarded(__func__, [&] { required(device, "device") = currentDevice; });
}

cudaError_t cudaSetDevice(int device) {
  return guarded(__func__, [&] { currentDevice = checkedDevice(device); });
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  return guarded(__func__, [&] { required(prop, "prop") = propertiesOf(device); });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int device) {
  return guarded(__func__, [&] { required(value, "value") = attributeOf(propertiesOf(device), attr); });
}

cudaError_t cudaDeviceGetPCIBusId(char* pciBusId, int length, int device) {
  return guarded(__func__, [&] {
    const cudaDeviceProp properties = propertiesOf(device);
    if (length <= 0) refuse(cudaErrorInvalidValue, "length is {}", length);
    std::snprintf(&required(pciBusId, "pciBusId"), length, "%04X:%02X:%02X.0", properties.pciDomainID,
                  properties.pciBusID, properties.pciDeviceID);
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccess, int device, int peer) {
  return guarded(__func__, [&] { required(canAccess, "canAccess") = checkedDevice(device) != checkedDevice(peer); });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return guarded(__func__, [&] {
    checkFlags(flags, 0);
    if (checkedDevice(peer) == currentDevice) refuse(cudaErrorInvalidDevice, "a device is not its own peer");
    auto& access = immortal<PeerAccess>();
    const std::lock_guard lock(access.mutex);
    if (!access.enabled.emplace(currentDevice, peer).second) {
      refuse(cudaErrorPeerAccessAlreadyEnabled, "device {} already has access to {}", currentDevice, peer);
    }
  });
}

cudaError_t cudaDeviceDisablePeerAccess(int peer) {
  return guarded(__func__, [&] {
    auto& access = immortal<PeerAccess>();
    const std::lock_guard lock(access.mutex);
    if (access.enabled.erase({currentDevice, checkedDevice(peer)}) == 0) {
      refuse(cudaErrorPeerAccessNotEnabled, "device {} has no access to {}", currentDevice, peer);
    }
  });
}

cudaError_t cudaDeviceSynchronize() {
  return guarded(__func__, [] { awaitDevice(currentDevice); });
}

cudaError_t cudaDeviceReset() {
  return guarded(__func__, [] {
    awaitDevice(currentDevice);
    scheduler().reset(currentDevice);
    allocations().reset(currentDevice);
    auto& access = immortal<PeerAccess>();
    const std::lock_guard lock(access.mutex);
    std::erase_if(access.enabled,
                  [](const auto& pair) { return pair.first == currentDevice || pair.second == currentDevice; });
  });
}
