// The world communicator of a job that a launcher started.
#include <tutti.h>

#include <bit>

#include "api/config.h"
#include "api/group/group.h"
#include "base/log.h"
#include "launch/launcher.h"
#include "launch/pmix.h"

namespace tutti::api {
namespace {

ncclUniqueId worldId(const launch::Launcher& launcher, const Settings& settings) {
  static constinit std::atomic<int> worldsMade = 0;
  const int sequence = worldsMade++;
  std::string address = settings.value("NCCL_COMM_ID");
  if (address.empty() && launcher.offersPmix) {
    ncclUniqueId id = launcher.rank == 0 ? std::bit_cast<ncclUniqueId>(issue(JobId::random())) : ncclUniqueId{};
    if (launch::broadcastByPmix(text("tutti.world.{}", sequence), id.internal, settings)) {
      log::info(log::Topic::Init,
                text("{} gives rank {} of {}; PMIx carried the id", launcher.variable, launcher.rank, launcher.ranks));
      return id;
    }
  }
  // A user who sets NCCL_COMM_ID may have started the ranks separately, so their launchers' job names may differ.
  const std::string purpose = text("world {} {}", sequence, address.empty() ? launcher.jobName : "");
  if (address.empty()) address = launcher.bootstrapAddress(sequence);
  log::info(log::Topic::Init, text("{} gives rank {} of {}; bootstrap address {}", launcher.variable, launcher.rank,
                                   launcher.ranks, address));
  return std::bit_cast<ncclUniqueId>(JobId::fromAddress(address, launcher.spansHosts).renamed(purpose));
}

launch::Launcher launcherOrAlone() { return launch::Launcher::detect().value_or(launch::Launcher()); }

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

ncclResult_t tuttiGetLaunchedRank(int* rank, int* nranks, int* localRank) {
  return guarded(__func__, [&] {
    const launch::Launcher launcher = launcherOrAlone();
    if (rank != nullptr) *rank = launcher.rank;
    if (nranks != nullptr) *nranks = launcher.ranks;
    if (localRank != nullptr) *localRank = launcher.localRank;
  });
}

ncclResult_t tuttiCommInitFromEnv(ncclComm_t* comm, ncclConfig_t* config) {
  launch::Launcher launcher;
  ncclUniqueId id{};
  const ncclResult_t found = guardedInGroup(__func__, [&] {
    required(comm, "comm") = nullptr;
    const Settings settings;
    checkedConfig(config, settings);
    launcher = launcherOrAlone();
    if (launcher.ranks > 1) id = worldId(launcher, settings);
  });
  return found != ncclSuccess ? found : pncclCommInitRankConfig(comm, launcher.ranks, id, launcher.rank, config);
}

ncclResult_t tuttiSetHostOnly(int hostOnly, int* previous) {
  const bool before = std::exchange(Device::hostOnly, hostOnly != 0);
  if (previous != nullptr) *previous = before ? 1 : 0;
  return ncclSuccess;
}
