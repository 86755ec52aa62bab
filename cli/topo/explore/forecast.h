// How long a collective would take on a cluster of like machines, with NCCL's algorithms and with Tutti's.
#pragma once

#include <string>

#include "plan/call.h"
#include "topo/explore/channels.h"

namespace tutti::topo {

struct Forecast {
  double microseconds;
  std::string algorithm;
};

struct Cluster {
  const Machine& machine;
  const Search& rings;
  int hosts;
};

// `bytes` is the size of the larger buffer, as nccl-tests counts it.
Forecast forecastNccl(const Cluster& cluster, Collective collective, std::uint64_t bytes);
Forecast forecastTutti(const Cluster& cluster, Collective collective, std::uint64_t bytes);

}  // namespace tutti::topo
