#include "comm/locality.h"

#include "base/error.h"
#include "base/log.h"
#include "comm/topology.h"
#include "gpu/driver/driver.h"
#include "gpu/lifetime/deferred_freer.h"
#include "topo/discovery.h"
#include "topo/rail.h"

namespace tutti {
namespace {

int nodeWithAllOf(const CoreSet& cores, const std::map<int, std::string>& nodeMasks) {
  for (const auto& [node, mask] : nodeMasks) {
    if ((cores & ~coresInMask(mask)).none()) return node;
  }
  return kNoNumaNode;
}

// A virtual GPU is not the card that it runs on, so it counts as having no place.
std::uint64_t gpuBusOf(const PeerInfo& own) {
  return own.onGpu && own.virtualGpu < 0 ? topo::busNumber(gpu::driver().facts(own.device).busId.data()) : 0;
}

topo::RankSite siteOf(const Layout& layout, int rank) {
  const std::map<int, std::string> nodeMasks = numaNodeMasks();
  const PeerInfo& own = layout[rank];
  topo::RankSite site{gpuBusOf(own), nodeWithAllOf(own.cores, nodeMasks)};
  for (int other = 0; other < rank; ++other) {
    if (layout.sameHost(other, rank) && nodeWithAllOf(layout[other].cores, nodeMasks) == site.numaNode) ++site.index;
  }
  // A subgroup may have one rank on each host, and the other subgroups need the other NICs.
  if (own.inSubgroup && own.launcherRank >= 0) site.index = own.launcherRank;
  return site;
}

// The settings are read afresh, since a cloud's plug-in sets NCCL_TOPO_FILE as it starts.
topo::Description describeWith(std::span<const topo::Nic> nics) {
  std::optional<topo::Description> description = readTopologyFile(Settings(), false);
  if (!description) topo::addCpus(description.emplace());
  topo::addGpus(*description);  // A file may list only NICs, and the choice depends on the GPUs that compete for them.
  topo::setPorts(*description, nics);
  return *std::move(description);
}

int chooseNic(const topo::RankSite& site, std::span<const topo::Nic> nics) try {
  return topo::portFor(topo::Machine(describeWith(nics), {.describesOnly = true}), site);
} catch (const Error& error) {  // The machine may be past the limits of a description, and can still run the job.
  log::alertOnce(text("taking the NICs in turn, since they could not be placed: {}", error.what()));
  return static_cast<int>(site.index % nics.size());
}

// Through a CPU's root complex, GPUDirect is often slower than staging. Where the distance is unknown, only a level
// that turns it off altogether applies.
bool isNearGpu(const PeerInfo& own, const topo::Nic* nic) {
  topo::Assumptions assumptions{.describesOnly = true};
  topo::readLevels(Settings(), assumptions);
  if (assumptions.gdrLevel == topo::Distance::Loc) return false;
  if (nic == nullptr) return true;
  topo::Nic port = *nic;
  port.gdr = true;  // That is for the trial to find out.
  const topo::Machine machine(describeWith({&port, 1}), assumptions);
  return topo::allowsGpuDirect(machine, {.gpuBus = gpuBusOf(own)}).value_or(true);
}

// Freeing waits for the whole device, so that is left to the deferred freer. A whole block shares no page with the
// program's memory, which a NIC that misbehaves could otherwise write to.
gpu::Memory allocateForTrial(std::size_t bytes) {
  gpu::Memory memory = gpu::driver().allocate(roundUp(bytes, gpu::kAllocationUnit), 0);
  gpu::DeferredFreer::get().keepWhile(memory, [] { return false; });
  return memory;
}

void copyByGpu(std::byte* to, std::span<const std::byte> from) {
  const gpu::OwnedStream stream = gpu::driver().createStream();
  gpu::driver().copy(stream.get(), to, from.data(), from.size());
  while (!gpu::driver().idle(stream.get())) yieldOrSleepBriefly();
}

// Pinned and managed memory are Private too, as is a pool's, which a graph may back with other pages at each launch.
bool isDeviceMemory(std::span<const std::byte> buffer) {
  const gpu::Allocation allocation = gpu::driver().inspect(buffer.data());
  return allocation.kind != gpu::MemoryKind::Private &&
         buffer.data() + buffer.size() <= allocation.base + allocation.bytes;
}

}  // namespace

cluster::Locality localityOf(const Layout& layout, int rank, std::uint64_t communicator) {
  cluster::Locality locality{.communicator = communicator, .onGpu = layout[rank].onGpu};
  locality.chooseNic = [&layout, rank](std::span<const topo::Nic> nics) {
    const int chosen = nics.size() == 1 ? 0 : chooseNic(siteOf(layout, rank), nics);
    log::info(log::Topic::Init, text("rank {} takes NIC {} of {}: {}", rank, chosen, nics.size(), nics[chosen].name));
    return chosen;
  };
  if (!locality.onGpu) return locality;
  locality.enterDevice = [device = layout[rank].device] { return std::make_shared<gpu::DeviceScope>(device); };
  locality.device = layout[rank].device;
  locality.isDeviceMemory = isDeviceMemory;
  locality.isNearGpu = [&own = layout[rank]](const topo::Nic* nic) { return isNearGpu(own, nic); };
  locality.allocateOnGpu = allocateForTrial;
  locality.copyByGpu = copyByGpu;
  return locality;
}

// A CPU rank's threads inherit its affinity, and its memory is not pinned.
NumaScope enterNumaNodeOf(const Layout& layout, int rank) {
  if (!layout[rank].onGpu || numaNodeMasks().size() < 2) return {kNoNumaNode, false};
  const Settings settings;
  const topo::RankSite site{.gpuBus = gpuBusOf(layout[rank])};
  topo::Description description = readTopologyFile(settings, false).value_or(topo::Description());
  topo::addGpuAt(description, site.gpuBus);
  const int node = topo::numaNodeFor(topo::Machine(description, {.describesOnly = true}), site);
  if (node != kNoNumaNode) log::info(log::Topic::Init, text("rank {} takes NUMA node {}", rank, node));
  return {node, settings.number("NCCL_IGNORE_CPU_AFFINITY") != 0};
}

}  // namespace tutti
