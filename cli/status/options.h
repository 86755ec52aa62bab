// The command line of `tutti status`.
#pragma once

#include <charconv>
#include <climits>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "control/survey.h"

namespace tutti::cli::status {

inline constexpr std::size_t kMostCalls = 2048;

inline constexpr const char* kHelp =
    R"(Show your running Tutti jobs on this machine: who is stuck on whom, and who is late.
Usage: tutti status [OPTIONS]

Options:
  -p, --pid P            Show only the job that process P is part of
  -c, --calls N          Show each rank's last N calls (default 3)
  -a, --all              List every process, communicator and rank instead of summarising
  -w, --watch [SECONDS]  Look again every SECONDS (default 1) until interrupted
      --json             Print JSON, one line for each look
      --trace FILE       Also save the recent calls as a trace for Perfetto or chrome://tracing
  -h, --help             Print this help

Examples:
  tutti status
  tutti status --watch 0.5 --pid 4711
  tutti status --json | jq '.jobs[].communicators[].straggler'
  tutti status --trace calls.json

The exit status is 0 however the jobs are doing, 1 if the output cannot be made and 2 for bad usage.
)";

struct Options {
  std::optional<int> pid;
  std::size_t calls = 3;
  std::optional<Seconds> watch;
  std::optional<std::string> trace;
  bool all = false;
  bool json = false;
  bool help = false;
};

// Fails with Status::InvalidUsage.
class OptionParser {
 public:
  explicit OptionParser(std::span<char*> arguments) : rest_(arguments) {}

  Options parse() {
    Options options;
    while (!rest_.empty()) {
      readName();
      readOption(options);
      if (attached_) fail(Status::InvalidUsage, "{} takes no value", name_);
    }
    if (options.watch && options.trace) fail(Status::InvalidUsage, "--trace cannot be combined with --watch");
    return options;
  }

 private:
  void readName() {
    name_ = takeWord();
    if (const std::size_t equals = name_.find('='); name_.starts_with("--") && equals != std::string_view::npos) {
      attached_ = name_.substr(equals + 1);
      name_ = name_.substr(0, equals);
    }
  }

  void readOption(Options& options) {
    if (name_ == "--pid" || name_ == "-p") {
      options.pid = takeNumber(1, INT_MAX);
    } else if (name_ == "--calls" || name_ == "-c") {
      options.calls = takeNumber<std::size_t>(0, kMostCalls);
    } else if (name_ == "--watch" || name_ == "-w") {
      const bool given = attached_ || (!rest_.empty() && rest_.front()[0] != '-');
      options.watch = Seconds(given ? takeNumber(0.01, 86400.0) : 1.0);
    } else if (name_ == "--trace") {
      options.trace = takeValue();
    } else if (name_ == "--all" || name_ == "-a") {
      options.all = true;
    } else if (name_ == "--json") {
      options.json = true;
    } else if (name_ == "--help" || name_ == "-h") {
      options.help = true;
    } else {
      fail(Status::InvalidUsage, "'{}' is not an option", name_);
    }
  }

  std::string_view takeWord() {
    const std::string_view word = rest_.front();
    rest_ = rest_.subspan(1);
    return word;
  }

  std::string_view takeValue() {
    const bool follows = !attached_ && !rest_.empty() && !std::string_view(rest_.front()).starts_with("--");
    const std::string_view value = follows ? takeWord() : attached_.value_or("");
    attached_.reset();
    if (value.empty()) fail(Status::InvalidUsage, "{} needs a value", name_);
    return value;
  }

  template <class Number>
  Number takeNumber(Number least, Number most) {
    const std::string_view value = takeValue();
    Number number{};
    const auto [end, problem] = std::from_chars(value.data(), value.data() + value.size(), number);
    if (problem == std::errc() && end == value.data() + value.size() && number >= least && number <= most)
      return number;
    fail(Status::InvalidUsage, "{} takes a number from {} to {}, not '{}'", name_, least, most, value);
  }

  std::span<char*> rest_;
  std::string_view name_;
  std::optional<std::string_view> attached_;  // What follows `=`, until it is taken.
};

}  // namespace tutti::cli::status
