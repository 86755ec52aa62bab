#include "base/os/gpu_vendors.h"

#include <link.h>
#include <unistd.h>

#include <cstdlib>

#include "base/error.h"

namespace tutti {
namespace {

// CUDA and HIP number these alike.
constexpr int kGpuNotInitialized = 3;
constexpr int kGpuStubLibrary = 34;
constexpr int kGpuNoDevice = 100;
constexpr int kGpuInvalidDevice = 101;

// A list of devices ends at its first invalid entry. Users write "" or -1, and Slurm writes NoDevFiles.
bool hidesAllGpus(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr && (*value == '\0' || *value == '-' || std::string_view(value) == "NoDevFiles");
}

// HIP reads CUDA's variable where its own is not set.
bool amdGpusAreHidden() {
  return hidesAllGpus("ROCR_VISIBLE_DEVICES") ||
         hidesAllGpus(std::getenv("HIP_VISIBLE_DEVICES") != nullptr ? "HIP_VISIBLE_DEVICES" : "CUDA_VISIBLE_DEVICES");
}

// WSL has one node for the GPUs of all vendors.
bool hasDeviceNode(const char* path) { return access(path, F_OK) == 0 || access("/dev/dxg", F_OK) == 0; }

// A program may bring a copy that no search would find, as PyTorch's wheels do. Empty if it has none.
std::string loadedHipRuntime() {
  const char* found = "";
  const auto findHip = [](dl_phdr_info* library, std::size_t /*size*/, void* result) {
    const std::string_view path = library->dlpi_name;
    if (!path.substr(path.rfind('/') + 1).starts_with("libamdhip64")) return 0;
    *static_cast<const char**>(result) = library->dlpi_name;
    return 1;
  };
  dl_iterate_phdr(findHip, &found);
  return found;
}

using CountDevices = int(int*);

CountDevices* findHipDeviceCount() {
  const std::string loaded = loadedHipRuntime();
  if (!loaded.empty()) return LoadedLibrary(loaded.c_str()).find<CountDevices>("hipGetDeviceCount");
  for (const char* name : {"libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"}) {
    if (const LoadedLibrary hip(name); hip) return hip.find<CountDevices>("hipGetDeviceCount");
  }
  return nullptr;
}

std::string countGpus(int count, const char* vendor) {
  return text("{} {} GPU{}", count, vendor, count > 1 ? "s" : "");
}

}  // namespace

std::string CudaLibrary::describe(int result) const {
  const char* words = nullptr;
  call("cuGetErrorString", result, &words);
  return text("{} (error {})", words != nullptr ? words : "unknown", result);
}

std::string nameCudaDriver(int version) { return text("driver for CUDA {}.{}", version / 1000, version % 1000 / 10); }

VendorGpus findNvidiaGpus() {
  if (hidesAllGpus("CUDA_VISIBLE_DEVICES")) return {.whyNone = "CUDA_VISIBLE_DEVICES hides them"};
  const CudaLibrary cuda;
  if (!cuda) return {.whyNone = "libcuda.so.1 cannot be loaded"};
  VendorGpus gpus;
  int result = cuda.call("cuInit", 0U);
  if (result == 0) result = cuda.call("cuDriverGetVersion", &gpus.driverVersion);
  if (result == 0) result = cuda.call("cuDeviceGetCount", &gpus.count);
  if (result == 0 && gpus.count > 0) return gpus;
  if (result == 0 || result == kGpuNoDevice) return {.whyNone = "the driver finds no GPU"};
  // Machines that only build have the toolkit's stub, and no driver behind it.
  if (result == kGpuStubLibrary && !hasDeviceNode("/dev/nvidiactl")) return {.whyNone = "libcuda.so.1 is only a stub"};
  const char* fix =
      result == kGpuNotInitialized
          ? "A process that was forked after CUDA had started cannot use it: fork first, or start a new program."
          : "Check it with nvidia-smi. Reboot after an upgrade, and keep CUDA's stubs out of LD_LIBRARY_PATH.";
  return {.failure = GpuObstacle{"NVIDIA's driver does not start: " + cuda.describe(result), fix}};
}

// Loading HIP takes long, and many machines have it with no card.
bool mayHaveAmdGpus() { return !loadedHipRuntime().empty() || (hasDeviceNode("/dev/kfd") && !amdGpusAreHidden()); }

VendorGpus findAmdGpus() {
  const auto countDevices = mayHaveAmdGpus() ? findHipDeviceCount() : nullptr;
  if (countDevices == nullptr) return {.whyNone = "there is no HIP runtime with a driver"};
  int count = 0;
  const int result = countDevices(&count);
  if (result == 0 && count > 0) return {.count = count};
  // Some releases of ROCm call it an invalid device when there is none.
  if (result == 0 || result == kGpuNoDevice || result == kGpuInvalidDevice || amdGpusAreHidden()) {
    return {.whyNone = "HIP finds no GPU"};
  }
  return {.failure = GpuObstacle{text("AMD's driver does not start: HIP gives error {}", result),
                                 "Check it with rocminfo, and that it suits this release of ROCm."}};
}

std::optional<GpuObstacle> obstacleToNvidiaGpus(const VendorGpus& gpus, GpuBackEnd backEnd) {
  if (gpus.count == 0) return gpus.failure;
  const std::string has =
      text("this machine has {} and a {}", countGpus(gpus.count, "NVIDIA"), nameCudaDriver(gpus.driverVersion));
  if (backEnd.kind == GpuBackEnd::Hip) {
    return GpuObstacle{has + ", but librccl.so.1 is for AMD GPUs",
                       "Use libtutti.so or lib/tutti/libnccl.so.2, and build an RCCL program with tutti-hip-on-cuda."};
  }
  if (backEnd.kind == GpuBackEnd::None) {
    return GpuObstacle{has + ", but this Tutti was built without CUDA", "Build it again with nvcc on the PATH."};
  }
  if (gpus.driverVersion / 1000 >= backEnd.cudaMajor) return std::nullopt;
  return GpuObstacle{text("{}, but Tutti was built for CUDA {}", has, backEnd.cudaMajor),
                     "Upgrade the driver, or build Tutti with an older toolkit."};
}

std::optional<GpuObstacle> obstacleToAmdGpus(const VendorGpus& gpus, GpuBackEnd backEnd) {
  if (gpus.count == 0 || backEnd.kind == GpuBackEnd::Hip) return gpus.failure;
  return GpuObstacle{
      text("this machine has {}, which only Tutti's librccl.so.1 can use", countGpus(gpus.count, "AMD")),
      "Build Tutti with hipcc on the PATH. Then start the program with `tutti run`, or link it with tutti-rccl."};
}

void requireNoGpu(GpuBackEnd backEnd, const std::string& whyNot) {
  const VendorGpus nvidia = findNvidiaGpus();
  const VendorGpus amd = findAmdGpus();
  std::optional<GpuObstacle> obstacle = obstacleToNvidiaGpus(nvidia, backEnd);
  if (!obstacle) obstacle = obstacleToAmdGpus(amd, backEnd);
  if (!obstacle && nvidia.count + amd.count > 0) {
    obstacle = {text("the driver has a GPU, but {}", whyNot), "Check the driver with `tutti doctor`."};
  }
  if (!obstacle) return;
  fail(Status::DeviceError, "{}. {} To run on host memory instead, set TUTTI_DEVICE=host.", obstacle->problem,
       obstacle->fix);
}

}  // namespace tutti
