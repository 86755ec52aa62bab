#include "perf/device.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "base/os/gpu_vendors.h"
#include "common/child.h"
#include "common/process.h"

#ifdef TUTTI_PERF_CUDA
#include "perf/cuda_check.h"
#endif

namespace tutti::cli::perf {
namespace {

void repeatTile(std::byte* to, std::size_t bytes, std::span<const std::byte> tile) {
  for (std::size_t done = 0; done < bytes; done += tile.size()) {
    std::memcpy(to + done, tile.data(), std::min(tile.size(), bytes - done));
  }
}

// Calls on host memory take the null stream and return when they are done.
class HostDevice final : public Device {
 public:
  int ordinal() const override { return -1; }
  std::string name() const override { return "host memory"; }
  cudaStream_t stream() const override { return nullptr; }
  void makeCurrent() override {}
  void synchronize() override {}

  Buffer allocate(std::size_t bytes) override {
    Buffer buffer(static_cast<std::byte*>(std::malloc(bytes)), [](std::byte* memory) { std::free(memory); });
    if (!buffer) throw std::runtime_error("cannot allocate " + std::to_string(bytes) + " bytes of host memory");
    return buffer;
  }

  void fill(std::byte* to, std::size_t bytes, std::span<const std::byte> tile) override { repeatTile(to, bytes, tile); }

  void read(const std::byte* from, std::size_t bytes, std::size_t /*granule*/, const Reader& reader) override {
    reader({from, bytes});
  }

  void beginCapture() override { throw std::logic_error("CUDA graphs need a GPU"); }
  Replay endCapture() override { throw std::logic_error("CUDA graphs need a GPU"); }
};

#ifdef TUTTI_PERF_CUDA

class GpuDevice final : public Device {
 public:
  GpuDevice(int rank, bool nullStream) : nullStream_(nullStream) {
    int count = 0;
    checkCuda(cudaGetDeviceCount(&count), "no GPU can be used");
    ordinal_ = rank % count;
    makeCurrent();
    cudaStream_t created = nullptr;
    checkCuda(cudaStreamCreateWithFlags(&created, cudaStreamNonBlocking), "creating a stream");
    ownStream_.reset(created);
    void* staging = nullptr;
    checkCuda(cudaMallocHost(&staging, kStagingBytes), "allocating pinned memory");
    staging_.reset(static_cast<std::byte*>(staging));
  }

  int ordinal() const override { return ordinal_; }

  std::string name() const override {
    cudaDeviceProp properties{};
    checkCuda(cudaGetDeviceProperties(&properties, ordinal_), "reading the GPU's properties");
    return properties.name;
  }

  cudaStream_t stream() const override { return nullStream_ ? nullptr : ownStream_.get(); }
  void makeCurrent() override { checkCuda(cudaSetDevice(ordinal_), "selecting the GPU"); }

  void synchronize() override {
    makeCurrent();
    checkCuda(cudaStreamSynchronize(stream()), "waiting for the stream");
  }

  Buffer allocate(std::size_t bytes) override {
    makeCurrent();
    void* memory = nullptr;
    checkCuda(cudaMalloc(&memory, bytes), ("allocating " + std::to_string(bytes) + " bytes of GPU memory").c_str());
    return {static_cast<std::byte*>(memory), CudaRelease<cudaFree>()};
  }

  // Uploads whole tiles once, then doubles them on the GPU.
  void fill(std::byte* to, std::size_t bytes, std::span<const std::byte> tile) override {
    if (bytes == 0) return;
    makeCurrent();
    // A multiple of 16 tiles keeps the copies' ends equally aligned, which the fast copy needs.
    const std::size_t seedBytes = std::min(bytes, 16 * tile.size());
    repeatTile(staging_.get(), seedBytes, tile);
    startCopy(to, staging_.get(), seedBytes, cudaMemcpyHostToDevice);
    for (std::size_t done = seedBytes; done < bytes; done *= 2) {
      startCopy(to + done, to, std::min(done, bytes - done), cudaMemcpyDeviceToDevice);
    }
    finishCopies();
  }

