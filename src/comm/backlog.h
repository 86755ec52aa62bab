// A rank's calls that are queued on the host runtime's streams. They run in order, so all have ended once the last has.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "runtime/host_runtime.h"

namespace tutti {

class Backlog {
 public:
  using WorkHandle = runtime::HostRuntime::WorkHandle;
  // Resources that must outlive queued calls. Each launch owns one such list, and drops it when it ends.
  using KeepAlives = std::vector<std::shared_ptr<void>>;

  WorkHandle last() const {
    const std::lock_guard lock(mutex_);
    return last_;
  }

  void extend(runtime::HostRuntime& runtime, WorkHandle work, std::weak_ptr<KeepAlives> keepAlives) {
    const std::lock_guard lock(mutex_);
    runtime_ = &runtime;
    last_ = std::move(work);
    lastKeepAlives_ = std::move(keepAlives);
  }

  // Keeps the resource alive until the calls that are queued now have ended.
  void keep(std::shared_ptr<void> resource) {
    const std::lock_guard lock(mutex_);
    if (const auto keepAlives = lastKeepAlives_.lock()) keepAlives->push_back(std::move(resource));
  }

  bool endsWithin(std::chrono::milliseconds time) const {
    const WorkHandle work = last();
    return !work || runtime_.load()->finishesWithin(work, time);
  }

  bool pending() const { return !endsWithin({}); }

 private:
  mutable std::mutex mutex_;
  std::atomic<runtime::HostRuntime*> runtime_ = nullptr;
  WorkHandle last_;
  std::weak_ptr<KeepAlives> lastKeepAlives_;
};

}  // namespace tutti
