// The network that a program or its user asks for by name.
#pragma once

#include "base/settings/settings.h"

namespace tutti {

enum class Network { Any, Socket, Ucx, Ib };

// NCCL_NET, or else `netName`, which may be null. Fails on a name that Tutti does not have: clusters set one so that
// jobs never fall back to TCP.
Network askedNetwork(const Settings& settings, const char* netName = nullptr);

}  // namespace tutti
