// Launches the kernels that never wait: copies, reductions, and work that the proxy describes.
//
// After a failure, waits are released and the kernels behind them run, when peers may have reused their buffers. So a
// kernel that follows a wait first reads the failed word. That is in host memory, which is slow for many blocks to
// read, so a larger grid gets a copy in the FetchedWords from a Fetch kernel just before it.
#pragma once

#include "gpu/stream/stream_writer.h"

namespace tutti::gpu {

// The grid for `rows` rows that move `bytes` each.
Grid gridFor(const RankContext& context, std::size_t bytes, int rows);

// Launches the Fetch kernel, and gives the copy.
FailedWord fetchFailedWord(StreamWriter& writer, bool withFactors = false, const WorkDescriptor* descriptor = nullptr);
// The same, unless the grid has one block.
FailedWord failedWordFor(StreamWriter& writer, Grid grid, const WorkDescriptor* descriptor = nullptr);

// Gives whether its last kernel also carries out `work.completion`, which only a grid of one block can.
bool launchCopyReduce(StreamWriter& writer, const CopyReduceWork& work);
void launchCopies(StreamWriter& writer, std::span<const Copy> copies);
// Runs whatever the rank's WorkDescriptor holds by then.
void launchDescribed(StreamWriter& writer, Grid grid);
// Copies a PreMulSum factor from device memory to the flags, where the CPU and other processes can read it.
void publishFactor(StreamWriter& writer, const Call& call);

}  // namespace tutti::gpu
