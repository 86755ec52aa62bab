#include "gpu/stream/vector_kernel_choice.h"

namespace tutti::gpu {
namespace {

// Below this, a second launch for the last few bytes costs more than a vector kernel gains.
constexpr std::size_t kLeastBytesWithTail = 8 * kMiB;
// HIP counts a row's threads in 32 bits.
constexpr std::size_t kMostBytes = kVectorBytes << 31;
constexpr int kLeastDestinations = 3;
constexpr std::size_t kLeastTiledBytes = 128 * kMiB;
// A tile must stay in the L2 cache while its copies are written through that cache.
constexpr std::size_t kTilesInTheCache = 12;

std::optional<Kernel> kernelFor(const Shape& shape) {
  if (shape.op == ReduceOp::Copy) return Kernel::VectorCopy;
  if (isInteger(shape.type) || (shape.op != ReduceOp::Sum && shape.op != ReduceOp::Avg)) return std::nullopt;
  return elementBytes(shape.type) == 1 ? Kernel::Fp8VectorSum : Kernel::VectorSum;
}

bool isAligned(const std::byte* address) { return reinterpret_cast<std::uintptr_t>(address) % kVectorBytes == 0; }

bool isInPlace(const VectorLaunch& launch) {
  const VectorWork& work = launch.work;
  for (int row = 0; row < launch.grid.rows; ++row) {
    const CopyReduceOp copyReduce = copyReduceOf(work.shape, work.ranks, row);
    const std::byte* ownOutput = work.outputs[copyReduce.firstSource] + copyReduce.outputBlock * work.shape.bytes;
    if (work.inputs[copyReduce.firstSource] != ownOutput) return false;
  }
  return true;
}

// Memory is quickest when it only writes. So a large copy to several places reads a tile once, and then writes it
// from the cache to each in turn.
void cutIntoTiles(VectorLaunch& launch, std::size_t cacheBytes) {
  const Shape& shape = launch.work.shape;
  const int reached = copyReduceOf(shape, launch.work.ranks, 0).destinationCount;
  launch.work.skipsSource = reached > 1 && isInPlace(launch);
  const int destinations = reached - (launch.work.skipsSource ? 1 : 0);
  const std::size_t rowBytes = shape.bytes * destinations;
  if (destinations < kLeastDestinations || rowBytes * launch.grid.rows < kLeastTiledBytes || rowBytes > kMostBytes / 2)
    return;
  const std::size_t tiles = divideUp(shape.bytes, std::max(cacheBytes / kTilesInTheCache, 64 * kKiB));
  const std::size_t blocksEach = divideUp(launch.grid.blocks, tiles);
  launch.work.tileThreads = static_cast<unsigned>(blocksEach * kVectorThreads);
  launch.grid.blocks = static_cast<int>(tiles * blocksEach * destinations);
}

}  // namespace

std::optional<VectorLaunch> vectorLaunchFor(const CopyReduceWork& general, std::size_t cacheBytes) {
  const std::optional<Kernel> kernel = kernelFor(general.shape);
  const std::size_t bytes = roundDown(general.shape.bytes, kVectorBytes);
  if (!kernel || bytes == 0 || bytes > kMostBytes) return std::nullopt;
  if (bytes != general.shape.bytes && bytes < kLeastBytesWithTail) return std::nullopt;

  const Grid grid{static_cast<int>(divideUp(bytes, kVectorThreads * kVectorBytes)),
                  copyReduceCount(general.shape, general.ranks)};
  const CopyReduceOp first = copyReduceOf(general.shape, general.ranks, 0);
  const CopyReduceOp step = copyReduceOf(general.shape, general.ranks, 1).plus(first, -1);
  VectorLaunch launch{
      *kernel, grid, {first, step, general.shape, general.ranks, 0, false, general.completion.failed, {}, {}}};
  launch.work.shape.bytes = bytes;
  for (int rank = 0; rank < general.ranks; ++rank) {
    const CopyReduceWork::Buffers& buffers = general.buffers[rank];
    if (!isAligned(buffers.input) || !isAligned(buffers.output) || (grid.rows > 1 && buffers.stride != bytes)) {
      return std::nullopt;
    }
    if (general.shape.overwritesSources() && buffers.input == buffers.output) return std::nullopt;
    launch.work.inputs[rank] = buffers.input;
    launch.work.outputs[rank] = buffers.output;
  }
  if (*kernel == Kernel::VectorCopy) cutIntoTiles(launch, cacheBytes);
  return launch;
}

}  // namespace tutti::gpu
