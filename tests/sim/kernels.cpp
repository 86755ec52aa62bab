#include "kernels.h"

#include "gpu/kernels/catalogue.h"

namespace sim {
namespace {

using namespace tutti::gpu;

// Blocks that wait for peers need threads of their own. The others run in turn, and two show as much as many.
template <class Parameters>
Work bind(void (*body)(const Parameters&), Grid grid, const void* parameters, bool resident) {
  if (std::is_same_v<Parameters, VectorWork>) {
    grid.blocks *= kVectorThreads;  // None of its threads takes on another's share.
  } else if (!resident) {
    grid.blocks = std::min(grid.blocks, 2);
  }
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

template <class Parameters, void (*Body)(const Parameters&)>
struct Bound {
  static Work of(Grid grid, const void* parameters, bool resident) { return bind(Body, grid, parameters, resident); }
};

}  // namespace

Work bindKernel(Kernel kernel, Grid grid, const void* parameters) {
  const bool resident = kernel >= Kernel::ResidentCollective;
  return withKernel<Bound>(kernel, grid, parameters, resident);
}

}  // namespace sim
