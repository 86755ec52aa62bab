#include "line_relay.h"

#include <poll.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <optional>
#include <string>

namespace tutti::cli::run {
namespace {

// A longer line is passed on in pieces, which bounds the memory that a pipe can take.
constexpr size_t kLongestLine = size_t{1} << 20;
constexpr size_t kReadSize = size_t{1} << 16;

bool outputAndErrorsShareAFile() {
  struct stat output {};
  struct stat errors {};
  return fstat(STDOUT_FILENO, &output) == 0 && fstat(STDERR_FILENO, &errors) == 0 && output.st_dev == errors.st_dev &&
         output.st_ino == errors.st_ino;
}

// A carriage return ends a line too, so that progress bars move; but not as the last byte, which a newline may follow.
size_t lengthOfWholeLines(std::string_view text) {
  if (text.ends_with('\r')) text.remove_suffix(1);
  const size_t last = text.find_last_of("\n\r");
  return last == std::string_view::npos ? 0 : last + 1;
}

class Relay {
 public:
  explicit Relay(std::vector<RelayedPipe> relayedPipes)
      : relayedPipes_(std::move(relayedPipes)), unsent_(relayedPipes_.size()) {}

  bool run() {
    std::vector<pollfd> watched(relayedPipes_.size());
    while (std::ranges::any_of(relayedPipes_, [](const RelayedPipe& relayed) { return relayed.source.get() >= 0; })) {
      for (size_t relayed = 0; relayed < relayedPipes_.size(); ++relayed)
        watched[relayed] = {relayedPipes_[relayed].source.get(), POLLIN, 0};
      if (poll(watched.data(), watched.size(), -1) < 0 && errno != EINTR) return false;
      for (size_t relayed = 0; relayed < relayedPipes_.size(); ++relayed) {
        if (watched[relayed].revents != 0) pump(relayed);
      }
    }
    // The launcher's verdict follows, and needs a line of its own.
    if (unfinishedLine(STDERR_FILENO)) writeAll(STDERR_FILENO, "\n");
    for (const int destination : {STDOUT_FILENO, STDERR_FILENO}) {
      if (!writesWereKept(destination)) noteLoss(destination, errno);
    }
    return !hasLost_;
  }

 private:
  void pump(size_t relayed) {
    std::string& unsent = unsent_[relayed];
    const ssize_t count = read(relayedPipes_[relayed].source.get(), chunk_.data(), chunk_.size());
    if (count < 0 && errno == EINTR) return;
    const bool ended = count <= 0;
    if (!ended) unsent.append(chunk_.data(), count);
    size_t length = lengthOfWholeLines(unsent);
    if (ended || unsent.size() - length > kLongestLine) length = unsent.size();
    const bool isRead = length == 0 || deliver(relayed, std::string_view(unsent).substr(0, length));
    unsent.erase(0, length);
    if (ended || !isRead) relayedPipes_[relayed].source = {};
  }

  // False if the reader has gone.
  bool deliver(size_t relayed, std::string_view text) {
    const int destination = relayedPipes_[relayed].destination;
    std::optional<size_t>& unfinished = unfinishedLine(destination);
    if (unfinished && *unfinished != relayed) writeAll(destination, "\n");
    unfinished = text.ends_with('\n') ? std::nullopt : std::optional(relayed);
    if (writeAll(destination, text)) return true;
    if (errno == EPIPE || errno == ECONNRESET) return false;
    // A caller who has closed a descriptor does not want that output.
    if (errno != EBADF) noteLoss(destination, errno);
    return true;
  }

  void noteLoss(int destination, int error) {
    if (std::exchange(hasLost_, true)) return;
    if (std::exchange(unfinishedLine(STDERR_FILENO), std::nullopt)) writeAll(STDERR_FILENO, "\n");
    say(text("cannot write the ranks' standard {}: {}. The job goes on",
             destination == STDOUT_FILENO ? "output" : "error", std::generic_category().message(error)));
  }

  // The pipe, if any, that has left a line open there.
  std::optional<size_t>& unfinishedLine(int destination) {
    return unfinished_[destination == STDERR_FILENO && !sharedFile_ ? 1 : 0];
  }

  std::vector<RelayedPipe> relayedPipes_;
  std::vector<std::string> unsent_;
  std::vector<char> chunk_ = std::vector<char>(kReadSize);
  std::array<std::optional<size_t>, 2> unfinished_;
  bool hasLost_ = false;
  bool sharedFile_ = outputAndErrorsShareAFile();
};

}  // namespace

bool relayLines(std::vector<RelayedPipe> relayedPipes) { return Relay(std::move(relayedPipes)).run(); }

}  // namespace tutti::cli::run
