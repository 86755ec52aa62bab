// The driver's calls that take a device or a stream. They accept virtual ordinals as well as the real ones that a
// library with a private runtime knows. Their default streams are redirected, which keeps cuBLAS's work on stream 0
// with its device. These hooks also serve runtime/driver_hooks.h, with or without virtual GPUs.
#include <cuda.h>

#include "arguments.h"
#include "idle_contexts.h"
#include "observers.h"
#include "yielding_waits.h"

namespace tutti::runtime {
namespace {

int canAccessPeer(int* answer, int device, int peer) {
  const int result = real<"cuDeviceCanAccessPeer">(answer, driverOrdinal(device), driverOrdinal(peer));
  if (result == kSuccess && device != peer && driverOrdinal(device) == driverOrdinal(peer)) *answer = 1;
  return result;
}

int launchConfigured(const CUlaunchConfig* config, void* kernel, void** arguments, void** extra) {
  constexpr Name kFunction{"cuLaunchKernelEx"};
  if (config == nullptr) return real<kFunction>(config, kernel, arguments, extra);
  CUlaunchConfig copy = *config;
  copy.hStream = streamFor<kFunction>(copy.hStream);
  return submitWork(copy.hStream, [&] { return real<kFunction>(&copy, kernel, arguments, extra); });
}

template <Name Function>
int forwardWork(Words& words, size_t position) {
  return submitWork(translateStream<Function>(words[position]), [&] { return forward<Function>(words); });
}

template <Name Function>
int recordEvent(Words& words) {
  auto* const event = reinterpret_cast<void*>(words[0]);
  Stream stream = translateStream<Function>(words[1]);
  check(forward<Function>(words));
  markEvent(event, stream);
  if (const StreamObserver* observer = streamObserver) observer->recorded(stream, event);
  return kSuccess;
}

template <Name Function>
int awaitEvent(Words& words) {
  Stream stream = translateStream<Function>(words[0]);
  auto* const event = reinterpret_cast<void*>(words[1]);
  awaitMark(stream, event);
  check(forward<Function>(words));
  if (const StreamObserver* observer = streamObserver) observer->awaited(stream, event);
  return kSuccess;
}

// A graph may hold calls of Tutti's.
int launchGraph(Words& words) {
  constexpr Name kFunction{"cuGraphLaunch"};
  Stream stream = translateStream<kFunction>(words[1]);
  const IdleLock::Shared shared;
  check(submitWork(stream, [&] { return forward<kFunction>(words); }));
  noteBlocked(stream);
  return kSuccess;
}

template <Name Function>
int countCapture(const Words& words) {
  const IdleLock::Shared shared;
  check(forward<Function>(words));
  ++capturesUnderWay;
  return kSuccess;
}

// A capture that has been invalidated ends with an error.
template <Name Function>
int countCaptureEnd(const Words& words) {
  Stream stream = spelledOut<Function>(reinterpret_cast<Stream>(words[0]));
  const bool wasCapturing = isCapturing(stream);
  const int result = forward<Function>(words);
  if (wasCapturing && !isCapturing(stream)) --capturesUnderWay;
  return result;
}

}  // namespace

TUTTI_HOOK("cuInit", (unsigned flags), warnUnlessRedirected(); return startDriver(flags))

TUTTI_DEVICE_AT("cuArrayGetMemoryRequirements", 2)
TUTTI_DEVICE_AT("cuCtxCreate_v2", 2)
TUTTI_DEVICE_AT("cuCtxCreate_v3", 4)
TUTTI_DEVICE_AT("cuCtxCreate_v4", 3)
TUTTI_DEVICE_AT("cuDeviceComputeCapability", 2)
TUTTI_DEVICE_AT("cuDeviceGetDefaultMemPool", 1)
TUTTI_DEVICE_AT("cuDeviceGetDevResource", 0)
TUTTI_DEVICE_AT("cuDeviceGetExecAffinitySupport", 2)
TUTTI_DEVICE_AT("cuDeviceGetGraphMemAttribute", 0)
TUTTI_DEVICE_AT("cuDeviceGetHostAtomicCapabilities", 3)
TUTTI_DEVICE_AT("cuDeviceGetLuid", 2)
TUTTI_DEVICE_AT("cuDeviceGetMemPool", 1)
TUTTI_DEVICE_AT("cuDeviceGetName", 2)
TUTTI_DEVICE_AT("cuDeviceGetNvSciSyncAttributes", 1)
TUTTI_DEVICE_AT("cuDeviceGetProperties", 1)
TUTTI_DEVICE_AT("cuDeviceGetTexture1DLinearMaxWidth", 3)
TUTTI_DEVICE_AT("cuDeviceGraphMemTrim", 0)
TUTTI_DEVICE_AT("cuDevicePrimaryCtxGetState", 0)
TUTTI_DEVICE_AT("cuDevicePrimaryCtxRetain", 1)
TUTTI_DEVICE_AT("cuDevicePrimaryCtxSetFlags", 0)
TUTTI_DEVICE_AT("cuDevicePrimaryCtxSetFlags_v2", 0)
TUTTI_DEVICE_AT("cuDeviceRegisterAsyncNotification", 0)
TUTTI_DEVICE_AT("cuDeviceSetGraphMemAttribute", 0)
TUTTI_DEVICE_AT("cuDeviceSetMemPool", 0)
TUTTI_DEVICE_AT("cuDeviceUnregisterAsyncNotification", 0)
TUTTI_DEVICE_AT("cuGreenCtxCreate", 2)
TUTTI_DEVICE_AT("cuKernelGetAttribute", 3)
TUTTI_DEVICE_AT("cuKernelSetAttribute", 3)
TUTTI_DEVICE_AT("cuKernelSetCacheConfig", 2)
TUTTI_DEVICE_AT("cuMemAdvise", 3)
TUTTI_DEVICE_AT("cuMipmappedArrayGetMemoryRequirements", 2)
TUTTI_DEVICE_AT("cuMulticastAddDevice", 1)
TUTTI_DEVICE_AT("cuMulticastUnbind", 1)
TUTTI_HOOK("cuDeviceCanAccessPeer", (int* answer, int device, int peer), return canAccessPeer(answer, device, peer))
TUTTI_HOOK("cuDeviceGetP2PAtomicCapabilities",
           (unsigned* capabilities, const void* operations, unsigned count, int source, int destination),
           return real<kThis>(capabilities, operations, count, driverOrdinal(source), driverOrdinal(destination)))
TUTTI_HOOK("cuDeviceGetP2PAttribute", (int* value, int attribute, int source, int destination),
           return real<kThis>(value, attribute, driverOrdinal(source), driverOrdinal(destination)))

TUTTI_ACCESS_AT("cuMemPoolSetAccess", 1)
TUTTI_ACCESS_AT("cuMemSetAccess", 2)
TUTTI_LOCATED_AT("cuMemGetAccess", Location, 1)
TUTTI_LOCATED_AT("cuMemGetAllocationGranularity", CUmemAllocationProp, 1)
TUTTI_LOCATED_AT("cuMemGetDefaultMemPool", Location, 1)
TUTTI_LOCATED_AT("cuMemGetMemPool", Location, 1)
TUTTI_LOCATED_AT("cuMemPoolCreate", CUmemPoolProps, 1)
TUTTI_LOCATED_AT("cuMemPoolGetAccess", Location, 2)
TUTTI_LOCATED_AT("cuMemSetMemPool", Location, 0)
TUTTI_WORD_HOOK("cuMemAdvise_v2", translateLocation<kThis>(words[3]); return forward<kThis>(words))
TUTTI_WORD_HOOK("cuMemPrefetchAsync_v2", translateLocation<kThis>(words[2]); return forwardStream<kThis>(words, 4))
TUTTI_WORD_HOOK("cuMemPrefetchBatchAsync", return forwardPrefetchBatch<kThis>(words))
TUTTI_WORD_HOOK("cuMemDiscardAndPrefetchBatchAsync", return forwardPrefetchBatch<kThis>(words))
TUTTI_HOOK("cuMemPrefetchAsync", (void* start, size_t size, int device, Stream stream),
           return real<kThis>(start, size, driverOrdinal(device), streamFor<kThis>(stream)))

TUTTI_HOOK("cuLaunchKernelEx", (const CUlaunchConfig* config, void* kernel, void** arguments, void** extra),
           return launchConfigured(config, kernel, arguments, extra))
TUTTI_HOOK("cuStreamQuery", (Stream stream), return real<kThis>(streamFor<kThis>(stream, resolve)))
TUTTI_HOOK("cuStreamSynchronize", (Stream stream), return real<kThis>(streamFor<kThis>(stream, prepareToWait)))
TUTTI_STREAM_AT("cuStreamWriteValue32_v2", 0)
TUTTI_STREAM_AT("cuStreamWriteValue64_v2", 0)

#define TUTTI_WORK_AT(label, position) TUTTI_WORD_HOOK(label, return forwardWork<kThis>(words, position))
TUTTI_WORK_AT("cuLaunchCooperativeKernel", 8)
TUTTI_WORK_AT("cuLaunchKernel", 8)
TUTTI_WORK_AT("cuMemcpy2DAsync_v2", 1)
TUTTI_WORK_AT("cuMemcpy3DAsync_v2", 1)
TUTTI_WORK_AT("cuMemcpyAsync", 3)
TUTTI_WORK_AT("cuMemcpyDtoDAsync_v2", 3)
TUTTI_WORK_AT("cuMemcpyDtoHAsync_v2", 3)
TUTTI_WORK_AT("cuMemcpyHtoDAsync_v2", 3)
TUTTI_WORK_AT("cuMemsetD16Async", 3)
TUTTI_WORK_AT("cuMemsetD2D8Async", 5)
TUTTI_WORK_AT("cuMemsetD32Async", 3)
TUTTI_WORK_AT("cuMemsetD8Async", 3)
TUTTI_WORD_HOOK("cuGraphLaunch", return launchGraph(words))

TUTTI_BOTH(TUTTI_WORD_HOOK, "cuEventRecord", return recordEvent<kThis>(words))
TUTTI_BOTH(TUTTI_WORD_HOOK, "cuEventRecordWithFlags", return recordEvent<kThis>(words))
TUTTI_BOTH(TUTTI_WORD_HOOK, "cuStreamWaitEvent", return awaitEvent<kThis>(words))
TUTTI_HOOK("cuEventDestroy_v2", (void* event), forgetEvent(event); return real<kThis>(event))

TUTTI_BOTH(TUTTI_WORD_HOOK, "cuStreamBeginCapture_v2", return countCapture<kThis>(words))
TUTTI_BOTH(TUTTI_WORD_HOOK, "cuStreamBeginCaptureToGraph", return countCapture<kThis>(words))
TUTTI_BOTH(TUTTI_WORD_HOOK, "cuStreamEndCapture", return countCaptureEnd<kThis>(words))

// These can leave a stream waiting for a peer, or for the CPU.
#define TUTTI_WAITING_STREAM_AT(label, position) \
  TUTTI_WORD_HOOK(label, const IdleLock::Shared shared; return forwardStream<kThis>(words, position))
TUTTI_WAITING_STREAM_AT("cuLaunchHostFunc", 0)
TUTTI_WAITING_STREAM_AT("cuStreamBatchMemOp_v2", 0)
TUTTI_WAITING_STREAM_AT("cuStreamWaitValue32_v2", 0)
TUTTI_WAITING_STREAM_AT("cuStreamWaitValue64_v2", 0)

}  // namespace tutti::runtime
