#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace tutti::runtime {

// A real free waits for the whole context, so it is made only when the context is idle. This readers-writer lock keeps
// it idle meanwhile: the free holds it exclusively, and every call that can make a stream wait for a peer, or that
// starts a capture, holds it shared.
class IdleLock {
 public:
  // May be nested, as when a runtime call reaches a hook of the driver's.
  class Shared {
   public:
    Shared() {
      int seen = holders().load();
      while (seen == kExclusive || !holders().compare_exchange_weak(seen, seen + 1)) {
        if (seen == kExclusive) std::this_thread::sleep_for(std::chrono::microseconds(20));
        seen = holders().load();
      }
    }
    Shared(const Shared&) = delete;
    Shared& operator=(const Shared&) = delete;
    ~Shared() { --holders(); }
  };

  // Never waits: it takes the lock only if nobody holds it.
  class TryExclusive {
   public:
    TryExclusive() {
      int none = 0;
      owns_ = holders().compare_exchange_strong(none, kExclusive);
    }
    TryExclusive(const TryExclusive&) = delete;
    TryExclusive& operator=(const TryExclusive&) = delete;
    ~TryExclusive() {
      if (owns_) holders() = 0;
    }
    explicit operator bool() const { return owns_; }

   private:
    bool owns_;
  };

 private:
  static constexpr int kExclusive = -1;

  static std::atomic<int>& holders() {
    static constinit std::atomic<int> count{0};
    return count;
  }
};

}  // namespace tutti::runtime
