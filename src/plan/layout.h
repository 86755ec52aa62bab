// Where the ranks are. Every rank holds the same Layout, so what is chosen from it is chosen alike by all.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/os/cpu_limits.h"

namespace tutti {

inline constexpr int kMaxRanks = 16384;
inline constexpr int kMaxRanksOnOneHost = 1024;
inline constexpr int kMaxGpuRanks = 64;
inline constexpr int kMaxRanksOnOneGpu = 32;
inline constexpr int kMaxSignalsPerPair = 1024;

// Each path asks less of the hardware than the one before it, so the last that any rank asks for wins.
// If ranks force different paths, the later one in this list wins.
enum class GpuPath : std::uint8_t {
  Shared,  // One GPU: the last rank to call runs one kernel for all.
  Peer,    // A GPU each: resident kernels exchange through each other's memory.
  Staged,  // The same through pinned host memory.
  Paced,   // Any mixture: a proxy thread lets each kernel run once its data is there.
};

using GpuId = std::array<std::uint8_t, 16>;

// The signals of one-sided calls from one rank to another: ncclConfig_t's numRmaCtx and numRmaSig.
struct SignalSpace {
  int count() const { return contexts * perContext; }
  bool operator==(const SignalSpace&) const = default;

  std::int32_t contexts = 1;
  std::int32_t perContext = 1;
};

struct PeerInfo {
  std::string hostLabel() const;
  // The number by which its user knows its GPU.
  int gpuLabel() const { return virtualGpu >= 0 ? virtualGpu : device; }

  std::uint64_t host = 0;     // Equal for ranks that can share memory.
  std::uint64_t machine = 0;  // Equal for ranks that share cores, as containers do.
  std::array<char, 64> hostName{};
  std::uint64_t process = 0;
  std::uint64_t pidNamespace = 0;
  std::uint64_t nonce = 0;  // Random. Rank 0's gives the communicator an identity that no other has.
  std::int32_t pid = 0;
  std::int32_t launcherRank = -1;  // What a launcher such as torchrun calls its process, if one started it.
  bool inSubgroup = false;         // The communicator is not the job's whole world, or numbers it differently.
  std::int32_t device = 0;         // As that process numbers it.
  std::int32_t virtualGpu = -1;    // Its index on the host, under `tutti run --gpus`.
  std::uint8_t pretendHost = 0;    // Under `tutti run --hosts`.
  bool mayShareVirtualGpu = false;
  bool onGpu = false;
  bool peerAccessAllowed = true;
  bool windowsAllowed = true;
  std::optional<GpuPath> forcedPath{};
  std::int32_t multiprocessors = 0;
  std::int32_t mostBlocks = 0;
  GpuId gpu{};
  std::bitset<1024> cores;
  CpuQuotas cpuQuotas{};
  SignalSpace signals{};
  // Another rank's GPU on its host is beyond NCCL_P2P_LEVEL. Only the ranks of that host are told.
  bool hasFarGpu = false;
};

class Layout {
 public:
  // Fails if the ranks cannot form a communicator.
  explicit Layout(std::vector<PeerInfo> peerInfos);
  // The same, but the array must outlive it. In a large job the ranks of a host then share one copy.
  explicit Layout(std::span<const PeerInfo> peerInfos);
  Layout(const Layout&) = delete;
  Layout& operator=(const Layout&) = delete;

  int ranks() const { return static_cast<int>(peerInfos_.size()); }
  const PeerInfo& operator[](int rank) const { return peerInfos_[rank]; }

  int hosts() const { return hosts_; }
  // Hosts are numbered in the order of their lowest ranks.
  std::span<const int> hostOfRank() const { return hostOfRank_; }
  bool sameHost(int rank, int other) const { return hostOfRank_[rank] == hostOfRank_[other]; }
  bool anyOnGpu() const { return gpuRanks_ > 0; }
  int mostRanksOnOneGpu() const { return mostRanksOnOneGpu_; }
  // One host, and one kind of device. What follows about GPUs is only for such a layout.
  bool isUniform() const { return hosts_ == 1 && (onGpu() || !anyOnGpu()); }

  bool onGpu() const { return gpuRanks_ == ranks(); }
  // Whether any rank lacks a core of its own. Algorithms may depend on this, since it is the same for all ranks.
  bool crowded() const { return crowded_; }
  // This differs between ranks, so it may only decide how one waits.
  Crowding crowdingOf(int rank) const { return crowding_[rank]; }
  bool sameProcess(int rank, int other) const { return peerInfos_[rank].process == peerInfos_[other].process; }
  bool oneProcess() const { return oneProcess_; }
  int ranksInProcessOf(int rank) const;

  GpuPath gpuPath() const;
  bool peerAccessAllowed() const;
  bool hasFarGpus() const;
  int signalsPerPair() const;
  // The thread blocks that a rank may use if the kernels of all ranks are to be resident together.
  int residentBlocks() const;

 private:
  void analyse();
  void findCrowding();
  void checkVirtualGpus() const;

  std::vector<PeerInfo> ownPeerInfos_;
  std::span<const PeerInfo> peerInfos_;
  std::vector<int> hostOfRank_;
  std::vector<Crowding> crowding_;
  int hosts_ = 0;
  int gpuRanks_ = 0;
  int mostRanksOnOneGpu_ = 0;
  bool crowded_ = false;
  bool oneProcess_ = false;
};

// For logs: the path that a communicator takes, and why.
struct PathAccount {
  const char* name;
  const char* reason;
};

// `stagesThroughHost` is what the ranks found when they tried to reach each other's GPUs.
PathAccount accountOfPath(const Layout& layout, bool stagesThroughHost);

}  // namespace tutti
