// The calls that allocate, copy and set memory. Which of them wait is as CUDA documents it.
#include <cstring>

#include "allocations.h"
#include "scheduler.h"

namespace tutti::hostrt {
namespace {

using Source = Allocation::Source;

cudaError_t allocate(const char* function, void** result, std::size_t bytes, cudaMemoryType type, unsigned flags = 0,
                     unsigned knownFlags = 0) {
  return guarded(function, [&] {
    checkFlags(flags, knownFlags);
    required(result, "the result pointer") = nullptr;
    *result = allocations().allocate(bytes, type, currentDevice);
  });
}

Allocation allocationAt(void* address, bool onHost) {
  const std::optional<Allocation> found = allocations().holding(address);
  if (!found || found->base != address || found->source != Source::Runtime ||
      (found->type == cudaMemoryTypeHost) != onHost) {
    refuse(cudaErrorInvalidValue, "{} did not come from {}, or was already freed", address,
           onHost ? "cudaMallocHost" : "cudaMalloc");
  }
  return *found;
}

void freeNow(const Allocation& allocation) {
  awaitDevice(allocation.device);
  allocations().remove(allocation.base);
}

// The rows that one side of a copy touches.
struct Side {
  Side(const void* address, std::size_t rowPitch, std::size_t width, std::size_t height, bool saidToBeOnDevice,
       const char* name)
      : start(static_cast<std::byte*>(const_cast<void*>(address))), pitch(rowPitch) {
    if (address == nullptr) refuse(cudaErrorInvalidValue, "{} is NULL", name);
    if (pitch < width) refuse(cudaErrorInvalidPitchValue, "the pitch of {} is less than the width", name);
    const std::optional<Allocation> found = allocations().holding(address);
    if (!found && saidToBeOnDevice) refuse(cudaErrorInvalidValue, "{} {} is not device memory", name, address);
    if (!found) return;
    const std::size_t room = found->bytesFrom(address);
    if (width > room || height - 1 > (room - width) / pitch) {
      refuse(cudaErrorInvalidValue, "{} has only {} bytes before the end of its allocation", name, room);
    }
    type = found->type;
    keptAlive = found->memory;
  }

  bool pageable() const { return type == cudaMemoryTypeUnregistered; }
  bool onHost() const { return pageable() || type == cudaMemoryTypeHost; }

  std::byte* start;
  std::size_t pitch;
  cudaMemoryType type = cudaMemoryTypeUnregistered;
  std::shared_ptr<void> keptAlive;
};

void copyRows(const Side& to, const Side& from, std::size_t width, std::size_t height) {
  for (std::size_t row = 0; row < height; ++row) {
    std::memmove(to.start + row * to.pitch, from.start + row * from.pitch, width);
  }
}

// A caller that would wait for an idle stream does the work itself.
void submit(cudaStream_t stream, bool waits, Work work) {
  if (waits && scheduler().backlogOf(stream).empty()) return work();
  const TaskRef taskRef = scheduler().enqueue(stream, std::move(work));
  if (waits) scheduler().await({taskRef});
}

struct Copy {
  void* dst;
  std::size_t dpitch;
  const void* src;
  std::size_t spitch;
  std::size_t width;
  std::size_t height;
  cudaMemcpyKind kind;
};

Copy linear(void* dst, const void* src, std::size_t count, cudaMemcpyKind kind) {
  return {dst, count, src, count, count, 1, kind};
}

// With no stream it is one of the calls that lack Async in their names.
void run(const Copy& copy, std::optional<cudaStream_t> handle) {
  cudaStream_t stream = resolved(handle.value_or(nullptr));
  if (static_cast<unsigned>(copy.kind) > cudaMemcpyDefault) {
    refuse(cudaErrorInvalidMemcpyDirection, "there is no kind of copy {}", static_cast<int>(copy.kind));
  }
  const std::size_t width = copy.width;
  const std::size_t height = copy.height;
  if (width == 0 || height == 0) return;
  const bool between = copy.kind == cudaMemcpyDeviceToDevice;
  const Side to(copy.dst, copy.dpitch, width, height, between || copy.kind == cudaMemcpyHostToDevice, "dst");
  Side from(copy.src, copy.spitch, width, height, between || copy.kind == cudaMemcpyDeviceToHost, "src");

  const bool managed = to.type == cudaMemoryTypeManaged || from.type == cudaMemoryTypeManaged;
  const bool waits = handle ? to.pageable() || (to.onHost() && from.onHost()) : to.onHost() || from.onHost() || managed;
  if (!waits && from.pageable()) {
    // The program may change the source as soon as the call returns.
    const auto staged = std::make_shared<std::vector<std::byte>>(width * height);
    const Side staging(staged->data(), width, width, height, false, "src");
    copyRows(staging, from, width, height);
    from = staging;
    from.keptAlive = staged;
  }
  submit(stream, waits, [=] { copyRows(to, from, width, height); });
}

void set(void* address, int value, std::size_t count, std::optional<cudaStream_t> handle) {
  cudaStream_t stream = resolved(handle.value_or(nullptr));
  if (count == 0) return;
  const Side to(address, count, count, 1, true, "devPtr");
  submit(stream, !handle && to.onHost(), [=] { std::memset(to.start, value, count); });
}

}  // namespace
}  // namespace tutti::hostrt

