// Tutti beside a peer on host memory, in the same processes and on the same buffers.
#pragma once

#include "busy_loops.h"
#include "host_rank.h"

namespace tutti::cli::bench {

class AgainstPeer {
 public:
  // The peer's ways of making a call on the given areas. There may be none.
  using Peer = std::function<std::vector<Variant>(const Call&, Operands areas)>;

  // --transport tcp puts each of Tutti's ranks on a pretend host. --buffers both adds turns on ncclMemAlloc buffers.
  // --machine busy keeps a busy loop on each core.
  static Flags readFlags(std::span<char*> arguments) {
    return {arguments, {{"--transport", "memory"}, {"--buffers", "malloc"}, {"--machine", "quiet"}}};
  }

  explicit AgainstPeer(const Flags& flags)
      : plan_(flags),
        overTcp_(parseChoice("--transport", flags.text("--transport"), kTransports).value),
        shareableToo_(parseChoice("--buffers", flags.text("--buffers"), kBuffers).value),
        isBusy_(parseChoice("--machine", flags.text("--machine"), kMachines).value) {
    if (plan_.mostBytes() > std::size_t{1} << 32) throw UsageError("a size is above 4G, and MPI counts in an int");
    announceMemory(Memory::Host);
  }

  int ranks() const { return plan_.ranks; }

  void run(Member& member, const Peer& peer) const {
    if (overTcp_) {
      setenv("NCCL_HOSTID", std::to_string(member.firstRank()).c_str(), 1);
      setenv("NCCL_NET", "Socket", 1);
      setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    }
    std::optional<BusyLoops> loops;
    if (isBusy_) loops.emplace(member).start();
    HostRank rank(library_, member, plan_, plan_.mostBytes());
    const Areas shareable = shareableToo_ ? libraryAreas(library_, rank.areaBytes()) : Areas();
    for (const Call& call : plan_.calls()) {
      std::vector<Variant> variants = peer(call, rank.areas());
      if (variants.empty()) continue;
      variants.push_back(rank.tutti("Tutti", call));
      if (shareableToo_) variants.emplace_back(rank.tutti("ncclMemAlloc", call)).areas = shareable.operands();
      rank.add(variants, isBusy_ ? Batching::lasting(0.05) : Batching::onHost(call));
    }
    rank.measure();
  }

 private:
  static constexpr std::array<Named<bool>, 2> kTransports{{{"memory", false}, {"tcp", true}}};
  static constexpr std::array<Named<bool>, 2> kBuffers{{{"malloc", false}, {"both", true}}};
  static constexpr std::array<Named<bool>, 2> kMachines{{{"quiet", false}, {"busy", true}}};

  Plan plan_;
  bool overTcp_;
  bool shareableToo_;
  bool isBusy_;
  Library library_{Library::tuttiPath()};
};

}  // namespace tutti::cli::bench
