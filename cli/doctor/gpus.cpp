#include "doctor/gpus.h"

#include <dlfcn.h>

#include <array>

#include "base/error.h"
#include "base/settings.h"
#include "common/terminal.h"
#include "common/wording.h"
#include "runtime/variables.h"
#include "topo/discovery.h"
#include "topo/machine.h"

namespace tutti::cli::doctor {
namespace {

constexpr int kOldestGeneration = 75;  // Turing.
constexpr std::string_view kExclusiveMode = "exclusive-process compute mode";

// The few calls of libcuda that are used here, declared so that a build without CUDA can still tell of a GPU.
class CudaDriver {
 public:
  static constexpr int kNoDevice = 100;
  static constexpr int kComputeModeAttribute = 20;
  static constexpr int kMajorAttribute = 75;
  static constexpr int kMinorAttribute = 76;
  static constexpr int kProhibited = 2;
  static constexpr int kExclusiveProcess = 3;

  explicit operator bool() const { return library_ != nullptr; }

  template <class... Args>
  int call(const char* name, Args... arguments) const {
    const auto function = reinterpret_cast<int (*)(Args...)>(dlsym(library_, name));
    if (function == nullptr) fail(Status::DeviceError, "libcuda.so.1 has no {}", name);
    return function(arguments...);
  }

  template <class... Args>
  void require(const char* name, Args... arguments) const {
    if (const int result = call(name, arguments...)) fail(Status::DeviceError, "{}: {}", name, describe(result));
  }

  std::string describe(int result) const {
    const char* words = nullptr;
    call("cuGetErrorString", result, &words);
    return text("{} (error {})", words != nullptr ? words : "unknown", result);
  }

 private:
  void* library_ = dlopen("libcuda.so.1", RTLD_LAZY);  // Never closed, as it starts threads.
};

Finding describeCard(const CudaDriver& driver, int number, const std::string& driverName) {
  int device = 0;
  int major = 0;
  int minor = 0;
  int mode = 0;
  std::array<char, 256> name{};
  driver.require("cuDeviceGet", &device, number);
  driver.require("cuDeviceGetName", name.data(), static_cast<int>(name.size()) - 1, device);
  driver.require("cuDeviceGetAttribute", &major, CudaDriver::kMajorAttribute, device);
  driver.require("cuDeviceGetAttribute", &minor, CudaDriver::kMinorAttribute, device);
  driver.require("cuDeviceGetAttribute", &mode, CudaDriver::kComputeModeAttribute, device);
  const std::string card = text("device {}: {}, sm{}{}", number, name.data(), major, minor);
  if (major * 10 + minor < kOldestGeneration) {
    return {Verdict::Failure, text("{}, is older than Tutti's kernels, which need sm{}", card, kOldestGeneration),
            "Leave it out of CUDA_VISIBLE_DEVICES, or set TUTTI_DEVICE=host."};
  }
  if (mode == CudaDriver::kProhibited) {
    return {Verdict::Failure, card + ", is in prohibited compute mode, so no process may use it",
            "Leave it out of CUDA_VISIBLE_DEVICES, or run `nvidia-smi -c DEFAULT` as root."};
  }
  const std::string limit = mode == CudaDriver::kExclusiveProcess ? text(", in {}", kExclusiveMode) : "";
  return {Verdict::Ok, text("{}{}; {}", card, limit, driverName)};
}

// What the buses and NVIDIA's management library show, which needs no working CUDA.
Finding explainAbsence(const std::string& reason) {
  std::vector<std::string> notes;
  const tutti::topo::Machine machine(tutti::topo::describeThisMachine(notes), {.describesOnly = true});
  const std::string cards = counted(machine.gpus(), machine.amdGpus() ? "AMD GPU" : "GPU");
  if (machine.gpus() == 0) return {Verdict::Note, text("none ({})", reason)};
  if (machine.amdGpus()) return {Verdict::Note, text("{}, which only librccl.so.1 uses; it is not tried", cards)};
  return {Verdict::Warning, text("this machine has {}, but {}", cards, reason),
          "Install NVIDIA's driver and check it with nvidia-smi. A container needs `--gpus all`."};
}

Findings askDriver() {
  const CudaDriver driver;
  if (!driver) return {explainAbsence("libcuda.so.1 cannot be loaded")};
  const int started = driver.call("cuInit", 0U);
  if (started == CudaDriver::kNoDevice && std::getenv(runtime::kVisibleDevicesVariable) != nullptr) {
    return {{Verdict::Note, text("none that CUDA_VISIBLE_DEVICES='{}' allows", variable("CUDA_VISIBLE_DEVICES"))}};
  }
  if (started == CudaDriver::kNoDevice) return {explainAbsence("the driver finds no GPU")};
  if (started != 0) {
    return {{Verdict::Warning, "the driver does not start: " + driver.describe(started),
             "Check it with nvidia-smi. Reboot after an upgrade, and keep CUDA's stubs out of LD_LIBRARY_PATH."}};
  }
  int version = 0;
  int count = 0;
  driver.require("cuDriverGetVersion", &version);
  driver.require("cuDeviceGetCount", &count);
  const std::string cards = counted(count, "GPU");
  const std::string driverName = text("driver for CUDA {}.{}", version / 1000, version % 1000 / 10);
  if (TUTTI_CUDA_MAJOR == 0) {
    return {{Verdict::Warning, text("{} and a {}, but this Tutti was built without CUDA", cards, driverName),
             "Build it again with nvcc on the PATH."}};
  }
  if (version / 1000 < TUTTI_CUDA_MAJOR) {
    return {{Verdict::Warning, text("{}, but a {}, and Tutti was built for {}", cards, driverName, TUTTI_CUDA_MAJOR),
             "Upgrade the driver, or build Tutti with an older toolkit."}};
  }
  Findings findings;
  for (int number = 0; number < count; ++number) findings.push_back(describeCard(driver, number, driverName));
  return findings;
}

std::string wantedDevice() {
  try {
    return Settings().value("TUTTI_DEVICE");
  } catch (const Error&) {  // The check of the settings reports it.
    return "auto";
  }
}

}  // namespace

Findings checkGpus() {
  const std::string wanted = wantedDevice();
  if (equalIgnoringCase(wanted, "host")) return {{Verdict::Note, "not looked for, because TUTTI_DEVICE=host"}};
  Findings findings = askDriver();
  for (Finding& finding : findings) {
    if (finding.verdict == Verdict::Ok || finding.verdict == Verdict::Failure) continue;
    if (equalIgnoringCase(wanted, "gpu")) {
      finding = {Verdict::Failure, finding.detail + "; TUTTI_DEVICE=gpu demands one",
                 finding.fix.empty() ? "Unset TUTTI_DEVICE to run on the host." : finding.fix};
    } else {
      finding.detail += "; ranks run on the host";
    }
  }
  if (const auto exclusive = std::ranges::count(gpusIn(findings), true, &Gpu::exclusive)) {
    findings.push_back({Verdict::Warning,
                        text("{} in {}: a process fails on a card that another has, in its own job or not",
                             counted(exclusive, "GPU"), kExclusiveMode),
                        "Give each process a card of its own; its threads may share it. For processes to share one, "
                        "start MPS, or run `nvidia-smi -c DEFAULT` as root."});
  }
  return findings;
}

std::vector<Gpu> gpusIn(const Findings& findings) {
  std::vector<Gpu> gpus;
  for (const Finding& finding : findings) {
    if (finding.verdict == Verdict::Ok) gpus.push_back({finding.detail.find(kExclusiveMode) != std::string::npos});
  }
  return gpus;
}

}  // namespace tutti::cli::doctor
