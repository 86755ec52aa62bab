// Host ranks: malloc memory, and the null stream, on which everything is done when its call returns.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "backend.h"

namespace conformance {
namespace {

[[noreturn]] void needsGpu(const std::string& what) { throw std::logic_error(what + " needs a GPU"); }

constexpr size_t kHugePage = 2 << 20;

// Page faults would be most of what the largest cases cost.
void preferHugePages(void* memory, size_t bytes) {
  if (std::align(kHugePage, kHugePage, memory, bytes) != nullptr)
    madvise(memory, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
}

bool isShareable(MemoryKind kind) { return kind == MemoryKind::Virtual || std::getenv("ALL_SHAREABLE") != nullptr; }

class HostBackend final : public Backend {
 public:
  std::vector<MemoryKind> memoryKinds() const override { return {MemoryKind::Device}; }

  void* allocate(MemoryKind kind, size_t bytes) override {
    void* memory = nullptr;
    if (isShareable(kind) && ncclMemAlloc(&memory, bytes) == ncclSuccess) return memory;
    memory = std::malloc(bytes);
    if (memory == nullptr) throw std::bad_alloc();
    if (bytes >= 16 * kHugePage) preferHugePages(memory, bytes);
    return memory;
  }
  void release(MemoryKind kind, void* memory, size_t) override {
    if (!isShareable(kind) || ncclMemFree(memory) != ncclSuccess) std::free(memory);
  }
  size_t freeDeviceBytes() override { needsGpu("measuring device memory"); }

  void upload(void* to, const void* from, size_t bytes, cudaStream_t) override { std::memcpy(to, from, bytes); }
  void download(void* to, const void* from, size_t bytes, cudaStream_t) override { std::memcpy(to, from, bytes); }
  void enqueueCopy(void* to, const void* from, size_t bytes, cudaStream_t) override { std::memcpy(to, from, bytes); }

  cudaStream_t createStream() override { return nullptr; }
  void destroyStream(cudaStream_t) override {}
  void follow(cudaStream_t /*waiter*/, cudaStream_t /*leader*/) override {}
  void synchronize(cudaStream_t) override {}
  bool isIdle(cudaStream_t) override { return true; }
  std::vector<cudaStream_t> builtInStreams() const override { return {nullptr}; }
  std::unique_ptr<Hold> hold(cudaStream_t) override { needsGpu("holding a stream"); }

  void beginCapture(cudaStream_t) override { needsGpu("capture"); }
  std::unique_ptr<Graph> endCapture(cudaStream_t) override { needsGpu("capture"); }
};

}  // namespace

std::unique_ptr<Backend> makeHostBackend() { return std::make_unique<HostBackend>(); }

}  // namespace conformance
