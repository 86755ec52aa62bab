// The real CUDA runtime, driver and NVML, as the program itself has loaded them.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstddef>
#include <optional>
#include <string_view>

namespace tutti::runtime {

enum class Library { kRuntime, kDriver, kNvml };

// The library that a function's name belongs to. Safe before the C library has started.
constexpr std::optional<Library> libraryOf(std::string_view name) {
  if (name.starts_with("cuda") || name.starts_with("__cuda")) return Library::kRuntime;
  if (name.starts_with("nvml")) return Library::kNvml;
  if (name.size() > 2 && name.starts_with("cu") && name[2] >= 'A' && name[2] <= 'Z') return Library::kDriver;
  return std::nullopt;
}

using Dlsym = void* (*)(void*, const char*);
Dlsym realDlsym();

// False if the machine has none. The runtime is never loaded here: which one to use is the program's choice.
bool loadDriver();
bool loadNvml();

// Null if the library is not loaded or lacks the function.
void* findReal(const char* name);

// Null if this library does not replace the function.
void* findHook(const char* name);

// The executable or a library.
struct LoadedObject {
  std::string_view file;  // Without its folder. Empty for the executable.
  const void* start;
  const void* end;
};

std::optional<LoadedObject> findObjectAt(const void* address);

// Whether some object in this process is linked to a function whose name starts with `prefix`, and which has no hook.
bool importsUnhooked(std::string_view prefix);

struct RuntimeUsers {
  bool executable = false;
  bool anyObject = false;
  bool severalVersions = false;
};

// Who in this process is linked to the shared CUDA runtime.
RuntimeUsers findRuntimeUsers();

template <size_t Size>
struct Name {
  constexpr Name(const char (&literal)[Size]) { std::copy_n(literal, Size, text.begin()); }
  std::array<char, Size> text{};
};

// The runtime and the driver agree on this number, and on the others that this library makes up or passes between them.
inline constexpr int kSymbolNotFound = 302;

// Calls the real function. The arguments must have exactly its parameters' sizes.
template <Name Function, typename... Arguments>
int real(Arguments... arguments) {
  static constinit std::atomic<void*> cache{nullptr};
  void* address = cache.load(std::memory_order_acquire);
  if (address == nullptr) {
    address = findReal(Function.text.data());
    if (address == nullptr) return kSymbolNotFound;
    cache.store(address, std::memory_order_release);
  }
  return reinterpret_cast<int (*)(Arguments...)>(address)(arguments...);
}

}  // namespace tutti::runtime
