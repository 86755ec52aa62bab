// What the calls about windows and those of the device API share.
#pragma once

#include "comm/communicator.h"

namespace tutti::api {

inline window::Neighbourhood neighbourhoodOf(const Communicator& communicator) {
  const Connection& connection = communicator.anyConnection();
  return window::neighbourhoodOf(connection.layout(), communicator.rank(),
                                 !connection.executor().memoryUse().stagesThroughHost);
}

// False if any rank has NCCL_WIN_ENABLE=0.
bool windowsAllowed(const Communicator& communicator);
// For a chore, which may run while the communicator is unsettled.
window::Party partyOf(Communicator& communicator);
void deregister(Communicator& communicator, const void* handle);

}  // namespace tutti::api
