// The rings and trees that NCCL or RCCL would lay over a cluster of like machines.
#pragma once

#include <vector>

#include "topo/machine.h"

namespace tutti::topo {

// A ring's path through one host.
struct HostRing {
  std::vector<int> gpus;
  int portIn = -1;
  int portOut = -1;
};

struct Search {
  std::vector<HostRing> hostRings;
  double speed = 0;  // Of each, in GB/s.
  Distance within = Distance::Loc;
  Distance toNetwork = Distance::Loc;
  bool crossesNics = false;  // A ring may leave a host by another port than it came in by.
  int bottleneck = -1;       // The hop with the least to spare.

  double bandwidth() const { return speed * static_cast<double>(hostRings.size()); }
};

// As many rings as the hops can carry, at one of the speeds that NCCL tries. The machine must have a GPU, and for
// `networked` a port.
Search searchRings(const Machine& machine, bool networked);

struct Channel {
  std::vector<int> ring;     // The ranks in order.
  std::vector<int> parents;  // Of each rank in the tree; -1 for the root.
  int portIn;                // Of the ring, and the tree's port both ways.
  int portOut;
};

// Each HostRing gives two channels, which share a ring and have the two halves of a double binary tree over the hosts.
std::vector<Channel> layChannels(const Machine& machine, const Search& search, int hosts);

}  // namespace tutti::topo
