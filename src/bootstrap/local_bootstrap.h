// The entry to the bootstrap. The ranks of a host find each other (local_protocol.h), and the hosts find each other
// (client.h). Once all ranks have joined, those of each host share one piece of memory that lists them all.
#pragma once

#include <functional>

#include "bootstrap/host_leader.h"
#include "bootstrap/init_args.h"
#include "state/rank_control.h"

namespace tutti {

struct BootstrapResult {
  RankControl control;
  std::optional<HostLeader> hostLeader{};  // For one rank of each host, if there are several.
};

using SizeForExecutors = std::function<std::size_t(const Layout&, int rank)>;

// If `locate` throws, this rank still joins, so that the others fail with its reason instead of waiting.
BootstrapResult bootstrap(const InitArgs& initArgs, const std::function<PeerInfo()>& locate,
                          const SizeForExecutors& executorBytes);

}  // namespace tutti
