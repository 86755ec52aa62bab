#pragma once

#include <array>
#include <cstddef>
#include <new>

namespace tutti {

// The process's one T, made on first use and never destroyed: programs call the library from static destructors.
template <class T>
T& immortal() {
  alignas(T) static std::array<std::byte, sizeof(T)> storage;
  static T& object = *new (storage.data()) T();
  return object;
}

}  // namespace tutti
