// The driver's calls that allocate or free device memory. Each allocation is charged to its device's capacity, and is
// tried again if freed memory is still held somewhere.
#include <cuda.h>

#include <map>
#include <mutex>

#include "allocations.h"
#include "arguments.h"
#include "array_sizes.h"
#include "observers.h"

namespace tutti::runtime {
namespace {

template <typename Allocate>
int allocateOrRetry(Allocate allocate) {
  const int result = allocateOrAskPeers(allocate);
  return result == kOutOfMemory && !RuntimeAllocation::isUnderWay() && reclaimMemory() ? allocate() : result;
}

// A real ordinal may come from a library that knows no other.
int deviceNamedBy(const CUmemLocation& location) {
  return location.id != driverOrdinal(location.id) ? location.id : likelyDeviceOn(location.id);
}

bool isCharged() { return capacityOfEach() != 0 && !RuntimeAllocation::isUnderWay(); }

// The call leaves an address or a handle at its first argument, which stands for `extent` addresses.
template <Name Function>
int allocateInContext(const Words& words, size_t bytes, size_t extent) {
  const auto allocate = [&] { return forward<Function>(words); };
  if (!isCharged()) return allocateOrRetry(allocate);
  CUcontext context = nullptr;
  real<"cuCtxGetCurrent">(&context);
  const int device = deviceOfContext();
  const Charge charged = charge(device, bytes);
  check(allocateOrRetry(allocate));
  addAllocation(*reinterpret_cast<void**>(words[0]), extent, device, nullptr, charged, context);
  return kSuccess;
}

template <Name Function>
int allocateLinear(const Words& words, size_t bytes) {
  return allocateInContext<Function>(words, bytes, bytes);
}

// An array is listed under its handle, which is an address in the driver's heap.
template <Name Function>
int createArray(const Words& words, const CUDA_ARRAY3D_DESCRIPTOR* array, unsigned levels = 1) {
  return allocateInContext<Function>(words, array != nullptr ? bytesOfArray(*array, levels) : 0, 1);
}

int createFlatArray(const Words& words) {
  constexpr Name kFunction{"cuArrayCreate_v2"};
  const auto* flat = reinterpret_cast<const CUDA_ARRAY_DESCRIPTOR*>(words[1]);
  if (flat == nullptr) return forward<kFunction>(words);
  const CUDA_ARRAY3D_DESCRIPTOR array{flat->Width, flat->Height, 0, flat->Format, flat->NumChannels, 0};
  return createArray<kFunction>(words, &array);
}

// A pool belongs to no context, so its memory outlasts them.
template <Name Function>
int allocateFromPool(Words& words, size_t streamPosition) {
  Stream stream = translateStream<Function>(words[streamPosition]);
  const auto allocate = [&] { return forward<Function>(words); };
  if (!isCharged()) return allocateOrRetry(allocate);
  const int device = ownerOf(stream).value_or(deviceOfContext());
  const Charge charged = charge(device, words[1]);
  check(allocateOrRetry(allocate));
  addAllocation(*reinterpret_cast<void**>(words[0]), words[1], device, nullptr, charged);
  return kSuccess;
}

// As under capture, a graph's memory counts from the node that allocates it to the call or node that frees it.
int addMemoryNode(void* node, void* graph, const void* after, size_t count, CUDA_MEM_ALLOC_NODE_PARAMS* parameters) {
  constexpr Name kFunction{"cuGraphAddMemAllocNode"};
  if (parameters == nullptr || RuntimeAllocation::isUnderWay())
    return real<kFunction>(node, graph, after, count, parameters);
  CUDA_MEM_ALLOC_NODE_PARAMS copy = *parameters;
  const auto access = mergeAccess<kFunction>(reinterpret_cast<const Access*>(copy.accessDescs), copy.accessDescCount);
  copy.accessDescs = reinterpret_cast<const CUmemAccessDesc*>(access.data());
  copy.accessDescCount = access.size();
  copy.poolProps.location = locationFor<kFunction>(copy.poolProps.location);
  const int device = deviceNamedBy(parameters->poolProps.location);
  const bool isOnDevice = copy.poolProps.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  const Charge charged = isOnDevice ? charge(device, copy.bytesize) : nullptr;
  check(real<kFunction>(node, graph, after, count, &copy));
  parameters->dptr = copy.dptr;
  if (charged) addAllocation(reinterpret_cast<void*>(copy.dptr), copy.bytesize, device, nullptr, charged);
  return kSuccess;
}

// The entry goes first, since another thread may be given the same address as soon as it is free.
template <Name Function>
int forwardFree(const Words& words, size_t position = 0) {
  removeAllocations(reinterpret_cast<void*>(words[position]), 1);
  return forward<Function>(words);
}

// Null if it is not active.
CUcontext primaryContextOf(int realDevice) {
  unsigned flags = 0;
  int isActive = 0;
  CUcontext context = nullptr;
  if (real<"cuDevicePrimaryCtxGetState">(realDevice, &flags, &isActive) == kSuccess && isActive != 0 &&
      real<"cuDevicePrimaryCtxRetain">(&context, realDevice) == kSuccess)
    real<"cuDevicePrimaryCtxRelease_v2">(realDevice);
  return context;
}

// For a call that may end a primary context, and so free all that was allocated in it.
template <Name Function>
int dropPrimaryContext(int realDevice) {
  CUcontext context = capacityOfEach() != 0 ? primaryContextOf(realDevice) : nullptr;
  check(real<Function>(realDevice));
  if (context != nullptr && primaryContextOf(realDevice) == nullptr) removeAllocationsIn(context);
  return kSuccess;
}

struct PhysicalMemory {
  struct Owner {
    int device;
    Charge charge;  // Each mapping holds it too.
  };

