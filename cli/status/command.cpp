#include "command.h"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdio>
#include <thread>

#include "common/escape.h"
#include "common/process.h"
#include "common/terminal.h"
#include "common/usage.h"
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

std::string look(const Options& options) {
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
    const std::string page = look(options);
    print(options.json ? page : isTerminal(STDOUT_FILENO) ? redrawn(page, interval) : page + '\n');
    std::this_thread::sleep_for(interval);
  }
}

}  // namespace
}  // namespace status

int statusCommand(std::span<char*> arguments) {
  return exitStatusOf("tutti status", [&] {
    const std::optional<status::Options> options = status::parseOptions(arguments);
    if (options && options->watch) status::watch(*options, *options->watch);
    if (options) status::print(status::look(*options));
    return 0;
  });
}

}  // namespace tutti::cli