using namespace tutti::hostrt;

cudaError_t cudaMalloc(void** devPtr, size_t size) { return allocate(__func__, devPtr, size, cudaMemoryTypeDevice); }

cudaError_t cudaMallocManaged(void** devPtr, size_t size, unsigned flags) {
  return allocate(__func__, devPtr, size, cudaMemoryTypeManaged, flags, cudaMemAttachGlobal | cudaMemAttachHost);
}

cudaError_t cudaMallocHost(void** ptr, size_t size) { return allocate(__func__, ptr, size, cudaMemoryTypeHost); }

cudaError_t cudaHostAlloc(void** ptr, size_t size, unsigned flags) {
  return allocate(__func__, ptr, size, cudaMemoryTypeHost, flags,
                  cudaHostAllocPortable | cudaHostAllocMapped | cudaHostAllocWriteCombined);
}

cudaError_t cudaMallocAsync(void** devPtr, size_t size, cudaStream_t stream) {
  return guarded(__func__, [&] {
    required(devPtr, "devPtr") = nullptr;
    *devPtr = allocations().allocate(size, cudaMemoryTypeDevice, scheduler().factsOf(resolved(stream)).device);
  });
}

cudaError_t cudaFree(void* devPtr) {
  return guarded(__func__, [&] {
    if (devPtr != nullptr) freeNow(allocationAt(devPtr, false));
  });
}

cudaError_t cudaFreeHost(void* ptr) {
  return guarded(__func__, [&] {
    if (ptr != nullptr) freeNow(allocationAt(ptr, true));
  });
}

cudaError_t cudaFreeAsync(void* devPtr, cudaStream_t stream) {
  return guarded(__func__, [&] {
    if (devPtr == nullptr) return;
    scheduler().enqueue(resolved(stream), [keptUntilNow = allocationAt(devPtr, false).memory] {});
    allocations().remove(devPtr);
  });
}

cudaError_t cudaHostRegister(void* ptr, size_t size, unsigned flags) {
  return guarded(__func__, [&] {
    checkFlags(flags, cudaHostRegisterPortable | cudaHostRegisterMapped);
    if (ptr == nullptr || size == 0) refuse(cudaErrorInvalidValue, "the range is empty");
    if (!allocations().add(
            {static_cast<std::byte*>(ptr), size, cudaMemoryTypeHost, currentDevice, Source::Registration})) {
      refuse(cudaErrorHostMemoryAlreadyRegistered, "the range at {} overlaps memory that the runtime knows", ptr);
    }
  });
}

cudaError_t cudaHostUnregister(void* ptr) {
  return guarded(__func__, [&] {
    const std::optional<Allocation> found = allocations().holding(ptr);
    if (!found || found->base != ptr || found->source != Source::Registration) {
      refuse(cudaErrorHostMemoryNotRegistered, "{} was not given to cudaHostRegister", ptr);
    }
    freeNow(*found);
  });
}

