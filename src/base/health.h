#pragma once

#include <array>
#include <atomic>

#include "base/arithmetic.h"
#include "base/error.h"

namespace tutti {

// A communicator's first failure, in memory that all its ranks share. Zero bytes mean that there is none.
class alignas(kFalseSharingBytes) Health {
 public:
  Status status() const { return status_.load(std::memory_order_acquire); }
  bool failed() const { return status() != Status::Success; }

  // Later failures are consequences of the first, and are dropped.
  void report(const Error& error);
  Error failure() const { return {status(), message_.data()}; }

  void check() const {
    if (failed()) raise();
  }

 private:
  [[noreturn]] void raise() const;

  std::atomic<Status> status_;
  std::atomic<bool> claimed_;
  std::array<char, 1000> message_;
};

}  // namespace tutti
