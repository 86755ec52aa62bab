// Objects that the threads of one process share, and that a forked child does not inherit.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "base/os/system.h"

namespace tutti {

// Like immortal(), except that a forked child gets a new T. Its parent's may have been locked at the time of the fork,
// and may describe threads that the child lacks or memory that both would hand out.
template <class T>
T& perProcess() {
  struct Instance {
    std::uint64_t salt = forkSalt();
    T object;
  };
  static constinit std::atomic<Instance*> current = nullptr;
  Instance* known = current.load(std::memory_order_acquire);
  if (known != nullptr && known->salt == forkSalt()) return known->object;
  auto made = std::make_unique<Instance>();
  return (current.compare_exchange_strong(known, made.get()) ? made.release() : known)->object;
}

template <class T>
struct SharedTable {
  std::mutex mutex;
  std::map<std::uint64_t, std::weak_ptr<T>> entries;
};

// The T that another thread of this process already holds under this key, or else the one that `make` returns.
template <class T, class Make>
std::shared_ptr<T> sharedByKey(std::uint64_t key, Make make) {
  auto& table = perProcess<SharedTable<T>>();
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
