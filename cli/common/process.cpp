#include "common/process.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/prctl.h>

#include <cstdio>
#include <cstring>

#include "common/escape.h"

namespace tutti::cli {

// Unlike ignoring or blocking the signal, a handler does not outlast an exec.
void surviveFileSizeLimit() {
  if (std::signal(SIGXFSZ, [](int) {}) == SIG_IGN) std::signal(SIGXFSZ, SIG_IGN);
}

pid_t forkChild() {
  std::fflush(nullptr);
  std::signal(SIGCHLD, SIG_DFL);  // An inherited SIG_IGN would discard the child's status.
  const pid_t parent = getpid();
  const pid_t child = checkSystem(fork(), "start a process");
  if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)) _exit(1);
  return child;
}

int waitForChild(pid_t child) {
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  return status;
}

std::string describeEnding(int status) {
  if (WIFSIGNALED(status)) return text("died of signal {} ({})", WTERMSIG(status), strsignal(WTERMSIG(status)));
  return text("exited with status {}", WEXITSTATUS(status));
}

bool writeAll(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(descriptor, bytes.data(), bytes.size());
    if (written >= 0) {
      bytes.remove_prefix(written);
    } else if (errno == EAGAIN) {
      pollfd writable{descriptor, POLLOUT, 0};
      poll(&writable, 1, -1);
    } else if (errno != EINTR) {
      return false;
    }
  }
  return true;
}

bool writesWereKept(int descriptor) {
  const int copy = fcntl(descriptor, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  return copy < 0 || close(copy) == 0;
}

void flushOutput() {
  checkSystem(std::fflush(stdout) == 0 && writesWereKept(STDOUT_FILENO) ? 0 : -1, "write the output");
  if (std::ferror(stdout) != 0) fail(Status::SystemError, "cannot write the output");
}

void writeFile(const FileDescriptor& file, std::string_view path, std::string_view bytes) {
  if (file && writeAll(file.get(), bytes) && writesWereKept(file.get())) return;
  const int reason = errno;
  fail(Status::SystemError, "cannot write {}: {}", printable(path), std::generic_category().message(reason));
}

std::filesystem::path installedTree() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path().parent_path();
}

}  // namespace tutti::cli
