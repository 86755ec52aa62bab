// Reads the versioned structures that programs pass, whichever release's header they were built with.
#pragma once

#include <nccl.h>

#include "comm/communicator.h"

namespace tutti::api {

// `config` may be null. What it leaves unset comes from `inherited`, and settings override both.
Config checkedConfig(const ncclConfig_t* config, const Settings& settings, Config inherited = {});
void checkCallConfig(const ncclCollConfig_t& config);

}  // namespace tutti::api
