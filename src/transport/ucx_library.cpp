#include "transport/ucx_library.h"

#include <dlfcn.h>

#include <array>
#include <csignal>

#include "base/error.h"

namespace tutti::cluster {
namespace {

// UCX takes these signals over as it loads, and they are the program's.
void* loadLeavingSignals() {
  constexpr std::array kTaken = {SIGILL, SIGSEGV, SIGBUS, SIGFPE, SIGHUP};
  std::array<struct sigaction, kTaken.size()> before{};
  for (std::size_t index = 0; index < kTaken.size(); ++index) sigaction(kTaken[index], nullptr, &before[index]);
  void* library = dlopen("libucp.so.0", RTLD_NOW | RTLD_NODELETE);
  for (std::size_t index = 0; index < kTaken.size(); ++index) sigaction(kTaken[index], &before[index], nullptr);
  if (library == nullptr) fail(Status::SystemError, "cannot load UCX: {}", dlerror());
  return library;
}

template <class Function>
void findFunction(Function& function, void* library, const char* name) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (function == nullptr) fail(Status::SystemError, "this UCX is too old: it lacks {}", name);
}

}  // namespace

const UcxLibrary& UcxLibrary::get() {
  static const UcxLibrary kLibrary = [] {
    void* library = loadLeavingSignals();
    UcxLibrary functions{};
#define TUTTI_FIND(member, symbol) findFunction(functions.member, library, #symbol);
    TUTTI_UCX_FUNCTIONS(TUTTI_FIND)
#undef TUTTI_FIND
    return functions;
  }();
  return kLibrary;
}

void UcxLibrary::check(ucs_status_t status, std::string_view action) const {
  if (status != UCS_OK) fail(Status::SystemError, "UCX cannot {}: {}", action, describe(status));
}

}  // namespace tutti::cluster
