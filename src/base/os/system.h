// The threads and the identity of this process.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <functional>
#include <string>
#include <thread>

namespace tutti {

class Settings;

// Starts a named thread that takes none of the program's signals.
std::jthread startThread(const char* name, std::function<void(const std::stop_token&)> body);

std::uint64_t randomWord();
std::uint64_t hashText(std::string_view value);
// Random, and new in a forked child. Unlike processToken() it makes no system call.
std::uint64_t forkSalt();
// Differs between any two processes, a parent and its forked child included.
std::uint64_t processToken();
// Equal for processes under one kernel.
std::uint64_t machineToken();
// Equal for processes that can reach each other's local sockets.
std::uint64_t networkToken();
// Equal for processes that are to share memory. They pass it over local sockets, so an equal NCCL_HOSTID cannot join
// processes that those do not reach.
std::uint64_t hostToken(const Settings& settings);
std::string hostName();
// Equal for processes that know each other by the same process ids.
std::uint64_t pidNamespace();
// Tells apart the threads of one process, without a system call.
inline int threadId() {
  static constinit thread_local int known = 0;
  if (known == 0) known = gettid();
  return known;
}

}  // namespace tutti
