// A rank's calls that wait on the host runtime's streams. They run in order, so the last stands for them all.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "runtime/host_runtime.h"

namespace tutti {

class Backlog {
 public:
  using Ticket = runtime::HostRuntime::WorkHandle;
  // Queued calls hold one of these until they end.
  using KeepAlives = std::vector<std::shared_ptr<void>>;

  Ticket last() const {
    const std::lock_guard lock(mutex_);
    return last_;
  }

  void extend(runtime::HostRuntime& runtime, Ticket ticket, std::weak_ptr<KeepAlives> keepAlives) {
    const std::lock_guard lock(mutex_);
    runtime_ = &runtime;
    last_ = std::move(ticket);
    lastKeepAlives_ = std::move(keepAlives);
  }

  // For as long as the calls that are queued now.
  void keep(std::shared_ptr<void> resource) {
    const std::lock_guard lock(mutex_);
    if (const auto keepAlives = lastKeepAlives_.lock()) keepAlives->push_back(std::move(resource));
  }

  bool endsWithin(std::chrono::milliseconds time) const {
    const Ticket ticket = last();
    return !ticket || runtime_.load()->finishesWithin(ticket, time);
  }

  bool pending() const { return !endsWithin({}); }

 private:
  mutable std::mutex mutex_;
  std::atomic<runtime::HostRuntime*> runtime_ = nullptr;
  Ticket last_;
  std::weak_ptr<KeepAlives> lastKeepAlives_;
};

}  // namespace tutti
