// Errors travel as exceptions inside the library and become result codes at the C API.
#pragma once

#include <cerrno>
#include <stdexcept>
#include <system_error>

#include "base/text.h"

namespace tutti {

// Numbered as ncclResult_t is.
enum class Status : int {
  Success,
  DeviceError,
  SystemError,
  InternalError,
  InvalidArgument,
  InvalidUsage,
  RemoteError,
  InProgress,
};

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string& message, bool namesRank = false)
      : std::runtime_error(message), status_(status), namesRank_(namesRank) {}
  Status status() const { return status_; }

  // A rank that passes its own error on to its peers puts "rank N: " before the message, so that they know where it
  // happened. An error that already names the rank at fault is marked, and is passed on as it is.
  static Error namingRank(Status status, const std::string& message) { return {status, message, true}; }
  bool namesRank() const { return namesRank_; }

 private:
  Status status_;
  bool namesRank_;
};

template <class... Args>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Status status, fmt::format_string<const Args&...> pattern,
                                                 const Args&... arguments) {
  throw Error(status, text(pattern, arguments...));
}

// Passes on the result of a system call, or fails with errno's meaning.
template <class Result>
Result checkSystem(Result result, std::string_view action) {
  if (result < 0) fail(Status::SystemError, "cannot {}: {}", action, std::generic_category().message(errno));
  return result;
}

// The exception being handled, whatever its type.
inline Error currentError() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {Status::SystemError, "out of host memory"};
  } catch (const std::system_error& error) {
    return {Status::SystemError, error.what()};
  } catch (const std::exception& error) {
    return {Status::InternalError, error.what()};
  }
}

}  // namespace tutti
