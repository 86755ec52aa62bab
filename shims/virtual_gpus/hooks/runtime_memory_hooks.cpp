// The runtime's calls that allocate, free or describe memory.
#include <cuda_runtime_api.h>

#include "allocations.h"
#include "arguments.h"
#include "layouts.h"

namespace tutti::runtime {
namespace {

constexpr Release kFree = real<"cudaFree", void*>;
constexpr Release kFreeHost = real<"cudaFreeHost", void*>;
constexpr Release kCloseMapping = real<"cudaIpcCloseMemHandle", void*>;

template <Name Function, typename... Arguments>
int allocateOrReclaim(Arguments... arguments) {
  const RuntimeAllocation accounted;
  const int result = real<Function>(arguments...);
  if (result != kOutOfMemory || !reclaimMemory()) return result;
  real<"cudaGetLastError">();
  return real<Function>(arguments...);
}

template <Name Function, typename... Flags>
int allocate(void** start, size_t size, Flags... flags) {
  markInUse(currentDevice());
  const Charge charged = charge(currentDevice(), size);
  check(allocateOrReclaim<Function>(start, size, flags...));
  addAllocation(*start, size, currentDevice(), kFree, charged);
  return kSuccess;
}

// Pinned memory does not put a device in use: data loaders allocate it on threads that never chose one.
template <Name Function, typename... Flags>
int allocatePinned(void** start, size_t size, Flags... flags) {
  check(allocateOrReclaim<Function>(start, size, flags...));
  addAllocation(*start, size, currentDevice(), kFreeHost);
  return kSuccess;
}

int allocatePitched(void** start, size_t* pitch, size_t width, size_t height) {
  markInUse(currentDevice());
  const Charge charged = charge(currentDevice(), bytesOfRows(width, height));
  check(allocateOrReclaim<"cudaMallocPitch">(start, pitch, width, height));
  addAllocation(*start, *pitch * height, currentDevice(), kFree, charged);
  return kSuccess;
}

int allocateVolume(cudaPitchedPtr* volume, cudaExtent extent) {
  markInUse(currentDevice());
  const Charge charged = charge(currentDevice(), bytesOfRows(extent.width, extent.height * extent.depth));
  check(allocateOrReclaim<"cudaMalloc3D">(volume, extent));
  addAllocation(volume->ptr, volume->pitch * extent.height * extent.depth, currentDevice(), kFree, charged);
  return kSuccess;
}

// Devices on one real GPU share its pool, which must not make one device's stream wait to reuse another's memory.
void keepDevicesApartInPool(int device) {
  cudaMemPool_t pool = nullptr;
  int allowed = 0;
  if (real<"cudaDeviceGetMemPool">(&pool, runtimeOrdinal(device)) != kSuccess) return;
  real<"cudaMemPoolSetAttribute">(pool, cudaMemPoolReuseAllowInternalDependencies, &allowed);
}

template <Name Function, typename... Pool>
int allocateInStream(void** start, size_t size, Stream stream, Pool... pool) {
  stream = streamFor<Function>(stream);
  const int device = ownerOf(stream).value_or(currentDevice());
  if (severalInUse() && sizeof...(Pool) == 0) keepDevicesApartInPool(device);
  const Charge charged = charge(device, size);
  check(allocateOrReclaim<Function>(start, size, pool..., stream));
  addAllocation(*start, size, device, nullptr, charged);
  return kSuccess;
}

int openMapping(void** start, cudaIpcMemHandle_t handle, unsigned flags) {
  markInUse(currentDevice());
  check(real<"cudaIpcOpenMemHandle">(start, handle, flags));
  void* base = nullptr;
  size_t size = 1;
  real<"cuMemGetAddressRange_v2">(&base, &size, *start);
  addAllocation(*start, size, currentDevice(), kCloseMapping);
  return kSuccess;
}

// A bad pointer goes straight to the runtime, because a postponed free could not report it.
int freeMemory(void* start, Release release) {
  if (start == nullptr || !severalInUse() || ownerOfAddress(start)) return freeAllocation(start, release);
  PointerAttributes attributes{};
  real<"cudaPointerGetAttributes">(&attributes, start);
  return attributes.type == cudaMemoryTypeUnregistered ? release(start) : freeAllocation(start, release);
}

int getMemoryInfo(size_t* available, size_t* total) {
  collectGarbage();
  check(real<"cudaMemGetInfo">(available, total));
  if (isDevice(currentDevice())) limitToCapacity(currentDevice(), available, total);
  return kSuccess;
}

int getPointerAttributes(cudaPointerAttributes* attributes, const void* address) {
  const int result = real<"cudaPointerGetAttributes">(attributes, address);
  if (result != kSuccess || attributes->device < 0) return result;
  attributes->device = deviceOfAddress(address, attributes->device);
  return kSuccess;
}

int addAllocationNode(void* node, void* graph, const void* after, size_t count, cudaMemAllocNodeParams* parameters) {
  constexpr Name kFunction{"cudaGraphAddMemAllocNode"};
  if (parameters == nullptr) return kInvalidValue;
  cudaMemAllocNodeParams copy = *parameters;
  const auto access = mergeAccess<kFunction>(reinterpret_cast<const Access*>(copy.accessDescs), copy.accessDescCount);
  copy.poolProps.location = locationFor<kFunction>(copy.poolProps.location);
  copy.accessDescs = reinterpret_cast<const cudaMemAccessDesc*>(access.data());
  copy.accessDescCount = access.size();
  const Location named = std::bit_cast<Location>(parameters->poolProps.location);
  const Charge charged = named.type == Location::kDevice ? charge(named.id, copy.bytesize) : nullptr;
  check(allocateOrReclaim<kFunction>(node, graph, after, count, &copy));
  parameters->dptr = copy.dptr;
  if (charged) addAllocation(copy.dptr, copy.bytesize, named.id, nullptr, charged);
  return kSuccess;
}

}  // namespace

TUTTI_HOOK("cudaMalloc", (void** start, size_t size), return allocate<kThis>(start, size))
TUTTI_HOOK("cudaMallocManaged", (void** start, size_t size, unsigned flags), return allocate<kThis>(start, size, flags))
TUTTI_HOOK("cudaMallocHost", (void** start, size_t size), return allocatePinned<kThis>(start, size))
TUTTI_HOOK("cudaHostAlloc", (void** start, size_t size, unsigned flags),
           return allocatePinned<kThis>(start, size, flags))
TUTTI_HOOK("cudaMallocPitch", (void** start, size_t* pitch, size_t width, size_t height),
           return allocatePitched(start, pitch, width, height))
TUTTI_HOOK("cudaMalloc3D", (cudaPitchedPtr * volume, cudaExtent extent), return allocateVolume(volume, extent))
TUTTI_HOOK("cudaIpcOpenMemHandle", (void** start, cudaIpcMemHandle_t handle, unsigned flags),
           return openMapping(start, handle, flags))
TUTTI_BOTH(TUTTI_HOOK, "cudaMallocAsync", (void** start, size_t size, Stream stream),
           return allocateInStream<kThis>(start, size, stream))
TUTTI_BOTH(TUTTI_HOOK, "cudaMallocFromPoolAsync", (void** start, size_t size, cudaMemPool_t pool, Stream stream),
           return allocateInStream<kThis>(start, size, stream, pool))
TUTTI_HOOK("cudaGraphAddMemAllocNode",
           (void* node, void* graph, const void* after, size_t count, cudaMemAllocNodeParams* parameters),
           return addAllocationNode(node, graph, after, count, parameters))

TUTTI_HOOK("cudaFree", (void* start), return freeMemory(start, kFree))
TUTTI_HOOK("cudaFreeHost", (void* start), return freeMemory(start, kFreeHost))
TUTTI_HOOK("cudaIpcCloseMemHandle", (void* start), return freeMemory(start, kCloseMapping))
TUTTI_HOOK("cudaFreeArray", (void* array), return freeAllocation(array, real<kThis, void*>))
TUTTI_HOOK("cudaFreeMipmappedArray", (void* array), return freeAllocation(array, real<kThis, void*>))
TUTTI_BOTH(TUTTI_HOOK, "cudaFreeAsync", (void* start, Stream stream), removeAllocations(start, 1);
           return real<kThis>(start, streamFor<kThis>(stream)))

TUTTI_HOOK("cudaMemGetInfo", (size_t * available, size_t* total), return getMemoryInfo(available, total))
TUTTI_HOOK("cudaPointerGetAttributes", (cudaPointerAttributes * attributes, const void* address),
           return getPointerAttributes(attributes, address))

TUTTI_ACCESS_AT("cudaMemPoolSetAccess", 1)
TUTTI_LOCATED_AT("cudaMemGetDefaultMemPool", Location, 1)
TUTTI_LOCATED_AT("cudaMemGetMemPool", Location, 1)
TUTTI_LOCATED_AT("cudaMemPoolCreate", cudaMemPoolProps, 1)
TUTTI_LOCATED_AT("cudaMemPoolGetAccess", Location, 2)
TUTTI_LOCATED_AT("cudaMemSetMemPool", Location, 0)

}  // namespace tutti::runtime
