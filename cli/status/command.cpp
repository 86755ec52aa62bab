#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <thread>

#include "commands.h"
#include "common/escape.h"
#include "common/process.h"
#include "common/terminal.h"
#include "common/wording.h"
#include "jobs.h"
#include "json_report.h"
#include "options.h"
#include "text_report.h"

namespace tutti::cli {
namespace status {
namespace {

void print(std::string_view bytes) { checkSystem(writeAll(STDOUT_FILENO, bytes) ? 0 : -1, "write the output"); }

void saveTrace(const std::string& path, const std::string& events) {
  // Private, like the jobs that it describes.
  writeFile(FileDescriptor(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600)), path, events);
  std::fprintf(stderr, "Saved the trace as %s. Perfetto and chrome://tracing can open it.\n", printable(path).c_str());
}

std::string makeReport(const Options& options) {
  const StatusSnapshot snapshot =
      takeStatusSnapshot(options.trace ? kMostCalls : std::max<std::size_t>(options.calls, Arrivals::kWindow));
  const std::vector<Job> jobs = findJobs(snapshot, options.pid);
  if (options.trace) saveTrace(*options.trace, traceEvents(snapshot, jobs));
  if (options.json) return jsonReport(snapshot, jobs, options.calls);

  std::string page = textReport(snapshot, jobs, {options.calls, options.all, outputTakesColour()});
  if (jobs.empty()) {
    page = options.pid ? text("Process {} is not part of a Tutti job of yours.\n", *options.pid)
                       : "You have no Tutti jobs running on this machine.\n";
  }
  if (snapshot.unreadable > 0) {
    page += text("\nNot shown: {} of another version of Tutti.\n", counted(snapshot.unreadable, "communicator"));
  }
  return page;
}

// Overwrites the screen with what fits. It leaves no terminal mode changed, so a signal may end the program.
std::string redrawn(std::string_view page, Seconds interval) {
  winsize size{};
  const int rows = ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > 0 ? size.ws_row : INT_MAX;
  constexpr std::string_view kHomeWithoutWrapping = "\x1b[H\x1b[?7l";
  constexpr std::string_view kClearLine = "\x1b[2K";
  constexpr std::string_view kClearBelowAndWrap = "\x1b[J\x1b[?7h";
  std::string frame(kHomeWithoutWrapping);
  for (int row = 3; row < rows && !page.empty(); ++row) {
    const std::size_t length = page.find('\n') + 1;
    frame.append(kClearLine).append(page.substr(0, length));
    page.remove_prefix(length);
  }
  const std::size_t hidden = std::ranges::count(page, '\n');
  return text("{0}{1}\n{1}{2}Every {3:g} s; Ctrl-C ends.\n{4}", frame, kClearLine,
              hidden > 0 ? counted(hidden, "more line") + " below. " : "", interval.count(), kClearBelowAndWrap);
}

[[noreturn]] void watch(const Options& options, Seconds interval) {
  for (;;) {
    const std::string page = makeReport(options);
    print(options.json ? page : isTerminal(STDOUT_FILENO) ? redrawn(page, interval) : page + '\n');
    std::this_thread::sleep_for(interval);
  }
}

class StatusCommand : public Command {
 public:
  StatusCommand()
      : Command("tutti status",
                "Show your running Tutti jobs on this machine: who is stuck on whom, and who is late.") {
    footer(R"(Examples:
  tutti status
  tutti status --watch 0.5 --pid 4711
  tutti status --json | jq '.jobs[].communicators[].straggler'
  tutti status --trace calls.json

The exit status is 0 however the jobs are doing, 1 if the output cannot be made and 2 for bad usage.)");
    option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
    const auto add = [&](const char* names, const char* placeholder, const char* help,
                         const std::function<void(const std::string&)>& set) {
      return add_option_function<std::string>(names, set, help)->option_text(placeholder);
    };
    add("-p,--pid", "P", "Show only the job that process P is part of",
        [this](const std::string& value) { options_.pid = parseInteger("--pid", value, 1, INT_MAX); });
    add("-c,--calls", "N", "Show each rank's last N calls [3]",
        [this](const std::string& value) { options_.calls = parseInteger("--calls", value, 0, kMostCalls); });
    addSwitch(*this, "-a,--all", options_.all, "List every process, communicator and rank instead of summarising");
    add("-w,--watch", "[SECONDS]", "Refresh every SECONDS [1] until interrupted",
        [this](const std::string& value) { options_.watch = Seconds(std::stod(value)); })
        ->expected(0, 1)
        ->default_str("1")
        ->check(numberOf("seconds", 0.01, 86400));
    addSwitch(*this, "--json", options_.json, "Print JSON, one line for each snapshot");
    add("--trace", "FILE", "Also save the recent calls as a trace for Perfetto or chrome://tracing",
        [this](const std::string& value) {
          if (value.empty() || value.starts_with("--")) throw UsageError("--trace needs a file");
          options_.trace = value;
        });
  }

 private:
  int parseAndRun(std::span<char*> arguments) override {
    if (!parseArguments(*this, arguments)) return 0;
    if (options_.watch && options_.trace) throw UsageError("--trace cannot be combined with --watch");
    if (options_.watch) watch(options_, *options_.watch);
    print(makeReport(options_));
    return 0;
  }

  Options options_;
};

}  // namespace
}  // namespace status

std::unique_ptr<Command> statusCommand() { return std::make_unique<status::StatusCommand>(); }

}  // namespace tutti::cli
