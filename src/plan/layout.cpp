#include "plan/layout.h"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/error.h"

namespace tutti {

std::string PeerInfo::hostLabel() const { return {hostName.data(), strnlen(hostName.data(), hostName.size())}; }

Layout::Layout(std::vector<PeerInfo> peerInfos) : ownPeerInfos_(std::move(peerInfos)), peerInfos_(ownPeerInfos_) {
  analyse();
}

Layout::Layout(std::span<const PeerInfo> peerInfos) : peerInfos_(peerInfos) { analyse(); }

void Layout::findCrowding() {
  struct Machine {
    decltype(PeerInfo::cores) cores;
    std::size_t ranks = 0;
    std::map<std::uint32_t, std::size_t> ranksInGroup;
  };
  std::map<std::uint64_t, Machine> machines;
  for (const PeerInfo& peerInfo : peerInfos_) {
    Machine& machine = machines[peerInfo.machine];
    machine.cores |= peerInfo.cores;
    ++machine.ranks;
    for (const CpuQuota& quota : peerInfo.cpuQuotas) {
      if (quota.millicores != 0) ++machine.ranksInGroup[quota.group];
    }
  }
  for (const PeerInfo& peerInfo : peerInfos_) {
    const Machine& machine = machines[peerInfo.machine];
    const std::size_t cores = machine.cores.count();
    // Ranks cannot use more time than their cores have, so a quota of that much never stops them.
    const bool isOverQuota =
        std::any_of(peerInfo.cpuQuotas.begin(), peerInfo.cpuQuotas.end(), [&](const CpuQuota& quota) {
          return quota.millicores != 0 &&
                 1000 * std::min(machine.ranksInGroup.at(quota.group), cores) > quota.millicores;
        });
    const Crowding byCores = machine.ranks > cores ? Crowding::SharedCores : Crowding::None;
    crowding_.push_back(isOverQuota ? Crowding::OverQuota : byCores);
    crowded_ |= crowding_.back() != Crowding::None;
  }
}

// Virtual GPUs stand in for a cluster's, where NCCL would refuse this. The message starts as NCCL's, which users know.
void Layout::checkVirtualGpus() const {
  std::map<std::pair<std::uint64_t, int>, int> users;
  for (int rank = 0; rank < ranks(); ++rank) {
    const PeerInfo& peerInfo = peerInfos_[rank];
    if (peerInfo.virtualGpu < 0) continue;
    const int first = users.emplace(std::pair(peerInfo.host, peerInfo.virtualGpu), rank).first->second;
    if (first == rank || (peerInfo.mayShareVirtualGpu && peerInfos_[first].mayShareVirtualGpu)) continue;
    fail(Status::InvalidUsage,
         "Duplicate GPU detected: rank {} and rank {} are both on virtual GPU {}. Give each rank a device of its own, "
         "as with torch.cuda.set_device, or set NCCL_MULTI_RANK_GPU_ENABLE=1",
         first, rank, peerInfo.virtualGpu);
  }
}

void Layout::analyse() {
  std::map<std::uint64_t, int> hostNumbers;
  std::vector<int> ranksOnHost(ranks());
  std::map<GpuId, int> ranksOnGpu;
  for (const PeerInfo& peerInfo : peerInfos_) {
    if (peerInfo.onGpu) mostRanksOnOneGpu_ = std::max(mostRanksOnOneGpu_, ++ranksOnGpu[peerInfo.gpu]);
    gpuRanks_ += peerInfo.onGpu ? 1 : 0;
    hostOfRank_.push_back(hostNumbers.emplace(peerInfo.host, hostNumbers.size()).first->second);
    if (++ranksOnHost[hostOfRank_.back()] > kMaxRanksOnOneHost) {
      fail(Status::InvalidUsage, "host {} has more ranks than the limit of {}", peerInfo.hostLabel(),
           kMaxRanksOnOneHost);
    }
  }
  hosts_ = static_cast<int>(hostNumbers.size());
  checkVirtualGpus();
  findCrowding();
  oneProcess_ = ranksInProcessOf(0) == ranks();
  for (int rank = 0; rank < ranks(); ++rank) {
    if (const int count = ranksOnHost[hostOfRank_[rank]]; peerInfos_[rank].onGpu && count > kMaxGpuRanks) {
      fail(Status::InvalidUsage, "{} ranks on host {} are more than the limit of {} for a host with GPU ranks", count,
           peerInfos_[rank].hostLabel(), kMaxGpuRanks);
    }
  }
  if (!onGpu() || hosts_ > 1) return;
  if (mostRanksOnOneGpu() > kMaxRanksOnOneGpu) {
    fail(Status::InvalidUsage, "{} ranks on one GPU are more than the limit of {}", mostRanksOnOneGpu(),
         kMaxRanksOnOneGpu);
  }
}

int Layout::ranksInProcessOf(int rank) const {
  const auto isSibling = [&](const PeerInfo& peerInfo) { return peerInfo.process == peerInfos_[rank].process; };
  return static_cast<int>(std::count_if(peerInfos_.begin(), peerInfos_.end(), isSibling));
}

bool Layout::peerAccessAllowed() const {
  return std::all_of(peerInfos_.begin(), peerInfos_.end(), [](const PeerInfo& peerInfo) {
    return peerInfo.peerAccessAllowed && peerInfo.forcedPath != GpuPath::Staged;
  });
}

bool Layout::hasFarGpus() const { return std::ranges::any_of(peerInfos_, &PeerInfo::hasFarGpu); }

int Layout::signalsPerPair() const {
  int most = 0;
  for (const PeerInfo& peerInfo : peerInfos_) most = std::max(most, peerInfo.signals.count());
  return most;
}

GpuPath Layout::gpuPath() const {
  std::optional<GpuPath> forced;
  for (const PeerInfo& peerInfo : peerInfos_) forced = std::max(forced, peerInfo.forcedPath);
  const int sharing = forced ? 0 : mostRanksOnOneGpu();
  if (sharing == ranks()) return GpuPath::Shared;
  const GpuPath path = forced.value_or(sharing == 1 ? GpuPath::Peer : GpuPath::Paced);
  return path == GpuPath::Peer && !peerAccessAllowed() ? GpuPath::Staged : path;
}

int Layout::residentBlocks() const {
  // Half of the multiprocessors saturate a link between GPUs, and leave the rest for the program's own kernels.
  const int share = std::max(2, mostRanksOnOneGpu());
  int blocks = 64;
  for (const PeerInfo& peerInfo : peerInfos_)
    blocks = std::min({blocks, peerInfo.mostBlocks, peerInfo.multiprocessors / share});
  return std::max(blocks, 1);
}

PathAccount accountOfPath(const Layout& layout, bool stagesThroughHost) {
  if (layout.ranks() == 1) return {"none", "there is only one rank"};
  if (layout.hosts() > 1) {
    return {layout.onGpu() && !stagesThroughHost ? "GPU memory within hosts, the network between"
                                                 : "shared memory within hosts, the network between",
            "the ranks are on several hosts"};
  }
  if (!layout.isUniform()) return {"host shared memory", "only some ranks have a GPU"};
  if (!layout.onGpu()) return {"host shared memory", "the ranks have no GPU, and are on one host"};
  if (layout.gpuPath() == GpuPath::Shared) return {"one shared GPU", "all ranks are on the same GPU"};
  const bool paced = layout.gpuPath() == GpuPath::Paced;
  if (stagesThroughHost) {
    return {paced ? "pinned host memory, paced by the host" : "pinned host memory",
            !layout.peerAccessAllowed() ? "a setting forbids peer access"
            : layout.hasFarGpus()       ? "some GPUs are further apart than NCCL_P2P_LEVEL allows"
                                        : "some GPU cannot reach another's memory"};
  }
  const int sharing = layout.mostRanksOnOneGpu();
  const bool natural = paced ? sharing > 1 && sharing < layout.ranks() : sharing == 1;
  const char* reason =
      paced ? "there are several GPUs and some are shared" : "each rank has a GPU that reaches the others";
  return {paced ? "peer GPU memory, paced by the host" : "peer GPU memory",
          natural ? reason : "TUTTI_GPU_PATH asks for it"};
}

}  // namespace tutti
