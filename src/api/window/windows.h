// What the calls about windows and those of the device API share.
#pragma once

#include "comm/communicator.h"

namespace tutti::api {

inline window::LsaTeam lsaTeamOf(const Communicator& communicator) {
  const CommResources& resources = communicator.anyResources();
  return window::lsaTeamOf(resources.layout(), communicator.rank(),
                           !resources.executor().memoryUse().stagesThroughHost);
}

// False if any rank has NCCL_WIN_ENABLE=0.
bool windowsAllowed(const Communicator& communicator);
// For a chore, which may run while the communicator is unsettled.
window::WindowTeam windowTeamOf(Communicator& communicator);
void deregister(Communicator& communicator, const void* handle);

}  // namespace tutti::api
