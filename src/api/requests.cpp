// The entry points of requests: calls of a CPU rank that are started without waiting.
#include "comm/requests/requests.h"

#include <tutti.h>

#include "api/arguments.h"
#include "api/group/group.h"

namespace tutti::api {
namespace {

Call checkedStart(const tuttiCall_t& wanted, const Communicator& communicator) {
  if (communicator.device().isGpu()) fail(Status::InvalidUsage, "a GPU rank has streams, and takes no requests");
  const std::optional<Arguments> arguments = argumentsOf(wanted, nullptr);
  Call call = arguments ? checkedCall(*arguments, communicator) : Call{.shape = kBarrier};
  localize(call, communicator.ranks(), arguments && arguments->count == 0);
  communicator.resources().carryZeroCounts({&call, 1});
  return call;
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

ncclResult_t tuttiStart(const tuttiCall_t* call, ncclComm_t comm, tuttiRequest_t* request) {
  return guarded(__func__, [&] {
    tuttiRequest_t& result = required(request, "request") = nullptr;
    const tuttiCall_t& wanted = required(call, "call");
    if (Group::isOpen()) fail(Status::InvalidUsage, "a request cannot be part of a group");
    result = startRequest(comm, [&](const Communicator& communicator) { return checkedStart(wanted, communicator); });
  });
}

ncclResult_t tuttiTest(tuttiRequest_t* request, int* done) {
  return guarded(__func__, [&] {
    tuttiRequest_t& tested = required(request, "request");
    testRequest(tested, required(done, "done"));
  });
}

ncclResult_t tuttiWait(tuttiRequest_t* request) {
  return guarded(__func__, [&] { awaitRequest(required(request, "request")); });
}

ncclResult_t tuttiWaitAny(int count, const tuttiRequest_t* requests, int* index) {
  return guarded(__func__, [&] {
    int& result = required(index, "index") = -1;
    if (count < 0) fail(Status::InvalidArgument, "count is {}", count);
    if (count > 0) result = awaitAnyRequest({&required(requests, "requests"), static_cast<std::size_t>(count)});
  });
}
