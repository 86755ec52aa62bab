// A mock libcuda.so.1. See mock.h.
#include <cuda.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

#include "mock.h"

namespace {

struct Work {
  std::vector<std::shared_ptr<Work>> after;
  std::function<bool()> attempt;
  bool done = false;
};

constexpr auto kBlocked = static_cast<CUresult>(kWouldBlock);

}  // namespace

struct CUstream_st {
  bool blocking = true;
  bool alive = true;
  bool capturing = false;
  bool captureInvalidated = false;
  std::shared_ptr<Work> last;
};

struct CUevent_st {
  std::shared_ptr<Work> work;
};

namespace {

std::vector<int> cards;
thread_local int currentCard = 0;
int valueOperations = 0;
int contextUsers = 0;
CUstream_st legacy;
CUstream_st perThread;
std::list<CUstream_st> streams;
std::list<CUevent_st> events;
std::vector<std::shared_ptr<Work>> pending;
std::map<CUdeviceptr, std::pair<std::vector<char>, int>> allocations;

bool isCard(int ordinal) { return ordinal >= 0 && ordinal < std::ssize(cards); }

CUresult checkCard(int ordinal) { return isCard(ordinal) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE; }

int computeModeOf(int card) {
  const char* given = std::getenv("MOCK_COMPUTE_MODES");
  const std::string modes = given != nullptr ? given : "";
  return card < std::ssize(modes) ? modes[card] - '0' : CU_COMPUTEMODE_DEFAULT;
}

CUstream_st& streamOf(CUstream handle) {
  if (handle == nullptr || handle == CU_STREAM_LEGACY) return legacy;
  if (handle == CU_STREAM_PER_THREAD) return perThread;
  if (!handle->alive) std::abort();
  return *handle;
}

// Work only ever waits for earlier work, so one pass runs all that can run.
void advance() {
  for (const auto& work : pending) {
    work->done = std::ranges::all_of(work->after, [](const auto& other) { return !other || other->done; }) &&
                 (!work->attempt || work->attempt());
  }
  std::erase_if(pending, [](const auto& work) { return work->done; });
}

CUresult submit(CUstream handle, std::function<bool()> attempt, const std::shared_ptr<Work>& extra = nullptr) {
  CUstream_st& stream = streamOf(handle);
  if (stream.capturing) return CUDA_SUCCESS;
  auto work = std::make_shared<Work>(Work{{stream.last, extra}, std::move(attempt)});
  if (stream.blocking) work->after.push_back(legacy.last);
  if (&stream == &legacy) {
    work->after.push_back(perThread.last);
    for (const CUstream_st& other : streams) work->after.push_back(other.blocking ? other.last : nullptr);
  }
  stream.last = work;
  pending.push_back(work);
  advance();
  return CUDA_SUCCESS;
}

bool invalidateCaptures() {
  for (CUstream_st& stream : streams) stream.captureInvalidated = stream.captureInvalidated || stream.capturing;
  return std::ranges::any_of(streams, &CUstream_st::capturing);
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) {
  if (!cards.empty()) return CUDA_SUCCESS;
  if (const char* error = std::getenv("MOCK_INIT_ERROR")) return static_cast<CUresult>(std::atoi(error));
  const int count = std::getenv("MOCK_CARDS") != nullptr ? std::atoi(std::getenv("MOCK_CARDS")) : 1;
  if (const char* visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(visible);
    for (int card = 0; list >> card && card >= 0 && card < count; list.ignore()) cards.push_back(card);
  } else {
    for (int card = 0; card < count; ++card) cards.push_back(card);
  }
  return cards.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = std::getenv("MOCK_DRIVER") != nullptr ? std::atoi(std::getenv("MOCK_DRIVER")) : 13000;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = static_cast<int>(cards.size());
  return cards.empty() ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** words) {
  *words = "mock error";
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return checkCard(ordinal);
}

CUresult cuDeviceGetName(char* name, int size, CUdevice device) {
  if (isCard(device)) std::snprintf(name, size, "Mock card %d", cards[device]);
  return checkCard(device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  if (!isCard(device)) return checkCard(device);
  *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR   ? 9 - cards[device]
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR ? 0
           : attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE             ? computeModeOf(cards[device])
                                                                       : cards[device];
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  *uuid = {};
  return checkCard(device);
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  if (isCard(device)) std::snprintf(text, length, "0000:%02X:00.0", cards[device]);
  return checkCard(device);
}

CUresult cuDeviceGetByPCIBusId(CUdevice* /*device*/, const char* /*text*/) { return CUDA_ERROR_INVALID_DEVICE; }

CUresult cuDeviceTotalMem(size_t* total, CUdevice device) {
  *total = kMockMemory;
  return checkCard(device);
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  *available = *total = kMockMemory;
  return CUDA_SUCCESS;
}

CUresult cuGetExportTable(const void** /*table*/, const CUuuid* /*id*/) { return CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  *context = reinterpret_cast<CUcontext>(&cards);
  ++contextUsers;
  return checkCard(device);
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  --contextUsers;
  return checkCard(device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* isActive) {
  *isActive = contextUsers > 0 ? 1 : 0;
  return checkCard(device);
}

CUresult cuCtxDestroy(CUcontext /*context*/) { return CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = currentCard;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext /*context*/) { return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext* /*context*/) { return CUDA_SUCCESS; }

CUresult cuCtxSynchronize() {
  advance();
  return invalidateCaptures() || !pending.empty() ? kBlocked : CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  *stream = &streams.emplace_back();
  (*stream)->blocking = (flags & CU_STREAM_NON_BLOCKING) == 0;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  streamOf(stream).alive = false;
  return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream handle) {
  CUstream_st& stream = streamOf(handle);
  stream.captureInvalidated = stream.captureInvalidated || stream.capturing;
  advance();
  return !stream.last || stream.last->done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult cuStreamSynchronize(CUstream stream) {
  return cuStreamQuery(stream) == CUDA_SUCCESS ? CUDA_SUCCESS : kBlocked;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  *status = streamOf(stream).capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  *event = &events.emplace_back();
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent /*event*/) { return CUDA_SUCCESS; }

CUresult cuEventRecord(CUevent event, CUstream stream) {
  submit(stream, nullptr);
  event->work = streamOf(stream).last;
  return CUDA_SUCCESS;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return submit(stream, nullptr, event->work);
}

CUresult cuStreamWaitValue32(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned /*flags*/) {
  return submit(stream, [=] { return *reinterpret_cast<const cuuint32_t*>(address) == value; });
}

CUresult cuStreamWaitValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned /*flags*/) {
  ++valueOperations;
  return submit(stream, [=] { return *reinterpret_cast<const cuuint64_t*>(address) >= value; });
}

CUresult cuStreamWriteValue64(CUstream stream, CUdeviceptr address, cuuint64_t value, unsigned /*flags*/) {
  ++valueOperations;
  return submit(stream, [=] { return (*reinterpret_cast<cuuint64_t*>(address) = value) != 0; });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  *id = reinterpret_cast<uintptr_t>(&streamOf(stream));
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return static_cast<CUresult>(mockBeginCapture(stream));
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* /*graph*/) {
  return static_cast<CUresult>(mockEndCapture(stream));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&cards);
  return checkCard(0);
}

CUresult cuCtxRecordEvent(CUcontext /*context*/, CUevent event) {
  advance();
  event->work = pending.empty() ? nullptr : pending.front();
  return invalidateCaptures() ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent event) { return !event->work || event->work->done ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; }

CUresult cuMemHostRegister(void* /*start*/, size_t /*size*/, unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* start, unsigned /*flags*/) {
  *address = reinterpret_cast<CUdeviceptr>(start);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned /*gridX*/, unsigned /*gridY*/, unsigned /*gridZ*/,
                        unsigned /*blockX*/, unsigned /*blockY*/, unsigned /*blockZ*/, unsigned /*sharedBytes*/,
                        CUstream stream, void** /*arguments*/, void** /*extra*/) {
  return submit(stream, [=] {
    reinterpret_cast<void (*)()>(kernel)();
    return true;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return submit(stream, [=] {
    std::copy_n(reinterpret_cast<const char*>(from), size, reinterpret_cast<char*>(to));
    return true;
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return submit(stream, [=] {
    std::fill_n(reinterpret_cast<unsigned char*>(to), size, value);
    return true;
  });
}

CUresult cuMemAlloc(CUdeviceptr* start, size_t size) {
  size_t used = size;
  for (const auto& entry : allocations) used += entry.second.first.size();
  if (used > kMockMemory) return CUDA_ERROR_OUT_OF_MEMORY;
  std::vector<char> bytes(size);
  *start = reinterpret_cast<CUdeviceptr>(bytes.data());
  allocations[*start] = {std::move(bytes), currentCard};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr start) {
  if (!allocations.contains(start)) return CUDA_ERROR_INVALID_VALUE;
  if (cuCtxSynchronize() != CUDA_SUCCESS) return kBlocked;
  allocations.erase(start);
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* card, CUpointer_attribute /*attribute*/, CUdeviceptr address) {
  for (const auto& [start, allocation] : allocations) {
    if (address - start >= allocation.first.size()) continue;
    *static_cast<int*>(card) = allocation.second;
    return CUDA_SUCCESS;
  }
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t /*size*/, const CUmemAllocationProp* properties,
                     unsigned long long /*flags*/) {
  *handle = 1;
  return checkCard(properties->location.id);
}

CUresult cuMemMap(CUdeviceptr /*start*/, size_t /*size*/, size_t /*offset*/, CUmemGenericAllocationHandle /*handle*/,
                  unsigned long long /*flags*/) {
  return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr /*start*/, size_t /*size*/, const CUmemAccessDesc* list, size_t count) {
  return count <= cards.size() ? checkCard(list[count - 1].location.id) : CUDA_ERROR_INVALID_VALUE;
}

namespace {

// Like the real driver, it may hand out an address other than the exported one.
CUresult createUnexported(CUmemGenericAllocationHandle* handle, size_t size, const CUmemAllocationProp* properties,
                          unsigned long long flags) {
  return cuMemCreate(handle, size, properties, flags);
}

CUresult otherVariant() { return CUDA_ERROR_NOT_SUPPORTED; }

template <typename Function>
void* addressOf(Function* function) {
  return reinterpret_cast<void*>(function);
}

}  // namespace

CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* /*status*/) {
  const bool legacyStream = flags != CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  const std::map<std::string, void*> functions{
      {"cuGetProcAddress", version >= 12000 ? addressOf(cuGetProcAddress) : addressOf(otherVariant)},
      {"cuInit", addressOf(cuInit)},
      {"cuDeviceGetCount", addressOf(cuDeviceGetCount)},
      {"cuLaunchKernel", legacyStream ? addressOf(cuLaunchKernel) : addressOf(otherVariant)},
      {"cuMemCreate", version <= 13000 ? addressOf(createUnexported) : addressOf(otherVariant)},
      {"cuStreamWaitValue32", version >= 11070 ? addressOf(cuStreamWaitValue32) : addressOf(otherVariant)}};
  *address = functions.contains(name) ? functions.at(name) : nullptr;
  return CUDA_SUCCESS;
}

int mockStreamsCreated() { return static_cast<int>(streams.size()); }
int mockStreamsAlive() { return static_cast<int>(std::ranges::count_if(streams, &CUstream_st::alive)); }
int mockAllocationsAlive() { return static_cast<int>(allocations.size()); }
int mockValueOperations() { return valueOperations; }
int mockCurrentCard() { return currentCard; }

int mockSetCard(int card) {
  if (isCard(card)) currentCard = card;
  return checkCard(card);
}

int mockReset() {
  for (CUstream_st& stream : streams) stream.alive = false;
  allocations.clear();
  return CUDA_SUCCESS;
}

int mockBeginCapture(void* handle) {
  CUstream_st& stream = streamOf(static_cast<CUstream>(handle));
  if (&stream == &legacy) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  stream.capturing = true;
  return CUDA_SUCCESS;
}

int mockEndCapture(void* handle) {
  CUstream_st& stream = streamOf(static_cast<CUstream>(handle));
  stream.capturing = false;
  return stream.captureInvalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}
