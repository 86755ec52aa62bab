#include <fcntl.h>

#include <algorithm>
#include <filesystem>

#include "base/log.h"
#include "base/os/system.h"
#include "transport/gpu_direct_trial.h"
#include "transport/net_plugin.h"
#include "transport/rdma_transport.h"

namespace tutti::cluster {
namespace {

// Left to itself, UCX listens on every interface for as long as the process lives, and sends by any of them. So it gets
// only the rank's RDMA port, if it has one, and Tutti's own interfaces if it needs TCP.
std::string devicesForUcx(std::string devices, const Settings& settings) {
  const char* transports = std::getenv("UCX_TLS");
  if (devices.empty() || (transports != nullptr && net::passesFilter("tcp", transports))) {
    for (const std::string& name : net::ownInterfaces(settings))
      devices += text("{}{}", devices.empty() ? "" : ",", name);
  }
  return devices;
}

// Most containers see the host's adapters in /sys, but have none of the device files that open them.
bool canOpen(const topo::Nic& port) {
  return std::ranges::any_of(entriesOf("/sys/class/infiniband_verbs"), [&](const std::filesystem::path& entry) {
    return firstLineOf(entry / "ibdev") == port.name &&
           FileDescriptor(open(("/dev/infiniband" / entry.filename()).c_str(), O_RDWR | O_CLOEXEC));
  });
}

std::unique_ptr<RdmaTransport> openNamedPlugin(const RdmaRequest& request) {
  std::vector<std::string> problems;
  if (auto transport = openFirstPlugin(request, problems)) return transport;
  std::string why;
  for (const std::string& problem : problems) why += text("{}{}", why.empty() ? "" : "; ", problem);
  fail(Status::InvalidUsage, "{} names neither Socket, UCX nor IB, and no net plug-in that starts: {}",
       request.network.request, why.empty() ? "none was found (see NCCL_NET_PLUGIN and LD_LIBRARY_PATH)" : why);
}

std::unique_ptr<RdmaTransport> openUcxIfUsable(const RdmaRequest& request) {
  const std::string filter = request.settings.value("NCCL_IB_HCA");
  const std::vector<topo::Nic> active = topo::activeRdmaPorts("");
  const auto allowed =
      std::ranges::find_if(active, [&](const topo::Nic& port) { return passesHcaFilter(port, filter); });
  if (active.empty()) return nullptr;
  try {
    if (allowed == active.end()) fail(Status::InvalidUsage, "NCCL_IB_HCA={} allows no active port", filter);
    return openUcx(request);
  } catch (const Error& error) {
    const topo::Nic& port = allowed != active.end() ? *allowed : active[0];
    log::alertOnce(text("{} is active, but the traffic goes over TCP: {}", port.nameWithPort(), error.what()));
    return nullptr;
  }
}

}  // namespace

GpuDirect gpuDirectOf(const RdmaRequest& request) {
  return request.locality.onGpu ? static_cast<GpuDirect>(request.settings.number("TUTTI_GPU_DIRECT")) : GpuDirect::Off;
}

std::unique_ptr<RdmaTransport> openFirstPlugin(const RdmaRequest& request, std::vector<std::string>& problems) {
  const Network& asked = request.network;
  const PluginChoice choice{asked.trafficClass, gpuDirectOf(request), net::LinkTimeout::from(request.settings)};
  for (const std::string& candidate : NetPlugin::candidates(request.settings)) {
    try {
      NetPlugin* plugin = NetPlugin::load(candidate);
      if (plugin == nullptr) continue;
      if (asked.kind != Network::Plugin || equalIgnoringCase(plugin->name(), asked.name))
        return openPlugin(*plugin, choice, request.locality, request.bell);
      problems.push_back(text("{} is named {}", candidate, plugin->name()));
    } catch (const Error& error) {
      problems.emplace_back(error.what());
    }
  }
  return nullptr;
}

bool ucxIsForbidden(const Settings& settings, const Network& asked) {
  const bool isDisabled = settings.number("NCCL_IB_DISABLE") != 0;
  if (asked.kind != Network::Ucx && asked.kind != Network::Ib) return isDisabled || asked.kind != Network::Any;
  if (isDisabled)
    fail(Status::InvalidUsage, "the network {} is asked for, which NCCL_IB_DISABLE=1 forbids", asked.name);
  return false;
}

std::unique_ptr<RdmaTransport> openUcx(const RdmaRequest& request) {
  const Settings& settings = request.settings;
  const Network& asked = request.network;
  std::vector<topo::Nic> ports = topo::activeRdmaPorts(settings.value("NCCL_IB_HCA"));
  if (asked.kind == Network::Ib && ports.empty()) {
    fail(Status::InvalidUsage, "the network IB is asked for (NCCL_NET or config.netName), but no RDMA port is active{}",
         settings.value("NCCL_IB_HCA").empty() ? "" : " that NCCL_IB_HCA allows");
  }
  if (std::ranges::any_of(ports, canOpen)) {
    std::erase_if(ports, std::not_fn(canOpen));
  } else if (asked.kind != Network::Ucx && !ports.empty()) {  // With UCX by name, its variables may choose others.
    fail(Status::SystemError, "the RDMA port {} cannot be opened; a container needs the devices in /dev/infiniband",
         ports[0].nameWithPort());
  }
  UcxChoice choice{{}, 0, {}, GpuDirect::Off, net::LinkTimeout::from(settings)};
  if (!ports.empty()) choice.fabricSettings = ucxFabricSettings(settings, asked);
  const char* const givenDevices = std::getenv("UCX_NET_DEVICES");
  if (givenDevices == nullptr) {
    if (!ports.empty()) choice.nic = request.locality.chooseNic(ports);
    choice.devices = devicesForUcx(ports.empty() ? "" : ports[choice.nic].nameWithPort(), settings);
  }
  const RdmaCandidate candidate{
      .name = "UCX on " + (givenDevices != nullptr ? givenDevices : choice.devices),
      .nic = givenDevices == nullptr && !ports.empty() ? &ports[choice.nic] : nullptr,
      .obstacle = request.locality.seesNicWrites ? "" : "the GPU needs a flush after a NIC's writes, and UCX has none",
      .open = [&](GpuDirect gpuDirect) {
        choice.gpuDirect = gpuDirect;
        return openUcx(choice, request.bell);
      }};
  return openAfterTrial(candidate, gpuDirectOf(request), request.locality);
}

// A rank that falls back does not offer that transport in its ConnectHandle, so its peers use TCP with it.
std::unique_ptr<RdmaTransport> chooseRdmaTransport(const RdmaRequest& request) {
  if (request.network.kind == Network::Plugin) return openNamedPlugin(request);
  if (request.network.kind == Network::Any) {
    std::vector<std::string> problems;
    std::unique_ptr<RdmaTransport> transport = openFirstPlugin(request, problems);
    for (const std::string& problem : problems) log::alertOnce(problem + "; going on without it");
    if (transport) return transport;
  }
  if (ucxIsForbidden(request.settings, request.network)) return nullptr;
  return rdmaIsForced(request.network) ? openUcx(request) : openUcxIfUsable(request);
}

}  // namespace tutti::cluster