cudaError_t cudaHostGetDevicePointer(void** devPtr, void* ptr, unsigned flags) {
  return guarded(__func__, [&] {
    checkFlags(flags, 0);
    const std::optional<Allocation> found = allocations().holding(ptr);
    if (!found || found->type != cudaMemoryTypeHost) refuse(cudaErrorInvalidValue, "{} is not pinned memory", ptr);
    required(devPtr, "devPtr") = ptr;
  });
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* ptr) {
  return guarded(__func__, [&] {
    void* address = const_cast<void*>(ptr);
    const std::optional<Allocation> found = allocations().holding(ptr);
    required(attributes, "attributes") = {cudaMemoryTypeUnregistered, cudaInvalidDeviceId, nullptr, address};
    if (!found) return;
    *attributes = {found->type, found->device, address, found->type == cudaMemoryTypeDevice ? nullptr : address};
  });
}

cudaError_t cudaMemGetInfo(size_t* freeBytes, size_t* totalBytes) {
  return guarded(__func__, [&] {
    if (freeBytes != nullptr) *freeBytes = allocations().freeBytes();
    if (totalBytes != nullptr) *totalBytes = machine().memoryBytes;
  });
}

cudaError_t cudaMemcpy(void* dst, const void* src, size_t count, cudaMemcpyKind kind) {
  return guarded(__func__, [&] { run(linear(dst, src, count, kind), std::nullopt); });
}

cudaError_t cudaMemcpyAsync(void* dst, const void* src, size_t count, cudaMemcpyKind kind, cudaStream_t stream) {
  return guarded(__func__, [&] { run(linear(dst, src, count, kind), stream); });
}

cudaError_t cudaMemcpy2D(void* dst, size_t dpitch, const void* src, size_t spitch, size_t width, size_t height,
                         cudaMemcpyKind kind) {
  return guarded(__func__, [&] { run({dst, dpitch, src, spitch, width, height, kind}, std::nullopt); });
}

cudaError_t cudaMemcpy2DAsync(void* dst, size_t dpitch, const void* src, size_t spitch, size_t width, size_t height,
                              cudaMemcpyKind kind, cudaStream_t stream) {
  return guarded(__func__, [&] { run({dst, dpitch, src, spitch, width, height, kind}, stream); });
}

// It is ordered with the work of both devices and of the current one.
cudaError_t cudaMemcpyPeer(void* dst, int dstDevice, const void* src, int srcDevice, size_t count) {
  return guarded(__func__, [&] {
    std::vector<cudaStream_t> streams;
    std::vector<TaskRef> earlier;
    for (const int device : {currentDevice, checkedDevice(dstDevice), checkedDevice(srcDevice)}) {
      streams.push_back(scheduler().resolve(device, nullptr));
      for (TaskRef& taskRef : scheduler().backlogOfDevice(device)) earlier.push_back(std::move(taskRef));
    }
    if (count == 0) return;
    const Side to(dst, count, count, 1, true, "dst");
    const Side from(src, count, count, 1, true, "src");
    scheduler().enqueue(streams, std::move(earlier), [=] { copyRows(to, from, count, 1); });
  });
}

cudaError_t cudaMemcpyPeerAsync(void* dst, int dstDevice, const void* src, int srcDevice, size_t count,
                                cudaStream_t stream) {
  return guarded(__func__, [&] {
    checkedDevice(dstDevice);
    checkedDevice(srcDevice);
    run(linear(dst, src, count, cudaMemcpyDeviceToDevice), stream);
  });
}

cudaError_t cudaMemset(void* devPtr, int value, size_t count) {
  return guarded(__func__, [&] { set(devPtr, value, count, std::nullopt); });
}

cudaError_t cudaMemsetAsync(void* devPtr, int value, size_t count, cudaStream_t stream) {
  return guarded(__func__, [&] { set(devPtr, value, count, stream); });
}
