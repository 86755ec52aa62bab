// The runtime's calls that count, choose, describe or wait for devices.
#include <cuda_runtime_api.h>

#include <cstring>

#include "allocations.h"
#include "arguments.h"

namespace tutti::runtime {
namespace {

bool shareARealGpu(int first, int second) {
  return isDevice(first) && isDevice(second) && runtimeOrdinal(first) == runtimeOrdinal(second);
}

int getDeviceCount(int* count) {
  const int devices = deviceCount();
  const int result = real<"cudaGetDeviceCount">(count);
  if (result == kSuccess && devices > 0) *count = devices;
  return result;
}

int setDevice(int device) {
  const int result = real<"cudaSetDevice">(runtimeOrdinal(device));
  if (result == kSuccess && isDevice(device)) setCurrentDevice(device);
  return result;
}

int getDevice(int* device) {
  const int realCurrent = runtimeOrdinal(currentDevice());
  const int result = real<"cudaGetDevice">(device);
  if (result != kSuccess) return result;
  // Otherwise the thread has been moved to another real GPU through the driver.
  if (*device == realCurrent) *device = currentDevice();
  return kSuccess;
}

int setValidDevices(const int* devices, int count) {
  if (devices == nullptr || count <= 0) return real<"cudaSetValidDevices">(devices, count);
  std::vector<int> realGpus;
  for (int index = 0; index < count; ++index) {
    const int realGpu = runtimeOrdinal(devices[index]);
    if (std::ranges::find(realGpus, realGpu) == realGpus.end()) realGpus.push_back(realGpu);
  }
  const int result = real<"cudaSetValidDevices">(realGpus.data(), static_cast<int>(realGpus.size()));
  if (result == kSuccess && !isProgramThread() && isDevice(devices[0])) setCurrentDevice(devices[0]);
  return result;
}

int synchronizeDevice() {
  markInUse(currentDevice());
  if (!severalInUse()) return real<"cudaDeviceSynchronize">();
  const int result = synchronizeStreamsOf(currentDevice());
  collectGarbage();
  return result;
}

// The context of several devices has to stay, so the device only loses its memory.
int resetDevice() {
  markInUse(currentDevice());
  if (!severalInUse()) {
    forgetStreams();
    forgetAllocations();
    return real<"cudaDeviceReset">();
  }
  const int result = synchronizeStreamsOf(currentDevice());
  freeAllocationsOf(currentDevice());
  return result;
}

int runtimeCanAccessPeer(int* answer, int device, int peer) {
  if (answer == nullptr || !shareARealGpu(device, peer)) {
    return real<"cudaDeviceCanAccessPeer">(answer, runtimeOrdinal(device), runtimeOrdinal(peer));
  }
  *answer = device != peer ? 1 : 0;
  return kSuccess;
}

int enablePeerAccess(int peer, unsigned flags) {
  if (peer != currentDevice() && flags == 0 && shareARealGpu(currentDevice(), peer)) return kSuccess;
  const int result = real<"cudaDeviceEnablePeerAccess">(runtimeOrdinal(peer), flags);
  if (result != cudaErrorPeerAccessAlreadyEnabled || deviceCount() == 0) return result;
  real<"cudaGetLastError">();  // Another pair of virtual devices on the same two real GPUs came first.
  return kSuccess;
}

// Access stays, because other pairs of virtual devices may depend on it.
int disablePeerAccess(int peer) {
  if (peer != currentDevice() && isDevice(peer)) return kSuccess;
  return real<"cudaDeviceDisablePeerAccess">(runtimeOrdinal(peer));
}

int getP2pAttribute(int* value, int attribute, int source, int destination) {
  if (value == nullptr || source == destination || !shareARealGpu(source, destination)) {
    return real<"cudaDeviceGetP2PAttribute">(value, attribute, runtimeOrdinal(source), runtimeOrdinal(destination));
  }
  const bool supported = attribute == cudaDevP2PAttrAccessSupported ||
                         attribute == cudaDevP2PAttrNativeAtomicSupported ||
                         attribute == cudaDevP2PAttrCudaArrayAccessSupported;
  *value = supported ? 1 : 0;
  return kSuccess;
}

template <Name Function>
int getProperties(cudaDeviceProp* properties, int device) {
  // The bus, device and domain, in that order. The members before them are where they were in CUDA 12.
  constexpr size_t kAddressIn12 = 584;
  constexpr size_t kAddressIn13 = 568;
  static_assert(offsetof(cudaDeviceProp, pciBusID) == (CUDART_VERSION >= 13000 ? kAddressIn13 : kAddressIn12));
  check(real<Function>(properties, runtimeOrdinal(device)));
  const std::optional<GpuIdentity> identity = identityOf(device);
  if (!identity) return kSuccess;
  properties->uuid = std::bit_cast<cudaUUID_t>(identity->uuid(std::bit_cast<GpuIdentity::Uuid>(properties->uuid)));
  if (capacityOfEach() != 0) properties->totalGlobalMem = capacityOfEach();
  const std::array address{identity->bus(), 0, identity->domain()};
  std::memcpy(reinterpret_cast<char*>(properties) + (hasCuda13Signatures() ? kAddressIn13 : kAddressIn12), &address,
              sizeof address);
  return kSuccess;
}

int getAttribute(int* value, int attribute, int device) {
  check(real<"cudaDeviceGetAttribute">(value, attribute, runtimeOrdinal(device)));
  *value = addressAttributeOf(device, attribute).value_or(*value);
  return kSuccess;
}

int getBusId(char* text, int length, int device) {
  check(real<"cudaDeviceGetPCIBusId">(text, length, runtimeOrdinal(device)));
  if (const auto identity = identityOf(device)) std::snprintf(text, length, "%s", identity->busId().c_str());
  return kSuccess;
}

int getDeviceByBusId(int* found, const char* text) {
  const std::optional<int> device = found != nullptr ? deviceWithBusId(text) : std::nullopt;
  if (!device) return real<"cudaDeviceGetByPCIBusId">(found, text);
  *found = *device;
  return kSuccess;
}

}  // namespace

TUTTI_HOOK("cudaGetDeviceCount", (int* count), return getDeviceCount(count))
TUTTI_HOOK("cudaSetDevice", (int device), return setDevice(device))
TUTTI_HOOK("cudaGetDevice", (int* device), return getDevice(device))
TUTTI_HOOK("cudaSetValidDevices", (const int* devices, int count), return setValidDevices(devices, count))
TUTTI_HOOK("cudaDeviceSynchronize", (), return synchronizeDevice())
TUTTI_HOOK("cudaThreadSynchronize", (), return synchronizeDevice())
TUTTI_HOOK("cudaDeviceReset", (), return resetDevice())
TUTTI_HOOK("cudaThreadExit", (), return resetDevice())

TUTTI_HOOK("cudaDeviceCanAccessPeer", (int* answer, int device, int peer),
           return runtimeCanAccessPeer(answer, device, peer))
TUTTI_HOOK("cudaDeviceEnablePeerAccess", (int peer, unsigned flags), return enablePeerAccess(peer, flags))
TUTTI_HOOK("cudaDeviceDisablePeerAccess", (int peer), return disablePeerAccess(peer))
TUTTI_HOOK("cudaDeviceGetP2PAttribute", (int* value, int attribute, int source, int destination),
           return getP2pAttribute(value, attribute, source, destination))
TUTTI_HOOK("cudaDeviceGetP2PAtomicCapabilities",
           (unsigned* capabilities, const void* operations, unsigned count, int source, int destination),
           return real<kThis>(capabilities, operations, count, runtimeOrdinal(source), runtimeOrdinal(destination)))

TUTTI_HOOK("cudaGetDeviceProperties", (cudaDeviceProp * properties, int device),
           return getProperties<kThis>(properties, device))
TUTTI_HOOK("cudaGetDeviceProperties_v2", (cudaDeviceProp * properties, int device),
           return getProperties<kThis>(properties, device))
TUTTI_HOOK("cudaDeviceGetAttribute", (int* value, int attribute, int device),
           return getAttribute(value, attribute, device))
TUTTI_HOOK("cudaDeviceGetPCIBusId", (char* text, int length, int device), return getBusId(text, length, device))
TUTTI_HOOK("cudaDeviceGetByPCIBusId", (int* device, const char* text), return getDeviceByBusId(device, text))

// cudaChooseDevice needs no hook: a real ordinal is that of the real GPU's first virtual device.
TUTTI_DEVICE_AT("cudaArrayGetMemoryRequirements", 2)
TUTTI_DEVICE_AT("cudaDeviceGetDefaultMemPool", 1)
TUTTI_DEVICE_AT("cudaDeviceGetGraphMemAttribute", 0)
TUTTI_DEVICE_AT("cudaDeviceGetHostAtomicCapabilities", 3)
TUTTI_DEVICE_AT("cudaDeviceGetMemPool", 1)
TUTTI_DEVICE_AT("cudaDeviceGetNvSciSyncAttributes", 1)
TUTTI_DEVICE_AT("cudaDeviceGetTexture1DLinearMaxWidth", 2)
TUTTI_DEVICE_AT("cudaDeviceGraphMemTrim", 0)
TUTTI_DEVICE_AT("cudaDeviceRegisterAsyncNotification", 0)
TUTTI_DEVICE_AT("cudaDeviceSetGraphMemAttribute", 0)
TUTTI_DEVICE_AT("cudaDeviceSetMemPool", 0)
TUTTI_DEVICE_AT("cudaDeviceUnregisterAsyncNotification", 0)
TUTTI_DEVICE_AT("cudaInitDevice", 0)
TUTTI_DEVICE_AT("cudaKernelSetAttributeForDevice", 3)
TUTTI_DEVICE_AT("cudaMipmappedArrayGetMemoryRequirements", 2)

}  // namespace tutti::runtime
