#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <mutex>

#include "base/log.h"
#include "base/os/system.h"
#include "transport/rdma_transport.h"

namespace tutti::cluster {
namespace {

// Left to itself, UCX listens on every interface for as long as the process lives, and sends by any of them. So it gets
// only the RDMA ports in `names`, and Tutti's own interfaces if it needs TCP.
std::string devicesForUcx(std::vector<std::string> names, const Settings& settings) {
  if (std::getenv("UCX_NET_DEVICES") != nullptr) return {};
  const char* transports = std::getenv("UCX_TLS");
  if (names.empty() || (transports != nullptr && net::passesFilter("tcp", transports))) {
    for (std::string& interface : net::ownInterfaces(settings)) names.push_back(std::move(interface));
  }
  std::string devices;
  for (const std::string& name : names) devices += text("{}{}", devices.empty() ? "" : ",", name);
  return devices;
}

// Most containers see the host's adapters in /sys, but have none of the device files that open them.
bool canOpen(std::string_view port) {
  return std::ranges::any_of(entriesOf("/sys/class/infiniband_verbs"), [&](const std::filesystem::path& entry) {
    std::string adapter;
    std::getline(std::ifstream(entry / "ibdev"), adapter);
    return port.starts_with(adapter + ":") &&
           FileDescriptor(open(("/dev/infiniband" / entry.filename()).c_str(), O_RDWR | O_CLOEXEC));
  });
}

}  // namespace

std::vector<std::string> activeRdmaPorts(std::string_view filter) {
  namespace fs = std::filesystem;
  std::vector<std::string> names;
  for (const fs::path adapter : entriesOf("/sys/class/infiniband")) {
    for (const fs::path port : entriesOf(adapter / "ports")) {
      std::string state;
      std::getline(std::ifstream(port / "state"), state);
      const std::string name = adapter.filename();
      const std::string withPort = text("{}:{}", name, port.filename().string());
      const bool byName = net::passesFilter(name, filter);
      const bool byPort = net::passesFilter(withPort, filter);
      const bool wanted = filter.empty() || (filter.starts_with('^') ? byName && byPort : byName || byPort);
      if (wanted && state.ends_with(" ACTIVE")) names.push_back(withPort);
    }
  }
  return names;
}

bool rdmaIsForbidden(const Settings& settings, Network asked) {
  const bool isDisabled = settings.number("NCCL_IB_DISABLE") != 0;
  if (isDisabled && rdmaIsForced(asked)) {
    fail(Status::InvalidUsage, "the network {} is asked for, which NCCL_IB_DISABLE=1 forbids",
         asked == Network::Ib ? "IB" : "UCX");
  }
  return isDisabled || asked == Network::Socket;
}

std::unique_ptr<RdmaTransport> openRdmaTransport(const Settings& settings, Network asked, bool onGpu, Doorbell& bell) {
  const std::vector<std::string> ports = activeRdmaPorts(settings.value("NCCL_IB_HCA"));
  if (asked == Network::Ib && ports.empty()) {
    fail(Status::InvalidUsage, "the network IB is asked for (NCCL_NET or config.netName), but no RDMA port is active{}",
         settings.value("NCCL_IB_HCA").empty() ? "" : " that NCCL_IB_HCA allows");
  }
  // With UCX by name, its own variables may have chosen other devices.
  if (asked != Network::Ucx && !ports.empty() && std::ranges::none_of(ports, canOpen)) {
    fail(Status::SystemError, "the RDMA port {} cannot be opened; a container needs the devices in /dev/infiniband",
         ports[0]);
  }
  const bool takesGpuMemory = onGpu && settings.number("TUTTI_GPU_DIRECT") != 0;
  return openUcx({devicesForUcx(ports, settings), takesGpuMemory, net::LinkTimeout::from(settings)}, bell);
}

// A rank that falls back does not offer RDMA in its ConnectHandle, so its peers use TCP with it too.
std::unique_ptr<RdmaTransport> chooseRdmaTransport(const Settings& settings, Network asked, bool onGpu,
                                                   Doorbell& bell) {
  if (rdmaIsForbidden(settings, asked)) return nullptr;
  if (rdmaIsForced(asked)) return openRdmaTransport(settings, asked, onGpu, bell);
  const std::vector<std::string> ports = activeRdmaPorts(settings.value("NCCL_IB_HCA"));
  try {
    return ports.empty() ? nullptr : openRdmaTransport(settings, asked, onGpu, bell);
  } catch (const Error& error) {
    static std::once_flag once;
    std::call_once(once, log::alert, text("{} is active, but the traffic goes over TCP: {}", ports[0], error.what()));
    return nullptr;
  }
}

}  // namespace tutti::cluster