  std::mutex mutex;
  std::map<CUmemGenericAllocationHandle, Owner> owners;
};

int createMemory(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* given, uint64_t flags) {
  constexpr Name kFunction{"cuMemCreate"};
  if (given == nullptr) return real<kFunction>(handle, size, given, flags);
  CUmemAllocationProp properties = *given;
  properties.location = locationFor<kFunction>(properties.location);
  const int device = deviceNamedBy(given->location);
  const Charge charged = given->location.type == CU_MEM_LOCATION_TYPE_DEVICE ? charge(device, size) : nullptr;
  check(allocateOrRetry([&] { return real<kFunction>(handle, size, &properties, flags); }));
  auto& memory = immortal<PhysicalMemory>();
  const std::lock_guard lock(memory.mutex);
  memory.owners[*handle] = {device, charged};
  return kSuccess;
}

int mapMemory(void* start, size_t size, size_t offset, CUmemGenericAllocationHandle handle, uint64_t flags) {
  const int result = real<"cuMemMap">(start, size, offset, handle, flags);
  auto& memory = immortal<PhysicalMemory>();
  const std::lock_guard lock(memory.mutex);
  const auto owner = memory.owners.find(handle);
  if (result == kSuccess && owner != memory.owners.end())
    addAllocation(start, size, owner->second.device, nullptr, owner->second.charge);
  return result;
}

int releaseMemory(CUmemGenericAllocationHandle handle) {
  auto& memory = immortal<PhysicalMemory>();
  std::unique_lock lock(memory.mutex);
  memory.owners.erase(handle);
  lock.unlock();
  return real<"cuMemRelease">(handle);
}

}  // namespace

TUTTI_WORD_HOOK("cuMemAlloc_v2", return allocateLinear<kThis>(words, words[1]))
TUTTI_WORD_HOOK("cuMemAllocManaged", return allocateLinear<kThis>(words, words[1]))
TUTTI_WORD_HOOK("cuMemAllocPitch_v2", return allocateLinear<kThis>(words, bytesOfRows(words[2], words[3])))
TUTTI_WORD_HOOK("cuMemFree_v2", return noteFree(forwardFree<kThis>(words)))

TUTTI_BOTH(TUTTI_WORD_HOOK, "cuMemAllocAsync", return allocateFromPool<kThis>(words, 2))
TUTTI_BOTH(TUTTI_WORD_HOOK, "cuMemAllocFromPoolAsync", return allocateFromPool<kThis>(words, 3))
TUTTI_BOTH(TUTTI_WORD_HOOK, "cuMemFreeAsync", translateStream<kThis>(words[1]); return forwardFree<kThis>(words))

TUTTI_HOOK("cuGraphAddMemAllocNode",
           (void* node, void* graph, const void* after, size_t count, CUDA_MEM_ALLOC_NODE_PARAMS* parameters),
           return addMemoryNode(node, graph, after, count, parameters))
TUTTI_WORD_HOOK("cuGraphAddMemFreeNode", return forwardFree<kThis>(words, 4))

TUTTI_WORD_HOOK("cuArrayCreate_v2", return createFlatArray(words))
TUTTI_WORD_HOOK("cuArray3DCreate_v2",
                return createArray<kThis>(words, reinterpret_cast<const CUDA_ARRAY3D_DESCRIPTOR*>(words[1])))
TUTTI_WORD_HOOK("cuMipmappedArrayCreate",
                return createArray<kThis>(words, reinterpret_cast<const CUDA_ARRAY3D_DESCRIPTOR*>(words[1]),
                                          static_cast<unsigned>(words[2])))
TUTTI_WORD_HOOK("cuArrayDestroy", return forwardFree<kThis>(words))
TUTTI_WORD_HOOK("cuMipmappedArrayDestroy", return forwardFree<kThis>(words))

TUTTI_HOOK("cuMemCreate",
           (CUmemGenericAllocationHandle * handle, size_t size, const CUmemAllocationProp* properties, uint64_t flags),
           return createMemory(handle, size, properties, flags))
TUTTI_HOOK("cuMemMap", (void* start, size_t size, size_t offset, CUmemGenericAllocationHandle handle, uint64_t flags),
           return mapMemory(start, size, offset, handle, flags))
TUTTI_HOOK("cuMemUnmap", (void* start, size_t size), removeAllocations(start, size);
           return noteFree(real<kThis>(start, size)))
TUTTI_HOOK("cuMemRelease", (CUmemGenericAllocationHandle handle), return releaseMemory(handle))

TUTTI_HOOK("cuCtxDestroy_v2", (void* context), check(real<kThis>(context)); removeAllocationsIn(context);
           return kSuccess)
TUTTI_HOOK("cuDevicePrimaryCtxRelease", (int device), return dropPrimaryContext<kThis>(driverOrdinal(device)))
TUTTI_HOOK("cuDevicePrimaryCtxRelease_v2", (int device), return dropPrimaryContext<kThis>(driverOrdinal(device)))
// The ordinal is not translated, so that a virtual device cannot take down its neighbours.
TUTTI_HOOK("cuDevicePrimaryCtxReset_v2", (int device), return dropPrimaryContext<kThis>(device))

}  // namespace tutti::runtime
