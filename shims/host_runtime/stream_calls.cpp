// The calls about streams, events and host functions.
#include <algorithm>

#include "base/waiting.h"
#include "scheduler.h"

namespace tutti::hostrt {
namespace {

// Priorities are kept and given back. Every stream has a thread, so none has to wait its turn.
constexpr int kGreatestPriority = -1;

// Programs spin on a query, and what they wait for may need this core.
cudaError_t query(const std::vector<TaskRef>& backlog) {
  if (scheduler().finishWithin(backlog, Duration::zero())) return cudaSuccess;
  yieldOrSleepBriefly();
  return cudaErrorNotReady;
}

StreamFacts factsOf(cudaStream_t stream) { return scheduler().factsOf(resolved(stream)); }

}  // namespace
}  // namespace tutti::hostrt

using namespace tutti::hostrt;

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, cudaStreamDefault); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return guarded("cudaStreamCreate", [&] {
    checkFlags(flags, cudaStreamNonBlocking);
    cudaStream_t& result = required(stream, "stream");
    result = scheduler().createStream({currentDevice, flags, std::clamp(priority, kGreatestPriority, 0)});
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return guarded(__func__, [&] {
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = kGreatestPriority;
  });
}

cudaError_t cudaStreamGetFlags(cudaStream_t stream, unsigned* flags) {
  return guarded(__func__, [&] { required(flags, "flags") = factsOf(stream).flags; });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return guarded(__func__, [&] { required(priority, "priority") = factsOf(stream).priority; });
}

cudaError_t cudaStreamGetDevice(cudaStream_t stream, int* device) {
  return guarded(__func__, [&] { required(device, "device") = factsOf(stream).device; });
}

// No call can begin a capture.
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return guarded(__func__, [&] {
    resolved(stream);
    required(status, "status") = cudaStreamCaptureStatusNone;
  });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return guarded(__func__, [&] { return query(scheduler().backlogOf(resolved(stream))); });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return guarded(__func__, [&] { scheduler().await(scheduler().backlogOf(resolved(stream))); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return guarded(__func__, [&] {
    checkFlags(flags, 0);
    cudaStream_t waiter = resolved(stream);
    scheduler().enqueue({&waiter, 1}, scheduler().backlogOf(event), {});
  });
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* userData, unsigned flags) {
  return guarded(__func__, [&] {
    checkFlags(flags, 0);
    required(callback, "callback");
    scheduler().enqueue(resolved(stream), [=] { callback(stream, cudaSuccess, userData); });
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* userData) {
  return guarded(__func__, [&] {
    required(function, "function");
    scheduler().enqueue(resolved(stream), [=] { function(userData); });
  });
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  return guarded(__func__, [&] { scheduler().destroyStream(resolved(stream)); });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return guarded("cudaEventCreate", [&] {
    checkFlags(flags, cudaEventBlockingSync | cudaEventDisableTiming);
    cudaEvent_t& result = required(event, "event");
    result = scheduler().createEvent(currentDevice, (flags & cudaEventDisableTiming) == 0);
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return guarded(__func__, [&] { scheduler().record(event, resolved(stream)); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return guarded(__func__, [&] { return query(scheduler().backlogOf(event)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return guarded(__func__, [&] { scheduler().await(scheduler().backlogOf(event)); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return guarded(__func__, [&] {
    float& result = required(milliseconds, "milliseconds");
    const auto time = scheduler().timeBetween(start, end);
    if (!time) return cudaErrorNotReady;
    result = std::chrono::duration<float, std::milli>(*time).count();
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return guarded(__func__, [&] { scheduler().destroyEvent(event); });
}
