#pragma once

#include <dlfcn.h>

namespace tutti {

// A shared library that may be absent. It is never closed: it may have started threads, or the program may use it too.
class LoadedLibrary {
 public:
  static constexpr int kNotFound = 500;  // CUDA's code for a missing symbol.

  explicit LoadedLibrary(const char* name) : handle_(dlopen(name, RTLD_LAZY)) {}
  explicit operator bool() const { return handle_ != nullptr; }

  // Null if the library or the function is missing.
  template <class Function>
  Function* find(const char* name) const {
    return handle_ != nullptr ? reinterpret_cast<Function*>(dlsym(handle_, name)) : nullptr;
  }

  // For a function that returns an error code.
  template <class... Args>
  int call(const char* name, Args... arguments) const {
    const auto function = find<int(Args...)>(name);
    return function != nullptr ? function(arguments...) : kNotFound;
  }

 private:
  void* handle_;
};

}  // namespace tutti
