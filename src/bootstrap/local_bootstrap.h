// How the ranks of a host find each other. The first to come listens on a socket that the id names. Once all ranks have
// come, here or on other hosts, it hands those here one piece of shared memory, and the sockets close.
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

// If `locate` throws, this rank still shows up, so that the others fail with its reason instead of waiting.
BootstrapResult bootstrap(const InitArgs& initArgs, const std::function<PeerInfo()>& locate,
                          const SizeForExecutors& executorBytes);

}  // namespace tutti
