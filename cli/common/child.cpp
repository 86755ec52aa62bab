#include "common/child.h"

#include <fcntl.h>
#include <poll.h>

#include <array>
#include <optional>
#include <thread>

#include "base/error.h"
#include "base/os/system.h"
#include "base/waiting.h"
#include "common/process.h"

namespace tutti::cli {
namespace {

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    checkSystem(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
    reading = FileDescriptor(ends[0]);
    writing = FileDescriptor(ends[1]);
  }

  void close() {
    reading = {};
    writing = {};
  }

  void takeInto(std::string& all) {
    constexpr std::size_t kMostKept = std::size_t{1} << 20;
    std::array<char, 4096> bytes{};
    const ssize_t count = read(reading.get(), bytes.data(), bytes.size());
    if (count <= 0) return close();
    if (all.size() < kMostKept) all.append(bytes.data(), count);
  }

  FileDescriptor reading;
  FileDescriptor writing;
};

[[noreturn]] void becomeChild(Pipe& output, Pipe& errors, const std::function<int()>& work) {
  int status = 1;
  try {
    checkSystem(dup2(output.writing.get(), STDOUT_FILENO), "redirect output");
    checkSystem(dup2(errors.writing.get(), STDERR_FILENO), "redirect errors");
    output.close();
    errors.close();
    checkSystem(dup2(open("/dev/null", O_RDONLY | O_CLOEXEC), STDIN_FILENO), "redirect input");
    status = work();
  } catch (const std::exception&) {
    std::fprintf(stderr, "%s\n", currentError().what());
  }
  std::fflush(nullptr);
  _exit(status);
}

std::optional<int> statusBy(Clock::time_point deadline, pid_t child) {
  int status = 0;
  while (waitpid(child, &status, WNOHANG) == 0) {
    if (Clock::now() >= deadline) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return status;
}

}  // namespace

ChildOutcome runChild(std::chrono::duration<double> limit, const std::function<int()>& work) {
  const Clock::time_point deadline = Clock::now() + std::chrono::duration_cast<Duration>(limit);
  Pipe output;
  Pipe errors;
  const pid_t child = forkChild();
  if (child == 0) becomeChild(output, errors, work);
  output.writing = {};
  errors.writing = {};

  ChildOutcome outcome;
  while ((output.reading || errors.reading) && Clock::now() < deadline) {
    std::array<pollfd, 2> watched{{{output.reading.get(), POLLIN, 0}, {errors.reading.get(), POLLIN, 0}}};
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
    poll(watched.data(), watched.size(), std::max(static_cast<int>(left.count()), 0));
    if (watched[0].revents != 0) output.takeInto(outcome.output);
    if (watched[1].revents != 0) errors.takeInto(outcome.errors);
  }

  const std::optional<int> status = statusBy(deadline, child);
  if (!status) {
    kill(child, SIGKILL);
    // One that is stuck inside a driver may never die.
    statusBy(Clock::now() + std::chrono::seconds(1), child);
    outcome.trouble = text("did not end within {:g} s", limit.count());
  } else if (*status != 0) {
    outcome.trouble = describeEnding(*status);
  }
  return outcome;
}

}  // namespace tutti::cli
