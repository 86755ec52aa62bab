#include "doctor/network.h"

#include "base/error.h"
#include "base/waiting.h"
#include "net/address_list.h"
#include "transport/rdma_transport.h"

namespace tutti::cli::doctor {
namespace {

std::vector<std::string> allowedRdmaPorts(const Settings& settings) {
  return cluster::activeRdmaPorts(settings.value("NCCL_IB_HCA"));
}

}  // namespace

bool jobsWantUcx(const Settings& settings) {
  const Network asked = askedNetwork(settings);
  return cluster::rdmaIsForced(asked) ||
         (!cluster::rdmaIsForbidden(settings, asked) && !allowedRdmaPorts(settings).empty());
}

void keepUcxLocal(const Settings& settings) {
  if (allowedRdmaPorts(settings).empty()) setenv("UCX_NET_DEVICES", "lo", 0);
}

Findings checkInterfaces() {
  const Settings settings;
  std::vector<std::string> addresses;
  for (const net::Address& address : net::ownAddressList(settings, 0).addresses()) addresses.push_back(address.text());
  if (addresses[0].starts_with("127.") || addresses[0] == "[::1]") {
    return {{Verdict::Note, text("only loopback ({}), so jobs cannot span hosts", listed(addresses))}};
  }
  return {{Verdict::Ok, "other hosts will try " + listed(addresses)}};
}

Findings checkUcx() {
  const Settings settings;
  const Network asked = askedNetwork(settings);
  const bool forced = cluster::rdmaIsForced(asked);
  Doorbell bell{};
  if (cluster::rdmaIsForbidden(settings, asked)) {
    return {{Verdict::Note, "turned off by NCCL_IB_DISABLE or NCCL_NET; jobs use TCP"}};
  }
  const std::vector<std::string> ports = allowedRdmaPorts(settings);
  if (const auto active = cluster::activeRdmaPorts(""); ports.empty() && !active.empty()) {
    return {{Verdict::Warning, text("NCCL_IB_HCA={} fits no active RDMA port", settings.value("NCCL_IB_HCA")),
             text("Unset it, or name some of {}.", listed(active))}};
  }
  try {
    keepUcxLocal(settings);
    cluster::openRdmaTransport(settings, asked, false, bell);
  } catch (const Error& error) {
    const char* fix = "Install UCX (Debian: libucx0), and check the UCX_ variables. NCCL_NET=Socket does without it.";
    if (forced) return {{Verdict::Failure, text("NCCL_NET asks for it, but {}", error.what()), fix}};
    if (ports.empty()) return {{Verdict::Note, text("not needed with no RDMA port, and not usable: {}", error.what())}};
    return {{Verdict::Warning, text("{} is active, but jobs would use TCP: {}", ports[0], error.what()), fix}};
  }
  if (!ports.empty()) return {{Verdict::Ok, "starts; jobs across hosts use it, with " + listed(ports)}};
  return {{Verdict::Ok, forced ? "starts; NCCL_NET makes jobs use it, with no RDMA port"
                               : "starts; with no RDMA port, jobs across hosts use TCP"}};
}

}  // namespace tutti::cli::doctor
