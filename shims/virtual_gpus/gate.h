#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace tutti::runtime {

// A real free waits for the whole context, so it is made only when the context is idle. The gate keeps it so meanwhile:
// every call that can make a stream wait for a peer, or that starts a capture, holds a Pass.
class Gate {
 public:
  // May be nested, as when a runtime call reaches a hook of the driver's.
  class Pass {
   public:
    Pass() {
      int seen = holders().load();
      while (seen == kClosed || !holders().compare_exchange_weak(seen, seen + 1)) {
        if (seen == kClosed) std::this_thread::sleep_for(std::chrono::microseconds(20));
        seen = holders().load();
      }
    }
    Pass(const Pass&) = delete;
    Pass& operator=(const Pass&) = delete;
    ~Pass() { --holders(); }
  };

  // Never waits: it closes the gate only if nobody holds a Pass.
  class Closure {
   public:
    Closure() {
      int none = 0;
      closed_ = holders().compare_exchange_strong(none, kClosed);
    }
    Closure(const Closure&) = delete;
    Closure& operator=(const Closure&) = delete;
    ~Closure() {
      if (closed_) holders() = 0;
    }
    explicit operator bool() const { return closed_; }

   private:
    bool closed_;
  };

 private:
  static constexpr int kClosed = -1;

  static std::atomic<int>& holders() {
    static constinit std::atomic<int> count{0};
    return count;
  }
};

}  // namespace tutti::runtime
