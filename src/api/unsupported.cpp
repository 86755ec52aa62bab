// The rest of NCCL's functions. They are exported so that every program loads, and each says what Tutti lacks.
// docs/compatibility.md lists them.
#include "api/group/group.h"

namespace tutti::api {
namespace {

ncclResult_t lacks(const char* function, const char* feature) {
  return guardedInGroup(function, [&] { fail(Status::InvalidUsage, "not supported: Tutti lacks {}", feature); });
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

// No header of ours declares these, and they read no argument.
#define TUTTI_LACKS(feature, name) \
  TUTTI_API(name, void) { return lacks(__func__, feature); }

TUTTI_LACKS("the device API's logical endpoints", ncclGetCftDeviceLeInfo)
TUTTI_LACKS("the device API's logical endpoints", ncclGetMultimemDeviceLeInfo)
TUTTI_LACKS("the device API's logical endpoints", ncclGetPeerDeviceLeInfo)
TUTTI_LACKS("the device API's GIN inboxes", ncclGinInboxA2ACreateRequirement)
TUTTI_LACKS("the device API's GIN outboxes", ncclGinOutboxCreateRequirement)
TUTTI_LACKS("the device API's low-latency all-to-all", ncclLLA2ACreateRequirement)

TUTTI_API(ncclSetEncryption, const ncclEncryptionConfig_t* config) {
  if (config != nullptr && config->mode != NCCL_ENCRYPTION_MODE_NONE) return lacks(__func__, "encryption");
  return guarded(__func__, [&] { required(config, "config"); });
}

// A slot carries 8 bytes.
TUTTI_API_AS(int, ncclLLA2ACalcSlots, int maxElts, int maxEltSize) { return maxElts * ((maxEltSize + 7) / 8); }
