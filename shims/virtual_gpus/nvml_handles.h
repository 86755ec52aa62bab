// NVML handles for virtual GPUs.
//
// NVML has hundreds of functions that take a handle, and one handle for each real GPU. A virtual GPU's handle is an
// address in this library, which no other argument can equal. So one kind of wrapper serves every function: it replaces
// any such argument by the real handle. dlsym hands out a wrapper for any function. A program that is linked to NVML
// finds those that hooks/nvml_forwarding_hooks.cpp exports.
#pragma once

#include <optional>

namespace tutti::runtime {

inline constexpr int kInvalidArgument = 2;

// These give NVML's result codes. A GPU is given by its index in the job.
int countGpus(unsigned* count);
int getRealHandleOfGpu(unsigned gpu, void** handle);
int getHandleOfGpu(unsigned gpu, void** handle);

// A real handle stands for the first virtual GPU on its card. Nothing if there is none.
std::optional<int> gpuOfHandle(void* handle);
// It keeps anything but a virtual handle as it is.
void* realHandleOf(void* handle);
void* wrapForVirtualHandles(void* function);

}  // namespace tutti::runtime
