#include "api/boundary.h"

#include "base/log.h"

namespace tutti::api {

ncclResult_t reportCurrentError(const char* function) noexcept {
  try {
    const Error error = currentError();
    // Functions are defined under their profiling names.
    const std::string message = text("{}: {}", function + (function[0] == 'p' ? 1 : 0), error.what());
    log::warn(message);
    CallError::set(message);
    return static_cast<ncclResult_t>(error.status());
  } catch (...) {
    return ncclSystemError;
  }
}

}  // namespace tutti::api
