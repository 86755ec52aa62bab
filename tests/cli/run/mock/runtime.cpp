// A mock libcudart over the mock driver. It reaches the driver behind the back of any hook, so that the tests show
// what the runtime's hooks do alone. The last few functions go through the driver's hooks, as the real ones all do.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "mock.h"

namespace {

template <typename Function>
Function* unhooked(const char* name) {
  return reinterpret_cast<Function*>(dlvsym(dlopen("libcuda.so.1", RTLD_LAZY), name, "libcuda.so.1"));
}

#define SPELLING(name) #name
#define DRIVER(function, ...) static_cast<cudaError_t>(unhooked<decltype(function)>(SPELLING(function))(__VA_ARGS__))

CUdeviceptr number(const void* address) { return reinterpret_cast<CUdeviceptr>(address); }

cudaError_t busOf(int* bus, int device) {
  DRIVER(cuInit, 0);
  return DRIVER(cuDeviceGetAttribute, bus, CU_DEVICE_ATTRIBUTE_PCI_BUS_ID, device);
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  const cudaError_t started = DRIVER(cuInit, 0);
  return started != cudaSuccess ? started : DRIVER(cuDeviceGetCount, count);
}

cudaError_t cudaSetDevice(int device) { return static_cast<cudaError_t>(mockSetCard(device)); }

cudaError_t cudaGetDevice(int* device) {
  *device = mockCurrentCard();
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr /*attribute*/, int device) {
  return busOf(value, device);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  return busOf(&properties->pciBusID, device);
}

cudaError_t cudaDeviceGetPCIBusId(char* /*text*/, int /*length*/, int device) {
  int bus = 0;
  return busOf(&bus, device);
}

cudaError_t cudaDeviceGetByPCIBusId(int* /*device*/, const char* /*text*/) { return cudaErrorInvalidDevice; }

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  *available = *total = kMockMemory;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* answer, int device, int peer) {
  const cudaError_t result = busOf(answer, device) != cudaSuccess ? cudaErrorInvalidDevice : busOf(answer, peer);
  *answer = 0;
  return result;
}

cudaError_t cudaDeviceEnablePeerAccess(int /*peer*/, unsigned /*flags*/) { return cudaErrorInvalidDevice; }
cudaError_t cudaDeviceSynchronize() { return static_cast<cudaError_t>(cuCtxSynchronize()); }
cudaError_t cudaDeviceReset() { return static_cast<cudaError_t>(mockReset()); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return DRIVER(cuStreamCreate, stream, flags);
}
cudaError_t cudaStreamDestroy(cudaStream_t stream) { return DRIVER(cuStreamDestroy, stream); }
cudaError_t cudaStreamQuery(cudaStream_t stream) { return DRIVER(cuStreamQuery, stream); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return DRIVER(cuStreamSynchronize, stream); }

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  return static_cast<cudaError_t>(mockBeginCapture(stream));
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* /*graph*/) {
  return static_cast<cudaError_t>(mockEndCapture(stream));
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments, size_t sharedBytes,
                             cudaStream_t stream) {
  if (grid.z != 3 || block.z != 6 || sharedBytes != 7) return cudaErrorInvalidConfiguration;
  return DRIVER(cuLaunchKernel, static_cast<CUfunction>(const_cast<void*>(kernel)), 1, 1, 1, 1, 1, 1, 0, stream,
                arguments, nullptr);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel, void** arguments) {
  return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                          config->stream);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  return DRIVER(cuMemcpyAsync, number(to), number(from), size, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  return DRIVER(cuMemsetD8Async, number(to), value, size, stream);
}

cudaError_t cudaMemset(void* to, int value, size_t size) { return cudaMemsetAsync(to, value, size, nullptr); }

cudaError_t cudaMalloc(void** start, size_t size) {
  return DRIVER(cuMemAlloc, reinterpret_cast<CUdeviceptr*>(start), size);
}
cudaError_t cudaHostAlloc(void** start, size_t size, unsigned /*flags*/) { return cudaMalloc(start, size); }
cudaError_t cudaFree(void* start) { return DRIVER(cuMemFree, number(start)); }
cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t /*pool*/, const cudaMemAccessDesc* list, size_t count) {
  return DRIVER(cuMemSetAccess, 0, 0, reinterpret_cast<const CUmemAccessDesc*>(list), count);
}

extern "C" cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** address, unsigned version,
                                                        unsigned long long flags,
                                                        cudaDriverEntryPointQueryResult* /*status*/) {
  return DRIVER(cuGetProcAddress, name, address, static_cast<int>(version), flags, nullptr);
}

cudaError_t cudaMallocManaged(void** start, size_t size, unsigned flags) {
  return static_cast<cudaError_t>(cuMemAllocManaged(reinterpret_cast<CUdeviceptr*>(start), size, flags));
}

cudaError_t cudaMallocArray(cudaArray_t* array, const cudaChannelFormatDesc* /*format*/, size_t width, size_t height,
                            unsigned flags) {
  const CUDA_ARRAY3D_DESCRIPTOR shape{width, height, 0, CU_AD_FORMAT_UNSIGNED_INT8, 1, flags};
  return static_cast<cudaError_t>(cuArray3DCreate(reinterpret_cast<CUarray*>(array), &shape));
}

cudaError_t cudaFreeArray(cudaArray_t array) {
  return static_cast<cudaError_t>(cuArrayDestroy(reinterpret_cast<CUarray>(array)));
}

int mockDevicesSeenByRuntime() {
  int count = 0;
  cuDeviceGetCount(&count);
  return count;
}
