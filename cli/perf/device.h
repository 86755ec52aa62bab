// Where a rank's buffers live and its calls run: host memory, or a GPU with a stream.
#pragma once

#include <nccl.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace tutti::cli::perf {

enum class Memory { Host, Gpu };

using Buffer = std::shared_ptr<std::byte>;

// Only releasing a buffer waits for the whole GPU, so the rest is safe while other threads are in a collective.
class Device {
 public:
  using Reader = std::function<void(std::span<const std::byte> piece)>;
  using Replay = std::function<void()>;

  virtual ~Device() = default;

  virtual int ordinal() const = 0;  // -1 for host memory.
  virtual std::string name() const = 0;
  virtual cudaStream_t stream() const = 0;
  virtual void makeCurrent() = 0;
  virtual void synchronize() = 0;

  virtual Buffer allocate(std::size_t bytes) = 0;
  // Repeats `tile` over `bytes` bytes. The data is there on return.
  virtual void fill(std::byte* to, std::size_t bytes, std::span<const std::byte> tile) = 0;
  // Shows the bytes in order, in pieces whose sizes, but for the last, are multiples of `granule`.
  virtual void read(const std::byte* from, std::size_t bytes, std::size_t granule, const Reader& reader) = 0;

  // Records what the stream is given between these two as a CUDA graph.
  virtual void beginCapture() = 0;
  virtual Replay endCapture() = 0;
};

// On GPUs, `rank` modulo their number picks one.
std::unique_ptr<Device> openDevice(Memory memory, int rank, bool nullStream = false);

// Asks in a child process, because CUDA cannot be used across a fork once it has started. Throws, as the
// library does, if there are GPUs that cannot be used.
bool gpuAvailable();

// Tells Tutti which memory the ranks use, and lets NVIDIA's library put several ranks on a GPU.
void announceMemory(Memory memory);

}  // namespace tutti::cli::perf
