#include "gpu/kernels/catalogue.h"

namespace tutti::gpu {
namespace {

template <class Work>
constexpr int kThreads = std::is_same_v<Work, VectorWork> ? kVectorThreads : kBlockThreads;

template <class Work, void (*Body)(const Work&)>
__global__ void TUTTI_LAUNCH_BOUNDS(kThreads<Work>, kThreadsPerMultiprocessor / kThreads<Work>)
    run(TUTTI_PARAMETER(Work, work)) {
  Body(TUTTI_READ_PARAMETER(Work, work));
}

template <class Work, void (*Body)(const Work&)>
struct EntryPoint {
  static const void* of() { return reinterpret_cast<const void*>(run<Work, Body>); }
};

template <class Work, void (*)(const Work&)>
struct Threads {
  static int of() { return kThreads<Work>; }
};

}  // namespace

const void* entryPointOf(Kernel kernel) { return withKernel<EntryPoint>(kernel); }
int threadsOf(Kernel kernel) { return withKernel<Threads>(kernel); }

}  // namespace tutti::gpu
