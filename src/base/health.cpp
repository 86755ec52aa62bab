#include "base/health.h"

#include "base/timeouts.h"
#include "base/waiting.h"

namespace tutti {

void Health::report(const Error& error) {
  if (!claimed_.exchange(true)) {
    std::string_view(error.what()).copy(message_.data(), message_.size() - 1);
    status_.store(error.status(), std::memory_order_release);
    return;
  }
  // The rank that came first may die while it writes.
  const auto deadline = Clock::now() + timeouts::kFailureMessage;
  Doorbell unused{};
  for (Waiter waiter(unused, true); !failed(); waiter.pause(std::chrono::milliseconds(1))) {
    if (Clock::now() > deadline) status_.store(error.status(), std::memory_order_release);
  }
}

void Health::raise() const { throw failure(); }

}  // namespace tutti
