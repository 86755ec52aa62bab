// NVML's calls that number devices. Like NVML itself, they ignore the process's own CUDA_VISIBLE_DEVICES.
#include "hook.h"
#include "real_gpus.h"

namespace tutti::runtime {
namespace {

constexpr int kInvalidArgument = 2;

int getCount(unsigned* count) {
  check(real<"nvmlDeviceGetCount_v2">(count));
  const int gpus = jobGpuCount();
  if (gpus == 0 || *count == 0) return kSuccess;
  const auto realGpus = jobRealGpus();
  *count = realGpus && realGpus->empty() ? 0 : gpus;
  return kSuccess;
}

int getHandle(unsigned index, void** handle) {
  if (jobGpuCount() == 0) return real<"nvmlDeviceGetHandleByIndex_v2">(index, handle);
  unsigned count = 0;
  check(getCount(&count));
  if (index >= count) return kInvalidArgument;
  const auto realGpus = jobRealGpus();
  if (!realGpus) {
    check(real<"nvmlDeviceGetCount_v2">(&count));
    return real<"nvmlDeviceGetHandleByIndex_v2">(index % count, handle);
  }
  const std::string& realGpu = (*realGpus)[index % realGpus->size()];
  if (const std::optional<int> realIndex = parseIndex(realGpu)) {
    return real<"nvmlDeviceGetHandleByIndex_v2">(*realIndex, handle);
  }
  return real<"nvmlDeviceGetHandleByUUID">(realGpu.c_str(), handle);
}

// A handle stands for a real GPU, so its index is that of the first virtual GPU on it.
int getIndex(void* handle, unsigned* index) {
  check(real<"nvmlDeviceGetIndex">(handle, index));
  for (int gpu = 0; gpu < jobGpuCount(); ++gpu) {
    void* candidate = nullptr;
    if (getHandle(gpu, &candidate) != kSuccess || candidate != handle) continue;
    *index = gpu;
    break;
  }
  return kSuccess;
}

}  // namespace

TUTTI_HOOK("nvmlDeviceGetCount", (unsigned* count), return getCount(count))
TUTTI_HOOK("nvmlDeviceGetCount_v2", (unsigned* count), return getCount(count))
TUTTI_HOOK("nvmlDeviceGetHandleByIndex", (unsigned index, void** handle), return getHandle(index, handle))
TUTTI_HOOK("nvmlDeviceGetHandleByIndex_v2", (unsigned index, void** handle), return getHandle(index, handle))
TUTTI_HOOK("nvmlDeviceGetIndex", (void* handle, unsigned* index), return getIndex(handle, index))

}  // namespace tutti::runtime
