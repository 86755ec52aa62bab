#include "topo/rail.h"

#include <algorithm>

namespace tutti::topo {
namespace {

std::optional<int> gpuOf(const Machine& machine, const RankSite& site) {
  for (int gpu = 0; gpu < machine.gpus() && site.gpuBus != 0; ++gpu) {
    if (machine.gpu(gpu).bus == site.gpuBus) return gpu;
  }
  return std::nullopt;
}

int numaNodeOf(const Machine& machine, const Part& device) {
  return machine.parts()[machine.cpuOf(device.parent)].number;
}

}  // namespace

int portFor(const Machine& machine, const RankSite& site) {
  if (machine.ports() == 0) return -1;
  if (const std::optional<int> gpu = gpuOf(machine, site)) return machine.port(machine.portOf(*gpu)).number;
  const auto merit = [&](int index) {
    const Part& port = machine.port(index);
    return std::pair(port.bandwidth, site.numaNode != kNoNumaNode && numaNodeOf(machine, port) == site.numaNode);
  };
  std::vector<int> best;
  for (int port = 0; port < machine.ports(); ++port) {
    if (!best.empty() && merit(port) > merit(best[0])) best.clear();
    if (best.empty() || merit(port) == merit(best[0])) best.push_back(port);
  }
  return machine.port(best[site.index % best.size()]).number;
}

std::optional<bool> allowsGpuDirect(const Machine& machine, const RankSite& site) {
  const std::optional<int> gpu = gpuOf(machine, site);
  return gpu && machine.ports() != 0 ? std::optional(machine.gdr(*gpu, 0, false)) : std::nullopt;
}

int numaNodeFor(const Machine& machine, const RankSite& site) {
  const std::optional<int> gpu = gpuOf(machine, site);
  return gpu ? numaNodeOf(machine, machine.gpu(*gpu)) : site.numaNode;
}

}  // namespace tutti::topo
