// A rank's recent calls, in shared memory. Only that rank writes them.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <optional>

#include "base/os/ticks.h"
#include "base/text.h"
#include "plan/call.h"

namespace tutti {

inline void increment(std::atomic<std::uint64_t>& ownCounter) {
  ownCounter.store(ownCounter.load(std::memory_order_relaxed) + 1, std::memory_order_release);
}

inline std::string describeNumbered(std::uint64_t number, const Shape& shape) {
  return text("{} {}, {}", shape.isTransfer() ? "transfer" : "collective", number, describe(shape));
}

struct LoggedCall {
  Shape shape;
  std::uint64_t startTicks;
  std::uint64_t endTicks;  // 0 if not known.
};

template <std::uint64_t Depth>
using CallRing = std::array<std::array<std::atomic<std::uint64_t>, sizeof(LoggedCall) / sizeof(std::uint64_t)>, Depth>;

// A view of a count of calls, and of the ring buffer that holds the last of them.
template <std::uint64_t Depth>
class CallLog {
 public:
  CallLog(std::atomic<std::uint64_t>& count, CallRing<Depth>& entries) : count_(count), entries_(entries) {}

  std::uint64_t count() const { return count_.load(std::memory_order_acquire); }
  std::uint64_t oldestKept() const { return std::max(count() + 2, Depth + 1) - Depth; }

  // Returns the call's number, from 1.
  std::uint64_t append(const Shape& shape, std::uint64_t ticks) const {
    const std::uint64_t number = count_.load(std::memory_order_relaxed) + 1;
    // The caller has just stored a message for a peer. Copying through a temporary would make the load wait for that
    // store, so the words are stored one by one.
    const auto [first, second] = std::bit_cast<std::array<std::uint64_t, 2>>(shape);
    auto& entry = entries_[number % Depth];
    entry[0].store(first, std::memory_order_release);
    entry[1].store(second, std::memory_order_release);
    entry[2].store(ticks, std::memory_order_release);
    entry[3].store(0, std::memory_order_release);
    count_.store(number, std::memory_order_release);
    return number;
  }

  void noteEnd(std::uint64_t number, std::uint64_t ticks) const {
    entries_[number % Depth].back().store(ticks, std::memory_order_relaxed);
  }

  // Nothing if the call is still to come, or has been written over.
  std::optional<LoggedCall> read(std::uint64_t number) const {
    if (number > count()) return std::nullopt;
    Words words{};
    for (std::size_t word = 0; word < words.size(); ++word) {
      words[word] = entries_[number % Depth][word].load(std::memory_order_acquire);
    }
    return number >= oldestKept() ? std::optional(std::bit_cast<LoggedCall>(words)) : std::nullopt;
  }

 private:
  using Words = std::array<std::uint64_t, 4>;

  std::atomic<std::uint64_t>& count_;
  CallRing<Depth>& entries_;
};

}  // namespace tutti
