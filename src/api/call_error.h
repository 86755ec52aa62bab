// The message of the error that a thread's latest call gave it.
#pragma once

#include <array>
#include <string_view>

namespace tutti::api {

// NCCL keeps one last error for the process, so a thread that asks why its call failed may get the message of another
// thread's call. This keeps the thread's own message until it makes another call.
class CallError {
 public:
  // An array, since the main thread's static destructors may make calls after its thread_local objects are gone.
  using Text = std::array<char, 2048>;

  static void clear() { size = 0; }
  static void set(std::string_view message) { size = message.copy(text.data(), text.size()); }
  // Empty if the latest call gave no error.
  static std::string_view message() { return {text.data(), size}; }

 private:
  static constinit thread_local inline Text text{};
  static constinit thread_local inline std::size_t size = 0;
};

}  // namespace tutti::api
