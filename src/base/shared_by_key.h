#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "base/immortal.h"

namespace tutti {

template <class T>
struct SharedTable {
  std::mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<T>> entries;
};

// The T that another thread already holds under this key, or else the one that `make` returns.
template <class T, class Make>
std::shared_ptr<T> sharedByKey(std::uint64_t key, Make make) {
  auto& table = immortal<SharedTable<T>>();
  const std::lock_guard lock(table.mutex);
  std::erase_if(table.entries, [](const auto& entry) { return entry.second.expired(); });
  std::shared_ptr<T> object = table.entries[key].lock();
  if (!object) {
    object = make();
    table.entries[key] = object;
  }
  return object;
}

}  // namespace tutti
