#include "gpu/kernels/direct.h"
#include "gpu/kernels/kernels.h"
#include "gpu/kernels/resident.h"

namespace tutti::gpu {
namespace {

template <class Work, void (*Body)(const Work&)>
__global__ void __launch_bounds__(kBlockThreads, kBlocksPerMultiprocessor) run(const __grid_constant__ Work work) {
  Body(work);
}

}  // namespace

const void* entryPointOf(Kernel kernel) {
  switch (kernel) {
    case Kernel::Fetch:
      return reinterpret_cast<const void*>(run<FetchWork, device::fetch>);
    case Kernel::Fill:
      return reinterpret_cast<const void*>(run<FillWork, device::fill>);
    case Kernel::Answer:
      return reinterpret_cast<const void*>(run<AnswerWork, device::answer>);
    case Kernel::Serve:
      return reinterpret_cast<const void*>(run<ServeWork, device::serve>);
    case Kernel::Copy:
      return reinterpret_cast<const void*>(run<CopyWork, device::copy>);
    case Kernel::Ordered:
      return reinterpret_cast<const void*>(run<OrderedWork, device::followOrder>);
    case Kernel::ResidentCollective:
      return reinterpret_cast<const void*>(run<ResidentCollectiveWork, device::runCollective>);
    case Kernel::ResidentTransfers:
      return reinterpret_cast<const void*>(run<ResidentTransfersWork, device::runTransfers>);
  }
  return nullptr;
}

}  // namespace tutti::gpu
