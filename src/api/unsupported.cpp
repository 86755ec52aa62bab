// The rest of NCCL's functions. They are exported so that every program loads, and each says what Tutti lacks.
// docs/compatibility.md lists them.
#include "group.h"

// From NCCL's device header.
struct ncclTeam {
  int nRanks;
  int rank;
  int stride;
};

namespace tutti::api {
namespace {

constexpr const char* kWindows = "memory windows and one-sided calls";
constexpr const char* kDeviceApi = "the device API";

ncclResult_t lacks(const char* function, const char* feature) {
  return guardedInGroup(function, [&] { fail(Status::InvalidUsage, "not supported: Tutti lacks {}", feature); });
}

// These cannot return an error. A team of no ranks stands for one.
ncclTeam team(const char* function, ncclComm_t handle, bool everyRank) {
  ncclTeam result{};
  guarded(function, [&] {
    const Use use(handle);
    use->requireSettled();
    result = everyRank ? ncclTeam{use->ranks(), use->rank(), 1} : ncclTeam{1, 0, 1};
  });
  return result;
}

int rankIn(const ncclTeam& outer, const ncclTeam& inner, int rank) {
  return outer.nRanks == 0 ? -1 : outer.rank + (rank - inner.rank) * inner.stride;
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

#define TUTTI_LACKS(feature, name, ...) \
  TUTTI_API(name, __VA_ARGS__) { return lacks(__func__, feature); }

TUTTI_LACKS(kWindows, ncclCommWindowRegister, ncclComm_t, void*, size_t, ncclWindow_t*, int)
TUTTI_LACKS(kWindows, ncclWinGetUserPtr, ncclComm_t, ncclWindow_t, void**)
TUTTI_LACKS(kWindows, ncclPutSignal, const void*, size_t, ncclDataType_t, int, ncclWindow_t, size_t, int, int, unsigned,
            ncclComm_t, cudaStream_t)
TUTTI_LACKS(kWindows, ncclSignal, int, int, int, unsigned, ncclComm_t, cudaStream_t)
TUTTI_LACKS(kWindows, ncclWaitSignal, int, ncclWaitSignalDesc_t*, ncclComm_t, cudaStream_t)

// No header of ours declares these, and they read no argument.
TUTTI_LACKS(kDeviceApi, ncclDevCommCreate, void)
TUTTI_LACKS(kDeviceApi, ncclDevCommDestroy, void)
TUTTI_LACKS(kDeviceApi, ncclGetCftDeviceLeInfo, void)
TUTTI_LACKS(kDeviceApi, ncclGetLsaDevicePointer, void)
TUTTI_LACKS(kDeviceApi, ncclGetLsaMultimemDevicePointer, void)
TUTTI_LACKS(kDeviceApi, ncclGetMultimemDeviceLeInfo, void)
TUTTI_LACKS(kDeviceApi, ncclGetMultimemDevicePointer, void)
TUTTI_LACKS(kDeviceApi, ncclGetPeerDeviceLeInfo, void)
TUTTI_LACKS(kDeviceApi, ncclGetPeerDevicePointer, void)
TUTTI_LACKS(kDeviceApi, ncclGinBarrierCreateRequirement, void)
TUTTI_LACKS(kDeviceApi, ncclGinInboxA2ACreateRequirement, void)
TUTTI_LACKS(kDeviceApi, ncclGinOutboxCreateRequirement, void)
TUTTI_LACKS(kDeviceApi, ncclLLA2ACreateRequirement, void)
TUTTI_LACKS(kDeviceApi, ncclLsaBarrierCreateRequirement, void)

TUTTI_API(ncclCommWindowDeregister, ncclComm_t /*comm*/, ncclWindow_t win) {
  return win == nullptr ? ncclSuccess : lacks(__func__, kWindows);
}

TUTTI_API(ncclSetEncryption, const ncclEncryptionConfig_t* config) {
  if (config != nullptr && config->mode != NCCL_ENCRYPTION_MODE_NONE) return lacks(__func__, "encryption");
  return guarded(__func__, [&] { required(config, "config"); });
}

// Without the device API no rank can load or store another's memory, so each such team is the rank alone.
TUTTI_API_AS(ncclTeam, ncclTeamWorld, ncclComm_t comm) { return team(__func__, comm, true); }
TUTTI_API_AS(ncclTeam, ncclTeamRail, ncclComm_t comm) { return team(__func__, comm, true); }
TUTTI_API_AS(ncclTeam, ncclTeamLsa, ncclComm_t comm) { return team(__func__, comm, false); }
TUTTI_API_AS(ncclTeam, ncclTeamCft, ncclComm_t comm, int /*mode*/) { return team(__func__, comm, false); }
TUTTI_API_AS(ncclTeam, ncclTeamCftMultimem, ncclComm_t comm) { return team(__func__, comm, false); }

TUTTI_API_AS(int, ncclTeamRankToWorld, ncclComm_t comm, ncclTeam from, int rank) {
  return rankIn(team(__func__, comm, true), from, rank);
}

TUTTI_API_AS(int, ncclTeamRankToLsa, ncclComm_t comm, ncclTeam from, int rank) {
  return rankIn(team(__func__, comm, false), from, rank);
}

// A slot carries 8 bytes.
TUTTI_API_AS(int, ncclLLA2ACalcSlots, int maxElts, int maxEltSize) { return maxElts * ((maxEltSize + 7) / 8); }
