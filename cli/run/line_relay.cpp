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

// A longer line is passed on in pieces, which bounds the memory that a feed can take.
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
  explicit Relay(std::vector<Feed> feeds) : feeds_(std::move(feeds)), unsent_(feeds_.size()) {}

  bool run() {
    std::vector<pollfd> watched(feeds_.size());
    while (std::ranges::any_of(feeds_, [](const Feed& feed) { return feed.source.get() >= 0; })) {
      for (size_t feed = 0; feed < feeds_.size(); ++feed) watched[feed] = {feeds_[feed].source.get(), POLLIN, 0};
      if (poll(watched.data(), watched.size(), -1) < 0 && errno != EINTR) return false;
      for (size_t feed = 0; feed < feeds_.size(); ++feed) {
        if (watched[feed].revents != 0) pump(feed);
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
  void pump(size_t feed) {
    std::string& unsent = unsent_[feed];
    const ssize_t count = read(feeds_[feed].source.get(), chunk_.data(), chunk_.size());
    if (count < 0 && errno == EINTR) return;
    const bool ended = count <= 0;
    if (!ended) unsent.append(chunk_.data(), count);
    size_t length = lengthOfWholeLines(unsent);
    if (ended || unsent.size() - length > kLongestLine) length = unsent.size();
    const bool isRead = length == 0 || deliver(feed, std::string_view(unsent).substr(0, length));
    unsent.erase(0, length);
    if (ended || !isRead) feeds_[feed].source = {};
  }

  // False if the reader has gone.
  bool deliver(size_t feed, std::string_view text) {
    const int destination = feeds_[feed].destination;
    std::optional<size_t>& unfinished = unfinishedLine(destination);
    if (unfinished && *unfinished != feed) writeAll(destination, "\n");
    unfinished = text.ends_with('\n') ? std::nullopt : std::optional(feed);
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

  // The feed, if any, that has left a line open there.
  std::optional<size_t>& unfinishedLine(int destination) {
    return unfinished_[destination == STDERR_FILENO && !sharedFile_ ? 1 : 0];
  }

  std::vector<Feed> feeds_;
  std::vector<std::string> unsent_;
  std::vector<char> chunk_ = std::vector<char>(kReadSize);
  std::array<std::optional<size_t>, 2> unfinished_;
  bool hasLost_ = false;
  bool sharedFile_ = outputAndErrorsShareAFile();
};

}  // namespace

bool relayLines(std::vector<Feed> feeds) { return Relay(std::move(feeds)).run(); }

}  // namespace tutti::cli::run
