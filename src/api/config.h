// Reads the versioned structures that programs pass, whichever release's header they were built with.
#pragma once

#include <nccl.h>

#include "comm/communicator.h"

namespace tutti::api {

// `config` may be null. Settings override it.
Config checkedConfig(const ncclConfig_t* config, const Settings& settings);
void checkCallConfig(const ncclCollConfig_t& config);

}  // namespace tutti::api
