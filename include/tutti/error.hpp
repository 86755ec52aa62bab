// The exception of Tutti's C++ interfaces.
#pragma once

#include <tutti.h>

#include <chrono>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

namespace tutti {
inline namespace v1 {

class Error : public std::runtime_error {
 public:
  Error(ncclResult_t code, const std::string& message, std::vector<int> failedRanks = {})
      : std::runtime_error(message), code_(code), failedRanks_(std::move(failedRanks)) {}

  ncclResult_t code() const { return code_; }
  // The ranks that had died, aborted or left too soon when it was thrown, in rising order.
  const std::vector<int>& failedRanks() const { return failedRanks_; }

 private:
  ncclResult_t code_;
  std::vector<int> failedRanks_;
};

namespace detail {

[[noreturn, gnu::cold]] inline void refuse(const std::string& message) { throw Error(ncclInvalidArgument, message); }

// Empty if the communicator cannot say.
inline std::vector<int> failedRanksOf(ncclComm_t comm) {
  int count = 0;
  if (comm == nullptr || ncclCommCount(comm, &count) != ncclSuccess) return {};
  std::vector<int> ranks(count);
  ranks.resize(tuttiCommGetFailedRanks(comm, ranks.data(), &count) == ncclSuccess ? count : 0);
  return ranks;
}

inline std::string messageOf(ncclResult_t code, ncclComm_t comm) {
  // A bad argument has nothing to do with any earlier failure of the communicator.
  const std::string message = ncclGetLastError(code == ncclInvalidArgument ? nullptr : comm);
  return message.empty() ? ncclGetErrorString(code) : message;
}

[[noreturn, gnu::cold]] inline void raise(ncclResult_t code, ncclComm_t comm) {
  const std::string message = messageOf(code, comm);  // Before any other call replaces it.
  throw Error(code, message, failedRanksOf(comm));
}

inline ncclResult_t settledState(ncclComm_t comm) {
  // Only making or ending a communicator stays in progress. This sleeps, since on a busy machine a yield costs a time
  // slice.
  for (ncclResult_t state = ncclSuccess;; std::this_thread::sleep_for(std::chrono::microseconds(20))) {
    if (const ncclResult_t asked = ncclCommGetAsyncError(comm, &state)) return asked;
    if (state != ncclInProgress) return state;
  }
}

// Waits for a communicator that NCCL_COMM_BLOCKING or its configuration has made nonblocking.
inline void check(ncclResult_t result, ncclComm_t comm = nullptr) {
  if (result == ncclInProgress) result = settledState(comm);
  if (result != ncclSuccess) raise(result, comm);
}

}  // namespace detail
}  // namespace v1
}  // namespace tutti