  void read(const std::byte* from, std::size_t bytes, std::size_t granule, const Reader& reader) override {
    makeCurrent();
    const std::size_t step = kStagingBytes / granule * granule;
    for (std::size_t done = 0; done < bytes; done += step) {
      const std::size_t pieceBytes = std::min(step, bytes - done);
      startCopy(staging_.get(), from + done, pieceBytes, cudaMemcpyDeviceToHost);
      finishCopies();
      reader({staging_.get(), pieceBytes});
    }
  }

  void beginCapture() override {
    makeCurrent();
    checkCuda(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "starting a graph capture");
  }

  Replay endCapture() override {
    makeCurrent();
    cudaGraph_t captured = nullptr;
    checkCuda(cudaStreamEndCapture(stream(), &captured), "ending a graph capture");
    const std::shared_ptr<CUgraph_st> graph(captured, CudaRelease<cudaGraphDestroy>());
    cudaGraphExec_t instantiated = nullptr;
    checkCuda(cudaGraphInstantiateWithFlags(&instantiated, captured, 0), "instantiating a graph");
    const std::shared_ptr<CUgraphExec_st> executable(instantiated, CudaRelease<cudaGraphExecDestroy>());
    return [this, graph, executable] {
      makeCurrent();
      checkCuda(cudaGraphLaunch(executable.get(), stream()), "launching a graph");
    };
  }

 private:
  static constexpr std::size_t kStagingBytes = std::size_t{8} << 20;

  // Never on the null stream, which other threads share.
  void startCopy(std::byte* to, const std::byte* from, std::size_t bytes, cudaMemcpyKind direction) {
    checkCuda(cudaMemcpyAsync(to, from, bytes, direction, ownStream_.get()), "copying test data");
  }
  void finishCopies() { checkCuda(cudaStreamSynchronize(ownStream_.get()), "copying test data"); }

  bool nullStream_;
  int ordinal_ = 0;
  CudaOwner<cudaStream_t, cudaStreamDestroy> ownStream_;
  CudaOwner<std::byte*, cudaFreeHost> staging_;
};

std::unique_ptr<Device> openGpu(int rank, bool nullStream) { return std::make_unique<GpuDevice>(rank, nullStream); }

bool cudaSeesGpu() {
  int count = 0;
  const cudaError_t result = cudaGetDeviceCount(&count);
  if (result == cudaSuccess && count > 0) return true;
  requireNoGpu({GpuBackEnd::Cuda, CUDART_VERSION / 1000}, text("CUDA finds no GPU: {}", cudaGetErrorString(result)));
  return false;
}

#else

std::unique_ptr<Device> openGpu(int /*rank*/, bool /*nullStream*/) {
  throw std::runtime_error("no GPU can be used: this program was built without CUDA");
}

bool cudaSeesGpu() {
  requireNoGpu({}, "this program was built without CUDA");
  return false;
}

#endif

}  // namespace

std::unique_ptr<Device> openDevice(Memory memory, int rank, bool nullStream) {
  if (memory == Memory::Gpu) return openGpu(rank, nullStream);
  return std::make_unique<HostDevice>();
}

bool gpuAvailable() {
  const ChildOutcome outcome =
      runChild(std::chrono::minutes(10), [] { return writeAll(STDOUT_FILENO, cudaSeesGpu() ? "gpu" : "") ? 0 : 1; });
  if (outcome.trouble.empty()) return outcome.output.ends_with("gpu");
  throw std::runtime_error(outcome.errors.empty() ? "the search for a GPU " + outcome.trouble
                                                  : std::string(trim(outcome.errors)));
}

void announceMemory(Memory memory) {
  setenv("TUTTI_DEVICE", memory == Memory::Gpu ? "gpu" : "host", 1);
  setenv("NCCL_MULTI_RANK_GPU_ENABLE", "1", 0);
}

}  // namespace tutti::cli::perf
