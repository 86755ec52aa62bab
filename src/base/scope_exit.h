#pragma once

#include <utility>

namespace tutti {

// Runs an action, which must not throw, when the scope ends in any way: `const ScopeExit close([&] { ... });`.
template <class Action>
class ScopeExit {
 public:
  explicit ScopeExit(Action action) : action_(std::move(action)) {}
  ScopeExit(const ScopeExit&) = delete;
  ScopeExit& operator=(const ScopeExit&) = delete;
  ~ScopeExit() { action_(); }

 private:
  Action action_;
};

}  // namespace tutti
