#include "nvml_handles.h"

#include <utility>

#include "hook.h"
#include "real_gpus.h"
#include "runtime/variables.h"

namespace tutti::runtime {
namespace {

// NVML has about 400 public functions, and 300 that nvidia-smi finds in a private table.
constexpr size_t kWrappers = 1024;

constinit std::array<std::atomic<void*>, kMaxVirtualGpus> realHandles{};
constinit std::array<std::atomic<void*>, kWrappers> wrappedFunctions{};

std::optional<int> gpuOfVirtualHandle(void* handle) {
  const Word offset = reinterpret_cast<Word>(handle) - reinterpret_cast<Word>(realHandles.data());
  return offset < sizeof realHandles ? std::optional<int>(offset / sizeof realHandles[0]) : std::nullopt;
}

template <typename... Arguments>
__attribute__((noinline)) Word callWithRealHandles(size_t wrapper, Arguments... words) {
  auto* const function = reinterpret_cast<Word (*)(Arguments...)>(wrappedFunctions[wrapper].load());
  return function(reinterpret_cast<Word>(realHandleOf(reinterpret_cast<void*>(words)))...);
}

template <size_t Number>
Word wrapper(Word w0, Word w1, Word w2, Word w3, Word w4, Word w5, Word w6, Word w7, Word w8, Word w9) {
  return callWithRealHandles(Number, w0, w1, w2, w3, w4, w5, w6, w7, w8, w9);
}

template <size_t... Numbers>
constexpr auto listWrappers(std::index_sequence<Numbers...> /*numbers*/) {
  return std::array<decltype(&wrapper<0>), kWrappers>{wrapper<Numbers>...};
}

}  // namespace

int countGpus(unsigned* count) {
  check(real<"nvmlDeviceGetCount_v2">(count));
  const int gpus = jobGpuCount();
  if (gpus == 0 || *count == 0) return kSuccess;
  const auto realGpus = jobRealGpus();
  *count = realGpus && realGpus->empty() ? 0 : gpus;
  return kSuccess;
}

int getRealHandleOfGpu(unsigned gpu, void** handle) {
  if (jobGpuCount() == 0) return real<"nvmlDeviceGetHandleByIndex_v2">(gpu, handle);
  unsigned count = 0;
  check(countGpus(&count));
  if (gpu >= count) return kInvalidArgument;
  const auto realGpus = jobRealGpus();
  if (!realGpus) {
    check(real<"nvmlDeviceGetCount_v2">(&count));
    return real<"nvmlDeviceGetHandleByIndex_v2">(gpu % count, handle);
  }
  const std::string& realGpu = (*realGpus)[gpu % realGpus->size()];
  if (const std::optional<int> realIndex = parseIndex(realGpu)) {
    return real<"nvmlDeviceGetHandleByIndex_v2">(*realIndex, handle);
  }
  return real<"nvmlDeviceGetHandleByUUID">(realGpu.c_str(), handle);
}

// A function that is newer than the exported ones would crash on a virtual handle, so its users get real ones.
int getHandleOfGpu(unsigned gpu, void** handle) {
  const int result = guarded([&] { return getRealHandleOfGpu(gpu, handle); });
  if (result != kSuccess || jobGpuCount() == 0 || importsUnhooked("nvmlDevice")) return result;
  realHandles[gpu] = *handle;
  *handle = &realHandles[gpu];
  return kSuccess;
}

std::optional<int> gpuOfHandle(void* handle) {
  std::optional<int> found = gpuOfVirtualHandle(handle);
  for (int gpu = 0; !found && gpu < jobGpuCount(); ++gpu) {
    void* candidate = nullptr;
    if (getRealHandleOfGpu(gpu, &candidate) == kSuccess && candidate == handle) found = gpu;
  }
  return found;
}

void* realHandleOf(void* handle) {
  const std::optional<int> gpu = gpuOfVirtualHandle(handle);
  return gpu ? realHandles[*gpu].load() : handle;
}

// Null once there are no wrappers left, since the function itself would crash on a virtual handle.
void* wrapForVirtualHandles(void* function) {
  static constexpr auto kList = listWrappers(std::make_index_sequence<kWrappers>());
  for (size_t number = 0; number < kWrappers; ++number) {
    void* wrapped = nullptr;
    if (wrappedFunctions[number].compare_exchange_strong(wrapped, function) || wrapped == function)
      return reinterpret_cast<void*>(kList[number]);
  }
  return nullptr;
}

}  // namespace tutti::runtime
