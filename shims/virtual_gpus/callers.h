// Tells CUDA's own libraries from the program, by the address that a hook returns to.
//
// A CUDA runtime refuses to start if the UUIDs and PCI addresses that it reads are not the driver's own, and knows only
// the ordinals that it was told of. cuBLAS, cuDNN and libtutti each hold one. NVML calls its own exported functions,
// and reads the handles that it gets. So all of these must be told of real GPUs.
#pragma once

namespace tutti::runtime {

// A runtime fetches the driver's private tables before it asks about any device. That marks the library that holds it.
void noteRuntimeAt(const void* caller);

// Whether the caller holds a runtime, or is one of NVIDIA's libraries, whose runtime may have yet to start.
bool isCudaLibrary(const void* caller);

bool isNvml(const void* caller);

}  // namespace tutti::runtime
