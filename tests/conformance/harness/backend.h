// All that the suite knows about memory and streams.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

namespace conformance {

enum class MemoryKind {
  Device,     // cudaMalloc, or malloc on the host
  Pooled,     // cudaMallocAsync
  Virtual,    // cuMemCreate and cuMemMap
  Pinned,     // cudaMallocHost
  Managed,    // cudaMallocManaged
  Pageable,   // malloc, given to a GPU rank
  Segmented,  // Virtual allocations of kSegmentBytes, side by side. A GPU has it, though memoryKinds() leaves it out
};

constexpr size_t kSegmentBytes = 2 << 20;

// Keeps a stream from running anything enqueued after it, until it is destroyed.
class Hold {
 public:
  virtual ~Hold() = default;
};

// Captured work, ready to be replayed.
class Graph {
 public:
  virtual ~Graph() = default;
  virtual void launch(cudaStream_t stream) = 0;
};

// One object serves all of a process's ranks, from their threads at once. Failures are thrown as std::exception.
class Backend {
 public:
  virtual ~Backend() = default;

  // For this thread's later streams, memory and communicators. Only the simulator has more than one device.
  virtual void chooseDevice(int /*device*/) {}

  // The kinds that allocate() accepts. Device is always one.
  virtual std::vector<MemoryKind> memoryKinds() const = 0;
  // These two may wait for the whole device, so the suite calls them only while no rank is in a collective.
  virtual void* allocate(MemoryKind kind, size_t bytes) = 0;
  virtual void release(MemoryKind kind, void* memory, size_t bytes) = 0;
  // The memory that is free on the device, whichever process asks.
  virtual size_t freeDeviceBytes() = 0;

  // Copies between any kind and ordinary host memory, finished on return. The stream is idle, and may be used.
  virtual void upload(void* to, const void* from, size_t bytes, cudaStream_t stream) = 0;
  virtual void download(void* to, const void* from, size_t bytes, cudaStream_t stream) = 0;
  // Copies Device memory in stream order, without waiting.
  virtual void enqueueCopy(void* to, const void* from, size_t bytes, cudaStream_t stream) = 0;

  // A stream that is independent of all others, the null stream included.
  virtual cudaStream_t createStream() = 0;
  virtual void destroyStream(cudaStream_t stream) = 0;
  // Makes later work on `waiter` follow what `leader` holds now. This also brings a stream into a capture.
  virtual void follow(cudaStream_t waiter, cudaStream_t leader) = 0;
  virtual void synchronize(cudaStream_t stream) = 0;
  virtual bool isIdle(cudaStream_t stream) = 0;
  // Handles that name a stream without being created: the null stream, and CUDA's 1 (legacy) and 2 (per thread).
  virtual std::vector<cudaStream_t> builtInStreams() const = 0;
  virtual std::unique_ptr<Hold> hold(cudaStream_t stream) = 0;

  // Capture restricts the calling thread only.
  virtual void beginCapture(cudaStream_t stream) = 0;
  virtual std::unique_ptr<Graph> endCapture(cudaStream_t stream) = 0;
};

std::unique_ptr<Backend> makeHostBackend();

// The one function that a program adds to the suite. It is called once in each rank process, after the fork and before
// the library is, with the value of --memory. Null means that this machine has no such GPU, and the run is skipped.
std::unique_ptr<Backend> makeGpuBackend(const std::string& name);

}  // namespace conformance
