// The driver's calls that count, identify or report devices. A program that sees virtual GPUs through the runtime sees
// the same ones here, and CUDA's own libraries see the real ones (callers.h).
#include <cuda.h>

#include "allocations.h"
#include "arguments.h"
#include "callers.h"
#include "real_gpus.h"

namespace tutti::runtime {
namespace {

bool seesVirtualGpus(const void* caller) { return hasVirtualDevices() && !isCudaLibrary(caller) && isRedirected(); }

std::optional<GpuIdentity> identityFor(const void* caller, int device) {
  return seesVirtualGpus(caller) ? identityOf(device) : std::nullopt;
}

int countDevices(const void* caller, int* count) {
  check(real<"cuDeviceGetCount">(count));
  if (seesVirtualGpus(caller)) *count = deviceCount();
  return kSuccess;
}

int getDeviceHandle(const void* caller, int* handle, int device) {
  check(real<"cuDeviceGet">(handle, driverOrdinal(device)));
  if (identityFor(caller, device)) *handle = device;
  return kSuccess;
}

template <Name Function>
int getUuid(const void* caller, GpuIdentity::Uuid* uuid, int device) {
  check(real<Function>(uuid, driverOrdinal(device)));
  if (const auto identity = identityFor(caller, device)) *uuid = identity->uuid(*uuid);
  return kSuccess;
}

int getDriverAttribute(const void* caller, int* value, int attribute, int device) {
  check(real<"cuDeviceGetAttribute">(value, attribute, driverOrdinal(device)));
  if (const auto part = addressAttributeOf(device, attribute); part && seesVirtualGpus(caller)) *value = *part;
  return kSuccess;
}

int getDriverBusId(const void* caller, char* text, int length, int device) {
  check(real<"cuDeviceGetPCIBusId">(text, length, driverOrdinal(device)));
  if (const auto identity = identityFor(caller, device)) std::snprintf(text, length, "%s", identity->busId().c_str());
  return kSuccess;
}

int getHandleByBusId(const void* caller, int* handle, const char* text) {
  const std::optional<int> device = handle != nullptr && seesVirtualGpus(caller) ? deviceWithBusId(text) : std::nullopt;
  if (!device) return real<"cuDeviceGetByPCIBusId">(handle, text);
  *handle = *device;
  return kSuccess;
}

// The devices on a card share its contexts, so a context's device is the one that the thread has chosen.
template <Name Function, typename... Context>
int getDeviceOfContext(const void* caller, int* device, Context... context) {
  check(real<Function>(device, context...));
  if (seesVirtualGpus(caller)) *device = currentDeviceOn(*device);
  return kSuccess;
}

template <Name Function>
int getDeviceOfStream(const void* caller, Stream stream, int* device) {
  check(real<Function>(stream, device));
  if (seesVirtualGpus(caller)) *device = ownerOf(stream).value_or(currentDeviceOn(*device));
  return kSuccess;
}

void amendPointerAttribute(const void* caller, int attribute, void* value, const void* address) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL || !seesVirtualGpus(caller)) return;
  int& device = *static_cast<int*>(value);
  if (device >= 0) device = deviceOfAddress(address, device);
}

int getPointerAttribute(const void* caller, void* value, int attribute, const void* address) {
  check(real<"cuPointerGetAttribute">(value, attribute, address));
  amendPointerAttribute(caller, attribute, value, address);
  return kSuccess;
}

int getPointerAttributeList(const void* caller, unsigned count, int* attributes, void** values, const void* address) {
  check(real<"cuPointerGetAttributes">(count, attributes, values, address));
  for (unsigned index = 0; index < count; ++index)
    amendPointerAttribute(caller, attributes[index], values[index], address);
  return kSuccess;
}

// The capacity binds a program that uses the driver alone too, so that one is also told of it.
int getTotalMemory(const void* caller, size_t* total, int device) {
  check(real<"cuDeviceTotalMem_v2">(total, driverOrdinal(device)));
  if (capacityOfEach() != 0 && !isCudaLibrary(caller)) limitToCapacity(device, nullptr, total);
  return kSuccess;
}

int getContextMemory(const void* caller, size_t* available, size_t* total) {
  check(real<"cuMemGetInfo_v2">(available, total));
  if (capacityOfEach() != 0 && !isCudaLibrary(caller)) limitToCapacity(deviceOfContext(), available, total);
  return kSuccess;
}

}  // namespace

TUTTI_HOOK("cuGetExportTable", (const void** table, const void* id), if (jobGpuCount() > 0) noteRuntimeAt(caller);
           return real<kThis>(table, id))

TUTTI_HOOK("cuDeviceGetCount", (int* count), return countDevices(caller, count))
TUTTI_HOOK("cuDeviceGet", (int* handle, int device), return getDeviceHandle(caller, handle, device))
TUTTI_HOOK("cuDeviceGetUuid", (GpuIdentity::Uuid * uuid, int device), return getUuid<kThis>(caller, uuid, device))
TUTTI_HOOK("cuDeviceGetUuid_v2", (GpuIdentity::Uuid * uuid, int device), return getUuid<kThis>(caller, uuid, device))
TUTTI_HOOK("cuDeviceGetAttribute", (int* value, int attribute, int device),
           return getDriverAttribute(caller, value, attribute, device))
TUTTI_HOOK("cuDeviceGetPCIBusId", (char* text, int length, int device),
           return getDriverBusId(caller, text, length, device))
TUTTI_HOOK("cuDeviceGetByPCIBusId", (int* handle, const char* text), return getHandleByBusId(caller, handle, text))

TUTTI_HOOK("cuCtxGetDevice", (int* device), return getDeviceOfContext<kThis>(caller, device))
TUTTI_HOOK("cuCtxGetDevice_v2", (int* device, void* context), return getDeviceOfContext<kThis>(caller, device, context))
TUTTI_BOTH(TUTTI_HOOK, "cuStreamGetDevice", (Stream stream, int* device),
           return getDeviceOfStream<kThis>(caller, stream, device))
TUTTI_HOOK("cuPointerGetAttribute", (void* value, int attribute, const void* address),
           return getPointerAttribute(caller, value, attribute, address))
TUTTI_HOOK("cuPointerGetAttributes", (unsigned count, int* attributes, void** values, const void* address),
           return getPointerAttributeList(caller, count, attributes, values, address))

TUTTI_HOOK("cuDeviceTotalMem_v2", (size_t * total, int device), return getTotalMemory(caller, total, device))
TUTTI_HOOK("cuMemGetInfo_v2", (size_t * available, size_t* total), return getContextMemory(caller, available, total))

}  // namespace tutti::runtime
