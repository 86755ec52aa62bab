#include "devices.h"

#include <cuda.h>

#include <climits>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "hook.h"
#include "real_gpus.h"
#include "runtime/variables.h"

namespace tutti::runtime {
namespace {

constexpr int kUnknown = -1;

constinit std::atomic<int> visibleDevices{kUnknown};
constinit std::array<int, kMaxVirtualGpus> indicesInJob{};  // Written before `visibleDevices`.
constinit std::atomic<int> realDevices{0};
constinit std::atomic<bool> runtimeCalled{false};
constinit thread_local int threadDevice = kNoDevice;

void warn(const char* message) { std::fprintf(stderr, "tutti run: %s\n", message); }

// Gives a variable another value for a while.
class Override {
 public:
  Override(const char* variable, const std::string& value) : variable_(variable) {
    if (const char* old = std::getenv(variable)) old_ = old;
    setenv(variable, value.c_str(), 1);
  }
  Override(const Override&) = delete;
  Override& operator=(const Override&) = delete;
  ~Override() { old_ ? setenv(variable_, old_->c_str(), 1) : unsetenv(variable_); }

 private:
  const char* variable_;
  std::optional<std::string> old_;
};

bool isOneOfManyProcesses() {
  return std::ranges::any_of(std::array{"WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}, [](const char* variable) {
    const char* value = std::getenv(variable);
    return value != nullptr && parseIndex(value) > 1;
  });
}

// Two of CUDA's defaults make one device's work wait for another's pending collective. They are changed only where that
// is cheap: an interpreter's frameworks have gigabytes of kernels, and a real GPU's queues are shared by all its
// processes.
void preventFalseWaits() {
  if (!findRuntimeUsers().executable) return;
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);  // Loading a kernel at its first launch waits for the whole context.
  if (!isOneOfManyProcesses()) setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);  // A wait blocks its hardware queue.
}

int initializeDriver(unsigned flags) {
  const int result = real<"cuInit">(flags);
  int count = 0;
  if (result == kSuccess && real<"cuDeviceGetCount">(&count) == kSuccess) realDevices = count;
  return result;
}

void startForRuntime() {
  if (jobGpuCount() == 0) return;
  const bool started = loadDriver() && startDriver(0) == kSuccess && realDevices > 0;
  static constinit std::atomic<bool> reported{false};
  if (reported.exchange(true)) return;
  if (!started && visibleDevices != 0) warn("--gpus does not apply: CUDA finds no GPU");
  if (findRuntimeUsers().severalVersions) {
    warn(
        "--gpus sends all runtime calls to the first of this program's several CUDA runtimes, which may break the "
        "rest");
  }
}

}  // namespace

int startDriver(unsigned flags) {
  if (realDevices.load(std::memory_order_acquire) > 0) return real<"cuInit">(flags);
  // Recursive, for a profiler that the driver loads and that calls it back.
  const std::lock_guard lock(immortal<std::recursive_mutex>());
  if (visibleDevices != kUnknown) return initializeDriver(flags);
  const Visibility visibility = readVisibility();
  if (visibility.indicesInJob.size() > 1) preventFalseWaits();
  std::optional<Override> realGpus;
  if (visibility.driverList) realGpus.emplace(kVisibleDevicesVariable, *visibility.driverList);
  std::ranges::copy(visibility.indicesInJob, indicesInJob.begin());
  visibleDevices = static_cast<int>(visibility.indicesInJob.size());
  return initializeDriver(flags);
}

bool isRedirected() { return jobGpuCount() > 0 && (runtimeCalled || findRuntimeUsers().anyObject); }

void warnUnlessRedirected() {
  static constinit std::atomic<bool> checked{false};
  if (checked.exchange(true) || jobGpuCount() == 0 || isRedirected()) return;
  warn(
      "--gpus does not apply to this program, which uses the CUDA driver or a statically linked CUDA runtime: "
      "it sees only real GPUs");
}

int deviceCount() {
  if (!runtimeCalled.load(std::memory_order_acquire)) {
    startForRuntime();
    runtimeCalled = true;
  }
  return realDevices.load(std::memory_order_acquire) > 0 ? std::max(0, visibleDevices.load()) : 0;
}

bool isDevice(int device) { return device >= 0 && device < deviceCount(); }

bool hasVirtualDevices() { return realDevices.load(std::memory_order_acquire) > 0 && visibleDevices > 0; }

int runtimeOrdinal(int device) {
  const int count = deviceCount();
  if (count == 0 || device < 0) return device;
  return device < count ? device % realDevices : INT_MAX;
}

int driverOrdinal(int device) {
  const int count = realDevices.load(std::memory_order_acquire);
  return count > 0 && device >= count && device < visibleDevices ? device % count : device;
}

int indexInJob(int device) { return device >= 0 && device < visibleDevices ? indicesInJob[device] : -1; }

std::optional<GpuIdentity> identityOf(int device) {
  const int index = indexInJob(device);
  return index >= 0 ? std::optional(GpuIdentity{GpuIdentity::ownHost(), index}) : std::nullopt;
}

std::optional<int> addressAttributeOf(int device, int attribute) {
  const bool isAddress = attribute == CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID ||
                         attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID || attribute == CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID;
  const std::optional<GpuIdentity> identity = isAddress ? identityOf(device) : std::nullopt;
  if (!identity) return std::nullopt;
  if (attribute == CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID) return identity->domain();
  return attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID ? identity->bus() : 0;
}

std::optional<int> deviceWithBusId(const char* text) {
  const std::optional<GpuIdentity> named = text != nullptr ? GpuIdentity::fromBusId(text) : std::nullopt;
  for (int device = 0; device < deviceCount() && named; ++device) {
    if (named->host == GpuIdentity::ownHost() && named->index == indexInJob(device)) return device;
  }
  return std::nullopt;
}

int currentDevice() {
  if (threadDevice == kNoDevice) threadDevice = 0;
  return threadDevice;
}

void setCurrentDevice(int device) { threadDevice = device; }

bool isProgramThread() { return threadDevice != kNoDevice; }

int likelyDeviceOn(int realDevice) {
  for (const int device : {deviceInUse.load(), threadDevice}) {
    if (device >= 0 && driverOrdinal(device) == realDevice) return device;
  }
  return realDevice;
}

int currentDeviceOn(int realDevice) {
  return isProgramThread() && driverOrdinal(threadDevice) == realDevice ? threadDevice : likelyDeviceOn(realDevice);
}

int deviceOfContext() {
  int realDevice = 0;
  real<"cuCtxGetDevice">(&realDevice);
  return currentDeviceOn(realDevice);
}

void markInUse(int device) {
  int inUse = deviceInUse.load(std::memory_order_acquire);
  if (inUse == device || inUse == kSeveralDevices || !isDevice(device)) return;
  if (inUse == kNoDevice && (deviceInUse.compare_exchange_strong(inUse, device) || inUse == device)) return;
  deviceInUse = kSeveralDevices;
}

}  // namespace tutti::runtime
