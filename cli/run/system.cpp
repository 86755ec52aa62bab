#include "system.h"

#include <poll.h>

#include <cerrno>
#include <system_error>

namespace tutti::cli::run {

int check(int result, const char* action) {
  if (result >= 0) return result;
  const int error = errno;
  throw std::system_error(error, std::generic_category(), std::string("cannot ") + action);
}

bool writeAll(int descriptor, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = write(descriptor, text.data(), text.size());
    if (written >= 0) {
      text.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{descriptor, POLLOUT, 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

void say(const std::string& message) { writeAll(STDERR_FILENO, "tutti run: " + message + "\n"); }

int report(const std::exception& error) {
  say(error.what());
  const auto* failure = dynamic_cast<const Failure*>(&error);
  return failure != nullptr ? failure->status() : kCannotSetUp;
}

}  // namespace tutti::cli::run
