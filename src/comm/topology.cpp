#include "comm/topology.h"

#include <filesystem>

#include "base/error.h"
#include "base/log.h"
#include "topo/discovery.h"
#include "topo/machine.h"

namespace tutti {
namespace {

static_assert(decltype(PeerInfo::farGpus)().size() == topo::kMostGpus);

// As with NCCL, a file that is not there does not stop the job, but one that is malformed does.
std::optional<topo::Description> readTopologyFile(const std::string& path) {
  try {
    return topo::Description::read(path);
  } catch (const Error& error) {
    if (error.status() != Status::SystemError) throw;
    log::alert(text("ignoring NCCL_TOPO_FILE: {}", error.what()));
    return {};
  }
}

// A GPU is found by its bus id, or by its number where the driver gives no bus id.
void markFarGpus(PeerInfo& peerInfo, topo::Description& description, const Settings& settings) {
  const std::optional<std::uint64_t> bus = peerInfo.onGpu ? topo::busNumberOf(peerInfo.gpu) : std::nullopt;
  if (bus) topo::addGpuFacts(description);
  topo::Assumptions assumptions;
  topo::readLevels(settings, assumptions);
  const topo::Machine machine(description, assumptions);
  log::info(log::Topic::Init, text("NCCL_TOPO_FILE gives GPUs: {}, NICs: {}", machine.gpus(), machine.nics()));
  for (int gpu = 0; gpu < machine.gpus() && peerInfo.onGpu && peerInfo.gpuInFile < 0; ++gpu) {
    if (bus ? machine.gpu(gpu).bus != *bus : machine.gpu(gpu).number != peerInfo.device) continue;
    peerInfo.gpuInFile = gpu;
    for (int other = 0; other < machine.gpus(); ++other) peerInfo.farGpus[other] = !machine.p2p(gpu, other);
  }
}

void dumpTopology(const std::optional<topo::Description>& given, const std::string& path) {
  try {
    if (std::error_code absent; given && std::filesystem::equivalent(given->name(), path, absent)) {
      fail(Status::InvalidUsage, "it would overwrite NCCL_TOPO_FILE");
    }
    std::vector<std::string> notes;
    given ? given->write(path) : topo::describeThisMachine(notes).write(path);
    for (const std::string& note : notes) log::info(log::Topic::Init, "NCCL_TOPO_DUMP_FILE: " + note);
  } catch (const Error& error) {
    log::alert(text("ignoring NCCL_TOPO_DUMP_FILE: {}", error.what()));
  }
}

}  // namespace

PeerInfo applyTopology(PeerInfo peerInfo, const Settings& settings, int rank) {
  std::optional<topo::Description> given;
  if (const std::string path = settings.value("NCCL_TOPO_FILE"); !path.empty()) given = readTopologyFile(path);
  if (given) markFarGpus(peerInfo, *given, settings);
  if (const std::string path = settings.value("NCCL_TOPO_DUMP_FILE"); !path.empty() && rank == 0)
    dumpTopology(given, path);
  return peerInfo;
}

}  // namespace tutti
