// The entry points that query the library or a communicator, and those that allocate memory.
#include <tutti.h>

#include <map>

#include "api/arguments.h"
#include "api/boundary.h"
#include "base/log.h"
#include "comm/handles.h"
#include "comm/memory.h"

namespace tutti::api {
namespace {

template <class Read>
ncclResult_t query(const char* function, ncclComm_t handle, int* result, Read read) {
  return guarded(function, [&] {
    const CommRef ref(handle);
    ref->requireSettled();
    required(result, "the result pointer") = read(*ref);
  });
}

std::string lastErrorOf(ncclComm_t handle) {
  try {
    if (handle != nullptr) {
      if (const std::optional<Error> failure = CommRef(handle)->failure()) return failure->what();
    }
  } catch (const Error&) {  // Programs ask why a communicator failed after they have aborted it.
  }
  return CallError::message().empty() ? log::lastError() : std::string(CallError::message());
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

TUTTI_API(ncclGetVersion, int* version) {
  return guarded(__func__, [&] { required(version, "version") = NCCL_VERSION_CODE; });
}

TUTTI_API_AS(const char*, ncclGetErrorString, ncclResult_t result) {
  static constexpr std::array kMeanings = {
      "no error",
      "unhandled cuda error (ncclGetLastError has the details)",
      "unhandled system error (ncclGetLastError has the details)",
      "internal error (ncclGetLastError has the details)",
      "invalid argument (ncclGetLastError has the details)",
      "invalid usage (ncclGetLastError has the details)",
      "remote error: another rank failed, aborted or left (ncclGetLastError says which)",
      "operation in progress",
      "timeout",
  };
  const auto index = static_cast<std::size_t>(numberOf(result));
  return index < kMeanings.size() ? kMeanings[index] : "unknown result code";
}

TUTTI_API_AS(const char*, ncclGetLastError, ncclComm_t comm) {
  static constinit thread_local CallError::Text message{};
  const auto copy = [&] { message[lastErrorOf(comm).copy(message.data(), message.size() - 1)] = '\0'; };
  resultOf(__func__, copy, LibraryScope::AtOnce);
  return message.data();
}

TUTTI_API_AS(void, ncclResetDebugInit, void) { guarded(__func__, log::reload); }

TUTTI_API_AS(void, ncclResetDebugInitInternal, void) { guarded(__func__, log::reload); }

TUTTI_API(ncclCommGetAsyncError, ncclComm_t comm, ncclResult_t* asyncError) {
  return guarded(__func__, [&] {
    const CommRef ref(comm);
    const Status status = ref->status();
    required(asyncError, "asyncError") = static_cast<ncclResult_t>(status);
    if (status == Status::Success || status == Status::InProgress) return;
    if (const std::optional<Error> failure = ref->failure()) CallError::set(failure->what());
  });
}

TUTTI_API(ncclCommCount, ncclComm_t comm, int* count) {
  return query(__func__, comm, count, [](const Communicator& communicator) { return communicator.ranks(); });
}

TUTTI_API(ncclCommUserRank, ncclComm_t comm, int* rank) {
  return query(__func__, comm, rank, [](const Communicator& communicator) { return communicator.rank(); });
}

TUTTI_API(ncclCommCuDevice, ncclComm_t comm, int* device) {
  return query(__func__, comm, device, [](const Communicator& communicator) { return communicator.device().number(); });
}

ncclResult_t tuttiCommIsGpu(ncclComm_t comm, int* isGpu) {
  return query(__func__, comm, isGpu,
               [](const Communicator& communicator) { return communicator.device().isGpu() ? 1 : 0; });
}

ncclResult_t tuttiCommGetFailedRanks(ncclComm_t comm, int* ranks, int* count) {
  return guarded(__func__, [&] {
    const CommRef ref(comm);
    ref->requireNoStep();
    const std::vector<int> failed = ref->failedRanks();
    required(count, "count") = static_cast<int>(failed.size());
    if (ranks != nullptr) std::copy(failed.begin(), failed.end(), ranks);
  });
}

TUTTI_API(ncclCommMemStats, ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value) {
  return guarded(__func__, [&] {
    const CommRef ref(comm);
    ref->requireSettled();
    const MemoryUse memory = ref->memoryUse();
    const std::uint64_t persistent = memory.heldByGraphs ? memory.deviceBytes : 0;
    const std::map<int, std::uint64_t> stats = {{ncclStatGpuMemSuspend, memory.deviceBytes - persistent},
                                                {ncclStatGpuMemSuspended, ref->suspended() ? 1 : 0},
                                                {ncclStatGpuMemPersist, persistent},
                                                {ncclStatGpuMemTotal, memory.deviceBytes}};
    if (!stats.contains(numberOf(stat))) fail(Status::InvalidArgument, "there is no stat {}", numberOf(stat));
    required(value, "value") = stats.at(numberOf(stat));
  });
}

TUTTI_API(ncclMemAlloc, void** ptr, size_t size) {
  return guarded(__func__, [&] {
    void*& result = required(ptr, "ptr") = nullptr;
    result = allocateForUser(checkedBytes(size, 1));
    if (auto* hostRuntime = findHostRuntime(); hostRuntime != nullptr && size != 0) hostRuntime->adopt(result, size);
  });
}

TUTTI_API(ncclMemFree, void* ptr) {
  return guarded(__func__, [&] {
    auto* const hostRuntime = findHostRuntime();
    if (hostRuntime != nullptr && hostRuntime->freeIfOwn(ptr)) return;
    if (hostRuntime != nullptr && !hostRuntime->disown(ptr)) {
      fail(Status::InvalidArgument, "{} did not come from ncclMemAlloc", ptr);
    }
    freeForUser(ptr);
  });
}
