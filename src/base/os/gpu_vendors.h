// Asks each vendor's own library for its GPUs, whatever back end this build has. A rank may fall back to the CPU only
// where the program can have no GPU memory either, since the CPU would crash on the first pointer to it.
#pragma once

#include <optional>
#include <string>

#include "base/os/loaded_library.h"

namespace tutti {

struct GpuBackEnd {
  enum Kind { None, Cuda, Hip };
  Kind kind = None;
  int cudaMajor = 0;
};

// Why GPUs that are there cannot be used.
struct GpuObstacle {
  std::string problem;
  std::string fix;
};

struct VendorGpus {
  int count = 0;
  int driverVersion = 0;
  std::string whyNone{};                 // If there really are none.
  std::optional<GpuObstacle> failure{};  // If the driver is broken, so that they cannot be counted.
};

// libcuda, declared here so that a build without CUDA can ask it too.
struct CudaLibrary : LoadedLibrary {
  CudaLibrary() : LoadedLibrary("libcuda.so.1") {}
  std::string describe(int result) const;
};

// These start the vendor's driver, which a forked child then cannot use.
VendorGpus findNvidiaGpus();
VendorGpus findAmdGpus();
// Loads and starts nothing.
bool mayHaveAmdGpus();

// "driver for CUDA 13.0".
std::string nameCudaDriver(int version);

std::optional<GpuObstacle> obstacleToNvidiaGpus(const VendorGpus& gpus, GpuBackEnd backEnd);
std::optional<GpuObstacle> obstacleToAmdGpus(const VendorGpus& gpus, GpuBackEnd backEnd);

// For a back end that found no GPU, for the reason `whyNot`. Fails, saying what to do, unless there really is none.
void requireNoGpu(GpuBackEnd backEnd, const std::string& whyNot);

}  // namespace tutti
