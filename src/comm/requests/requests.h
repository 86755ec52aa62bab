// Requests: calls of a CPU rank that the program starts now and waits for later (tuttiStart, tuttiWait).
//
// A request moves only while some thread polls its communicator's RequestQueue. The program's thread does so whenever
// it starts, tests or waits for one. The progress thread does so while the program is busy with other things.
#pragma once

#include "comm/handles.h"

struct tuttiRequest;

namespace tutti {

// `makeCall` checks the arguments. It runs once the communicator has been reserved for requests.
tuttiRequest* startRequest(ncclComm_t handle, const std::function<Call(const Communicator&)>& makeCall);
// Once the call is done, these two free the request, set it to null, and throw the call's error if it failed. A null
// request is done.
void testRequest(tuttiRequest*& request, int& done);
void awaitRequest(tuttiRequest*& request);
// Gives the position of a request that is done, or -1 if all are null.
int awaitAnyRequest(std::span<tuttiRequest* const> requests);

}  // namespace tutti
