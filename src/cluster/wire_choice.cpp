#include <filesystem>
#include <fstream>

#include "base/log.h"
#include "base/system.h"
#include "cluster/fabric_wire.h"

namespace tutti::cluster {

// Left to itself, UCX listens on every interface for as long as the process lives, and sends by any of them.
std::string devicesForUcx(std::vector<std::string> rdmaPorts, const Settings& settings) {
  if (std::getenv("UCX_NET_DEVICES") != nullptr) return {};
  const char* transports = std::getenv("UCX_TLS");
  const bool needsTcp = rdmaPorts.empty() || (transports != nullptr && net::passesFilter("tcp", transports));
  std::vector<std::string> names = std::move(rdmaPorts);
  if (needsTcp) {
    for (std::string& interface : net::ownInterfaces(settings)) names.push_back(std::move(interface));
  }
  std::string devices;
  for (const std::string& name : names) devices += text("{}{}", devices.empty() ? "" : ",", name);
  return devices;
}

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

bool fabricIsForced(const Settings& settings) {
  const std::string wire = settings.value("NCCL_NET");
  return equalIgnoringCase(wire, "UCX") || equalIgnoringCase(wire, "IB");
}

bool fabricIsForbidden(const Settings& settings) {
  return settings.number("NCCL_IB_DISABLE") != 0 || equalIgnoringCase(settings.value("NCCL_NET"), "Socket");
}

std::unique_ptr<FabricWire> chooseFabricWire(const Settings& settings, bool onGpu, Doorbell& bell) {
  const bool forced = fabricIsForced(settings);
  const bool forbidden = fabricIsForbidden(settings);
  if (forced && forbidden) {
    fail(Status::InvalidUsage, "NCCL_NET={} asks for what NCCL_IB_DISABLE=1 forbids", settings.value("NCCL_NET"));
  }
  if (forbidden) return nullptr;
  const std::vector<std::string> ports = activeRdmaPorts(settings.value("NCCL_IB_HCA"));
  const bool takesGpuMemory = onGpu && settings.number("TUTTI_GPU_DIRECT") != 0;
  const auto open = [&] { return openUcx({devicesForUcx(ports, settings), takesGpuMemory}, bell); };
  if (forced) return open();
  try {
    return ports.empty() ? nullptr : open();
  } catch (const Error& error) {
    log::alert(text("{} is active, but the traffic goes over TCP: {}", ports[0], error.what()));
    return nullptr;
  }
}

}  // namespace tutti::cluster
