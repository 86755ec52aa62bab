// What only a terminal gets: colour, and a line that shows progress.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <string>
#include <string_view>

#include "base/text.h"

namespace tutti::cli {

// Empty if it is not set.
inline std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

inline bool isTerminal(int descriptor) { return isatty(descriptor) != 0 && variable("TERM") != "dumb"; }

inline bool outputTakesColour() { return isTerminal(STDOUT_FILENO) && variable("NO_COLOR").empty(); }

enum class Colour { Bold = 1, Faint = 2, Red = 31, Green = 32, Yellow = 33 };

inline std::string painted(Colour colour, std::string_view words) {
  return text("\x1b[{}m{}\x1b[0m", static_cast<int>(colour), words);
}

// One line on standard error, which is rewritten as the work goes on and erased with this.
class ProgressLine {
 public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (shown_) std::fputs(kErase, stderr);
  }

  // Whether the line is old enough to be replaced. Work that is over quickly never finds it so.
  bool isDue() const { return wanted_ && std::chrono::steady_clock::now() - changed_ >= kPause; }

  // The words must be few, as a line that wraps cannot be erased.
  void show(std::string_view words) {
    if (!wanted_) return;
    std::fputs(text("{}{}", kErase, words).c_str(), stderr);
    shown_ = true;
    changed_ = std::chrono::steady_clock::now();
  }

 private:
  static constexpr const char* kErase = "\r\x1b[K";
  static constexpr std::chrono::milliseconds kPause{200};

  bool wanted_ = isTerminal(STDERR_FILENO);
  bool shown_ = false;
  std::chrono::steady_clock::time_point changed_ = std::chrono::steady_clock::now();
};

}  // namespace tutti::cli
