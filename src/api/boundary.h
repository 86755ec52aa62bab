// The edge of the library: exported names, and the one place where exceptions become result codes.
#pragma once

#include <nccl.h>

#include <type_traits>

#include "api/call_error.h"
#include "base/error.h"
#include "base/os/library_scope.h"

// Starts the definition of pNAME, and makes NAME a weak alias of it that a profiler can replace.
#define TUTTI_API_AS(Result, name, ...)                                                                 \
  extern "C" [[gnu::visibility("default")]] Result p##name(__VA_ARGS__);                                \
  extern "C" [[gnu::visibility("default"), gnu::weak, gnu::alias("p" #name)]] Result name(__VA_ARGS__); \
  extern "C" Result p##name(__VA_ARGS__)
#define TUTTI_API(name, ...) TUTTI_API_AS(ncclResult_t, name, __VA_ARGS__)

namespace tutti::api {

// Logs the exception being handled and gives its code.
ncclResult_t reportCurrentError(const char* function) noexcept;

// Runs `body`, and turns its exception into a result code. It may return a Status other than Success.
// Only the unwinding of a cancelled thread gets through.
template <class Body>
ncclResult_t resultOf(const char* function, Body&& body, LibraryScope::Deferral deferral) {
  const LibraryScope scope(deferral);
  try {
    if constexpr (std::is_void_v<decltype(body())>) {
      body();
      return ncclSuccess;
    } else {
      return static_cast<ncclResult_t>(body());
    }
  } catch (...) {
    if (!std::current_exception()) throw;  // pthread_cancel's is no C++ exception, and must not be stopped.
    return reportCurrentError(function);
  }
}

// Runs the body of an entry point that can fail. The others, and ncclGetLastError, leave the thread's message as it is.
template <class Body>
ncclResult_t guarded(const char* function, Body&& body, LibraryScope::Deferral deferral = LibraryScope::AtOnce) {
  CallError::clear();
  return resultOf(function, body, deferral);
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(Status::InvalidArgument, "{} is NULL", name);
  return *pointer;
}

}  // namespace tutti::api
