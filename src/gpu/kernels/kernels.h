#pragma once

namespace tutti::gpu {

enum class Kernel { Fetch, Fill, Serve, Copy, Ordered, ResidentCollective, ResidentTransfers };
inline constexpr int kKernelCount = 7;

// The kernel as the GPU runtime knows it.
const void* entryPointOf(Kernel kernel);

}  // namespace tutti::gpu
