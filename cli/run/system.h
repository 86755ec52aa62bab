// Descriptors, failures and messages.
#pragma once

#include <unistd.h>

#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

namespace tutti::cli::run {

// The statuses that env(1) and the shells use.
inline constexpr int kCannotSetUp = 125;
inline constexpr int kCannotRun = 126;
inline constexpr int kNotFound = 127;
inline constexpr int kSignalBase = 128;

class Failure : public std::runtime_error {
 public:
  Failure(int status, const std::string& message) : std::runtime_error(message), status_(status) {}
  [[nodiscard]] int status() const { return status_; }

 private:
  int status_;
};

class Descriptor {
 public:
  explicit Descriptor(int number = -1) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~Descriptor() { close(); }

  [[nodiscard]] int get() const { return number_; }
  void close() {
    if (number_ >= 0) ::close(std::exchange(number_, -1));
  }

 private:
  int number_;
};

// Returns a system call's result, or throws "cannot ACTION: reason" if it is negative.
int check(int result, const char* action);

// False if the descriptor takes no more.
bool writeAll(int descriptor, std::string_view text);

void say(const std::string& message);

// Says what went wrong and returns the exit status for it.
int report(const std::exception& error);

}  // namespace tutti::cli::run
