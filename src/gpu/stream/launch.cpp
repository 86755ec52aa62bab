#include "gpu/stream/launch.h"

#include <algorithm>

#include "gpu/stream/vector_kernel_choice.h"

namespace tutti::gpu {
namespace {

// How many times a grid may fill the device. Many short blocks end together, where a few long ones would leave the
// device half idle at the end.
constexpr std::size_t kMostFillings = 32;
// From this size on, the vector kernel's speed repays a launch of its own.
constexpr std::size_t kLeastVectorCopyBytes = 32 * kMiB;

}  // namespace

Grid gridFor(const RankContext& context, std::size_t bytes, int rows) {
  const std::size_t atOnce = kThreadsPerMultiprocessor / kBlockThreads * context.layout[context.rank].multiprocessors;
  const std::size_t blocks = std::min(kMostFillings * atOnce / rows, divideUp(bytes, kBlockThreads * kVectorBytes));
  return {std::max(1, static_cast<int>(blocks)), rows};
}

FailedWord fetchFailedWord(StreamWriter& writer, bool withFactors, const WorkDescriptor* descriptor) {
  const RankContext& context = writer.context;
  const ScalarBits* factors = withFactors ? context.onDevice(context.flags.factors.data()) : nullptr;
  const FetchWork work{context.fetched, context.failedWord(), factors, descriptor};
  writer.launch(Kernel::Fetch, {1}, &work);
  return &context.fetched->failed;
}

FailedWord failedWordFor(StreamWriter& writer, Grid grid, const WorkDescriptor* descriptor) {
  return grid.blocks * grid.rows == 1 ? writer.context.failedWord() : fetchFailedWord(writer, false, descriptor);
}

bool launchCopyReduce(StreamWriter& writer, const CopyReduceWork& work) {
  if (work.shape.bytes == 0 && work.completion.failed == nullptr) return false;
  const Grid grid = gridFor(writer.context, work.shape.bytes, copyReduceCount(work.shape, work.ranks));
  if (grid.rows > 1 && work.runsInOrder()) {
    CopyReduceWork one{work.shape, work.ranks, {}, work.buffers};
    one.completion.failed = work.completion.failed;
    // The next op is the first op of a communicator without the last rank.
    for (int row = 0; row < grid.rows; ++row, --one.ranks)
      writer.launch(Kernel::CopyReduce, gridFor(writer.context, one.shape.bytes, 1), &one);
    return false;
  }
  const bool completes = work.completion.failed != nullptr && grid.blocks * grid.rows == 1;
  const auto vector = completes ? std::nullopt : vectorLaunchFor(work, writer.context.cacheBytes);
  if (!vector) {
    writer.launch(Kernel::CopyReduce, grid, &work);
    return completes;
  }
  writer.launch(vector->kernel, vector->grid, &vector->work);
  const std::size_t done = vector->work.shape.bytes;
  if (done == work.shape.bytes) return false;
  CopyReduceWork tail = work;
  tail.shape.bytes -= done;
  for (CopyReduceWork::Buffers& buffers : tail.buffers) buffers.skip(done);
  return launchCopyReduce(writer, tail);
}

void launchCopies(StreamWriter& writer, std::span<const Copy> copies) {
  CopyWork work{};
  CompletionWork fetched{};
  while (!copies.empty()) {
    int rows = 0;
    std::size_t largest = 0;
    for (; !copies.empty() && rows < std::ssize(work.copies); copies = copies.subspan(1)) {
      const Copy& copy = copies[0];
      if (copy.bytes >= kLeastVectorCopyBytes) {
        if (fetched.failed == nullptr) fetched.failed = fetchFailedWord(writer);
        launchCopyReduce(writer, {{copy.bytes, Collective::Local}, 1, fetched, {{{copy.from, copy.to, 0, {}}}}});
      } else if (copy.bytes != 0) {
        work.copies[rows++] = copy;
        largest = std::max(largest, copy.bytes);
      }
    }
    if (rows == 0) return;
    const Grid grid = gridFor(writer.context, largest, rows);
    work.failed = failedWordFor(writer, grid);
    writer.launch(Kernel::Copy, grid, &work);
  }
}

void launchDescribed(StreamWriter& writer, Grid grid) {
  const RankContext& context = writer.context;
  DescribedWork work{context.onDevice(&context.ownFlags().descriptor), nullptr};
  work.failed = failedWordFor(writer, grid, work.descriptor);
  if (work.failed != context.failedWord()) work.descriptor = &context.fetched->descriptor;
  writer.launch(Kernel::Described, grid, &work);
}

void publishFactor(StreamWriter& writer, const Call& call) {
  writer.flush();
  ScalarBits& published = writer.context.flags.factors[writer.context.rank];
  driver().copy(writer.stream(), &published, call.factor.address, elementBytes(call.shape.type));
}

}  // namespace tutti::gpu
