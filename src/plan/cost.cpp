#include "plan/cost.h"

namespace tutti {
namespace {

struct Medium {
  double microseconds;
  double bytesPerMicrosecond;
};

// The host and shared-GPU figures are measured; those between GPUs are nominal for NVLink and PCIe.
Medium mediumOf(const Layout& layout) {
  const double ranks = layout.ranks();
  if (!layout.onGpu()) return layout.crowded() ? Medium{ranks, 40e3 / ranks} : Medium{0.15 * ranks, 20e3};
  switch (layout.gpuPath()) {
    case GpuPath::Shared:
      return {(layout.oneProcess() ? 4 : 9) * ranks, 3000e3 / ranks};
    case GpuPath::Peer:
      return {10, 400e3};
    case GpuPath::Staged:
      return {20, 40e3};
    default:
      return {100, 100e3};
  }
}

}  // namespace

double estimateMicroseconds(const Shape& shape, const Layout& layout) {
  const Medium medium = mediumOf(layout);
  const Extent atRoot = extentOf(shape, shape.peer, layout.ranks());
  const double bytes = static_cast<double>(shape.bytes) * (atRoot.inputBlocks + atRoot.outputBlocks);
  return medium.microseconds + bytes / medium.bytesPerMicrosecond;
}

}  // namespace tutti
