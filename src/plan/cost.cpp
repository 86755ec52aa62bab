#include "plan/cost.h"

#include <algorithm>
#include <set>

#include "base/arithmetic.h"
#include "plan/tree_plan.h"

namespace tutti {
namespace {

constexpr Medium kSharedMemory{0.5, 8e3};
constexpr double kMessageMicroseconds = 2;

// The CPU and shared-GPU figures are measured; those between GPUs are nominal for NVLink and PCIe.
Medium mediumOf(const Layout& layout) {
  const double ranks = layout.ranks();
  if (!layout.onGpu()) return layout.crowded() ? Medium{ranks, 40e3 / ranks} : Medium{0.15 * ranks, 20e3};
  switch (layout.gpuPath()) {
    case GpuPath::Shared:
      return {(layout.oneProcess() ? 4 : 9) * ranks, 3000e3 / ranks};
    case GpuPath::Peer:
      return kPeerGpus;
    case GpuPath::Staged:
      return kStagedGpus;
    case GpuPath::Paced:
      break;
  }
  return {100, 100e3};
}

double onOneHost(const Shape& shape, int ranks, const Medium& medium) {
  const Extent busiest = extentOf(shape, shape.peer, ranks);
  // The last rank of a prefix reduction reads every input.
  const int blocks = shape.is<Family::Prefix>() ? ranks + 1 : busiest.inputBlocks + busiest.outputBlocks;
  const double bytes = static_cast<double>(shape.bytes) * blocks;
  return medium.microseconds + bytes / medium.bytesPerMicrosecond;
}

// The first pass takes every round in turn. Each later one costs what the busier of the two media needs for it.
Estimate acrossHosts(const Shape& shape, std::span<const int> hostOfRank, const Medium& within, const Medium& between) {
  const HostTree tree(hostOfRank);
  const Chunking chunking(tree, false);
  const std::size_t chunk = std::min<std::size_t>(shape.bytes, chunking.chunkBytes(shape));
  const int rank = shape.isTransfer() ? (shape.peer + 1) % tree.ranks() : shape.peer;
  const TreePlan treePlan = treePlanFor(shape, chunk, rank, tree, chunking);
  const int sharers = shape.isTransfer() ? 1 : tree.mostChildren(0);
  std::set<int> connected;
  double latency = 0;
  std::array<std::array<double, 2>, 2> busy{};  // By whether it crosses the network, then by direction.
  for (const Round& round : treePlan.rounds) {
    double slowest = 0;
    for (const bool sends : {false, true}) {
      for (const SendRecv& sendRecv : sends ? round.sends : round.receives) {
        const bool crosses = hostOfRank[sendRecv.peer] != hostOfRank[rank];
        const auto bytes = static_cast<double>(sendRecv.bytes);
        busy.at(crosses).at(sends) += crosses ? kMessageMicroseconds + bytes * sharers / between.bytesPerMicrosecond
                                              : bytes / within.bytesPerMicrosecond;
        slowest = std::max(slowest, (crosses ? between : within).microseconds);
        if (crosses) connected.insert(sendRecv.peer);
      }
    }
    latency += slowest;
  }
  if (shape.is<Family::Prefix>()) latency = (tree.ranks() - 1) * std::max(latency, between.microseconds);
  const auto [least, most] = std::minmax({std::max(busy[0][0], busy[0][1]), std::max(busy[1][0], busy[1][1])});
  const double passes = chunk == 0 ? 1 : static_cast<double>(shape.bytes) / static_cast<double>(chunk);
  const std::size_t passesUnderWay = std::min(treePlan.rounds.size() + 1, static_cast<std::size_t>(passes));
  return {latency + least + passes * most, algorithmFor(shape, tree), static_cast<int>(treePlan.rounds.size()),
          static_cast<int>(connected.size()), passesUnderWay * treePlan.scratchBytes};
}

}  // namespace

Estimate estimate(const Shape& shape, const Cluster& cluster) {
  if (cluster.hosts == 1) return {onOneHost(shape, cluster.ranksPerHost, cluster.within), "all pairs"};
  std::vector<int> hostOfRank;
  for (int host = 0; host < cluster.hosts; ++host) hostOfRank.insert(hostOfRank.end(), cluster.ranksPerHost, host);
  return acrossHosts(shape, hostOfRank, cluster.within, cluster.between);
}

double estimateMicroseconds(const Shape& shape, const Layout& layout) {
  if (layout.isUniform()) return onOneHost(shape, layout.ranks(), mediumOf(layout));
  return acrossHosts(shape, layout.hostOfRank(), kSharedMemory, kNominalNetwork).microseconds;
}

}  // namespace tutti
