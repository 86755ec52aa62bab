// A call under way.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <tutti/error.hpp>

namespace tutti::kokkos {

// What a call keeps alive: its Views, and their packed copies.
class Payload {
 public:
  virtual ~Payload() = default;
  // Puts the copy from the packed result into its View on the execution space. Returns false if there is none to do.
  virtual bool unpack() = 0;
  // Waits for that execution space instance alone.
  virtual void fence() = 0;

  void deliver() {
    if (unpack()) fence();
  }
};

// A communication space's side of a Request. It is over once test() has returned true, wait() has returned, or either
// has thrown.
class Operation {
 public:
  virtual ~Operation() = default;
  virtual bool test() = 0;
  virtual void wait() = 0;
  // Gives up without waiting for any peer. Returns false if its memory may still be touched.
  virtual bool abandon() noexcept = 0;
  // Sleeps until one of the operations, which include this one, may be over. Returns false if it cannot wait for them.
  virtual bool awaitAny(std::span<Operation* const> /*operations*/) { return false; }
};

// Keeps the call's Views alive until it is complete. Until then, leave them as they are.
class Request {
 public:
  Request() = default;
  explicit Request(std::unique_ptr<Operation> operation) : operation_(std::move(operation)) {}
  Request(Request&& other) noexcept : operation_(std::move(other.operation_)) {}
  Request& operator=(Request other) noexcept {
    operation_.swap(other.operation_);
    return *this;
  }

  // Waits. If an exception is leaving the scope the peers may never make their calls, so it abandons this one instead.
  ~Request() {
    if (!operation_) return;
    if (std::uncaught_exceptions() > exceptions_) {
      if (!operation_->abandon()) keepForEver(std::move(operation_));
      return;
    }
    try {
      wait();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "tutti: a request that nobody waited for has failed: %s\n", error.what());
    }
  }

  // False once test() has returned true, wait() has returned, or either has thrown.
  bool pending() const { return operation_ != nullptr; }

  bool test() {
    std::unique_ptr<Operation> operation = std::move(operation_);
    if (operation && !operation->test()) operation_ = std::move(operation);
    return !pending();
  }

  void wait() {
    if (const std::unique_ptr<Operation> operation = std::move(operation_)) operation->wait();
  }

 private:
  friend std::optional<std::size_t> wait_any(std::span<Request> requests);

  struct Grave {
    std::unique_ptr<Operation> operation;
    Grave* older;
  };

  static void keepForEver(std::unique_ptr<Operation> operation) {
    static thread_local Grave* newest = nullptr;
    newest = new Grave{std::move(operation), newest};
  }

  std::unique_ptr<Operation> operation_;
  int exceptions_ = std::uncaught_exceptions();
};

inline bool test(Request& request) { return request.test(); }
inline void wait(Request& request) { request.wait(); }
inline void wait(Request&& request) { request.wait(); }

// If one fails it throws, and leaves those after it pending.
inline void wait_all(std::span<Request> requests) {
  for (Request& request : requests) request.wait();
}

// Completes one pending request and gives its position. Gives nothing if none is pending.
inline std::optional<std::size_t> wait_any(std::span<Request> requests) {
  std::vector<Operation*> pending;
  for (int round = 0;; ++round) {
    pending.clear();
    for (std::size_t index = 0; index < requests.size(); ++index) {
      if (!requests[index].pending()) continue;
      if (requests[index].test()) return index;
      pending.push_back(requests[index].operation_.get());
    }
    if (pending.empty()) return std::nullopt;
    if (pending[0]->awaitAny(pending)) continue;
    constexpr int kEagerRounds = 10000;
    round = std::min(round, kEagerRounds);
    round < kEagerRounds ? std::this_thread::yield() : std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
}

}  // namespace tutti::kokkos
