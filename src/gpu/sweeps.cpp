#include "gpu/sweeps.h"

namespace tutti::gpu {
namespace {

// Below this, a second launch for the last few bytes costs more than a sweep gains.
constexpr std::size_t kLeastBytesWithTail = 8 * kMiB;
// HIP counts a row's threads in 32 bits.
constexpr std::size_t kMostBytes = kVectorBytes << 31;

std::optional<Kernel> kernelFor(const Shape& shape) {
  if (shape.op == ReduceOp::Copy) return Kernel::CopyingSweep;
  if (isInteger(shape.type) || (shape.op != ReduceOp::Sum && shape.op != ReduceOp::Avg)) return std::nullopt;
  return elementBytes(shape.type) == 1 ? Kernel::Fp8SummingSweep : Kernel::SummingSweep;
}

bool isAligned(const std::byte* address) { return reinterpret_cast<std::uintptr_t>(address) % kVectorBytes == 0; }

}  // namespace

std::optional<Sweep> sweepFor(const ServeWork& served) {
  const std::optional<Kernel> kernel = kernelFor(served.shape);
  const std::size_t bytes = roundDown(served.shape.bytes, kVectorBytes);
  if (!kernel || bytes == 0 || bytes > kMostBytes) return std::nullopt;
  if (bytes != served.shape.bytes && bytes < kLeastBytesWithTail) return std::nullopt;

  const Grid grid{static_cast<int>(divideUp(bytes, kSweepThreads * kVectorBytes)),
                  crossingCount(served.shape, served.ranks)};
  Sweep sweep{*kernel, grid, {served.shape, served.ranks, served.answer.failed, {}, {}}};
  sweep.work.shape.bytes = bytes;
  for (int rank = 0; rank < served.ranks; ++rank) {
    const ServeWork::Buffers& buffers = served.buffers[rank];
    if (!isAligned(buffers.input) || !isAligned(buffers.output) || (grid.rows > 1 && buffers.stride != bytes)) {
      return std::nullopt;
    }
    sweep.work.inputs[rank] = buffers.input;
    sweep.work.outputs[rank] = buffers.output;
  }
  return sweep;
}

}  // namespace tutti::gpu
