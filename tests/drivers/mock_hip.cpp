#include "mock_hip.h"

#include <hip/hip_runtime_api.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

MockHip& mockHip() {
  const auto number = [](const char* name) { return std::getenv(name) != nullptr ? std::atoi(std::getenv(name)) : 0; };
  static MockHip state{.cards = std::vector<MockHip::Card>(number("MOCK_AMD_CARDS")),
                       .countError = number("MOCK_HIP_ERROR")};
  return state;
}

hipError_t hipGetDeviceCount(int* count) {
  *count = static_cast<int>(mockHip().cards.size());
  if (mockHip().countError != 0) return static_cast<hipError_t>(mockHip().countError);
  return *count > 0 ? hipSuccess : hipErrorNoDevice;
}

hipError_t hipRuntimeGetVersion(int* version) {
  *version = mockHip().version;
  return hipSuccess;
}

hipError_t hipGetDevice(int* device) {
  *device = 0;
  return hipSuccess;
}

hipError_t hipDeviceGetUuid(hipUUID* uuid, hipDevice_t device) {
  *uuid = {};
  mockHip().cards.at(device).uuid.copy(uuid->bytes, sizeof uuid->bytes);
  return hipSuccess;
}

hipError_t hipDeviceGetPCIBusId(char* bus, int size, int device) {
  std::snprintf(bus, size, "%s", mockHip().cards.at(device).bus.c_str());
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int device) {
  *value = attribute != hipDeviceAttributeFineGrainSupport || mockHip().cards.at(device).fineGrained ? 1 : 0;
  return hipSuccess;
}

hipError_t hipExtGetLinkTypeAndHopCount(int from, int to, std::uint32_t* type, std::uint32_t* hops) {
  *type = mockHip().cards.at(from).xgmi && mockHip().cards.at(to).xgmi ? 4 : 2;  // XGMI, or else PCIe.
  *hops = 1;
  return hipSuccess;
}

// As ROCm 5.7 does, it refuses fine-grained memory on a card that has none.
hipError_t hipExtMallocWithFlags(void** address, size_t /*size*/, unsigned flags) {
  if (flags == hipDeviceMallocFinegrained && !mockHip().cards.at(0).fineGrained) return hipErrorOutOfMemory;
  mockHip().allocationFlags = flags;
  *address = &mockHip();
  return hipSuccess;
}

hipError_t hipMemImportFromShareableHandle(hipMemGenericAllocationHandle_t* handle, void* descriptor,
                                           hipMemAllocationHandleType /*type*/) {
  const bool byValue = mockHip().version >= 70'100'000;
  mockHip().importedDescriptor =
      byValue ? static_cast<int>(reinterpret_cast<std::intptr_t>(descriptor)) : *static_cast<int*>(descriptor);
  *handle = nullptr;
  return hipSuccess;
}

hipError_t hipMemAddressReserve(void** address, size_t /*size*/, size_t /*alignment*/, void* /*wanted*/,
                                unsigned long long /*flags*/) {
  *address = &mockHip();
  return hipSuccess;
}

hipError_t hipMemMap(void* /*address*/, size_t /*size*/, size_t /*offset*/, hipMemGenericAllocationHandle_t /*handle*/,
                     unsigned long long /*flags*/) {
  return hipSuccess;
}

hipError_t hipMemSetAccess(void* /*address*/, size_t /*size*/, const hipMemAccessDesc* /*list*/, size_t /*count*/) {
  return hipSuccess;
}

hipError_t hipPointerGetAttribute(void* /*value*/, hipPointer_attribute /*attribute*/, hipDeviceptr_t /*address*/) {
  return hipErrorInvalidValue;
}

hipError_t hipMemRelease(hipMemGenericAllocationHandle_t /*handle*/) { return hipSuccess; }
hipError_t hipMemUnmap(void* /*address*/, size_t /*size*/) { return hipSuccess; }
hipError_t hipMemAddressFree(void* /*address*/, size_t /*size*/) { return hipSuccess; }
hipError_t hipFree(void* /*address*/) { return hipSuccess; }
hipError_t hipGetLastError() { return hipSuccess; }
hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode* /*mode*/) { return hipSuccess; }
