// The command line of `tutti status`.
#pragma once

#include <optional>
#include <string>

#include "monitor/status_snapshot.h"

namespace tutti::cli::status {

inline constexpr std::size_t kMostCalls = 2048;

struct Options {
  std::optional<int> pid;
  std::size_t calls = 3;
  std::optional<Seconds> watch;
  std::optional<std::string> trace;
  bool all = false;
  bool json = false;
};

}  // namespace tutti::cli::status
