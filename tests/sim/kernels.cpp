#include "kernels.h"

#include "gpu/kernels/direct.h"
#include "gpu/kernels/resident.h"

namespace sim {
namespace {

using namespace tutti::gpu;

// Blocks that wait for peers need threads of their own. The others run in turn, and two show as much as many.
template <class Parameters>
Work bind(void (*body)(const Parameters&), Grid grid, const void* parameters, bool resident) {
  if (!resident) grid.blocks = std::min(grid.blocks, 2);
  return [=, copy = *static_cast<const Parameters*>(parameters)] {
    std::vector<std::jthread> threads;
    for (int index = grid.blocks * grid.rows; index-- > 0;) {
      const auto run = [&, index] {
        device::position = {index % grid.blocks, grid.blocks, index / grid.blocks, grid.rows};
        body(copy);
      };
      if (resident && index > 0) {
        threads.emplace_back(run);
      } else {
        run();
      }
    }
  };
}

}  // namespace

Work bindKernel(Kernel kernel, Grid grid, const void* parameters) {
  switch (kernel) {
    case Kernel::Fetch:
      return bind(device::fetch, grid, parameters, false);
    case Kernel::Fill:
      return bind(device::fill, grid, parameters, false);
    case Kernel::Answer:
      return bind(device::answer, grid, parameters, false);
    case Kernel::Serve:
      return bind(device::serve, grid, parameters, false);
    case Kernel::Copy:
      return bind(device::copy, grid, parameters, false);
    case Kernel::Ordered:
      return bind(device::followOrder, grid, parameters, false);
    case Kernel::ResidentCollective:
      return bind(device::runCollective, grid, parameters, true);
    default:
      return bind(device::runTransfers, grid, parameters, true);
  }
}

}  // namespace sim
