#include "job.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <chrono>
#include <future>

#include "descendants.h"
#include "keeper.h"
#include "line_relay.h"

namespace tutti::cli::run {
namespace {

// After a request to end, output that nobody is reading holds us up no longer than this.
constexpr std::chrono::seconds kLastOutputWait{2};

RankSetup prepareThisProcess(const Program& program) {
  adoptOrphans();
  RankSetup setup{program, {}, {}};
  checkSystem(getrlimit(RLIMIT_NOFILE, &setup.fileLimit), "read the limit on open files");
  raiseDescriptorLimit();
  std::signal(SIGCHLD, SIG_DFL);  // Were it ignored, exit statuses would be discarded.
  sigset_t blocked = handledSignals();
  sigaddset(&blocked, SIGPIPE);
  pthread_sigmask(SIG_BLOCK, &blocked, &setup.signalMask);
  return setup;
}

// Returns the end to write to.
FileDescriptor addFeed(std::vector<Feed>& feeds, int destination) {
  std::array<int, 2> ends{};
  checkSystem(pipe2(ends.data(), O_CLOEXEC), "open a pipe for each rank");
  feeds.push_back({FileDescriptor(ends[0]), destination});
  return FileDescriptor(ends[1]);
}

struct Ending {
  int keeperOutcome = 0;
  bool requested = false;
};

Ending forwardSignals(pid_t keeper) {
  const sigset_t handled = handledSignals();
  Ending ending;
  while (waitpid(keeper, &ending.keeperOutcome, WNOHANG) == 0) {
    const int signal = sigwaitinfo(&handled, nullptr);
    if (signal < 0 || signal == SIGCHLD) continue;
    kill(keeper, signal);
    ending.requested = ending.requested || isTermination(signal);
    if (signal == SIGTSTP) raise(SIGSTOP);
  }
  return ending;
}

std::string readVerdict(const FileDescriptor& keeper) {
  std::array<char, 1024> text{};
  recv(keeper.get(), text.data(), text.size() - 1, MSG_DONTWAIT);
  return text.data();
}

}  // namespace

int runJob(const Program& program, int ranks, bool keepGoing) {
  RankSetup setup = prepareThisProcess(program);
  setup.keepGoing = keepGoing;
  setJobVariables(ranks);
  std::vector<Feed> feeds;
  std::vector<RankOutput> pipes(ranks);
  for (RankOutput& rank : pipes) rank = {addFeed(feeds, STDOUT_FILENO), addFeed(feeds, STDERR_FILENO)};
  std::array<int, 2> ends{};
  checkSystem(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()), "open a socket pair");
  FileDescriptor toKeeper(ends[0]);
  FileDescriptor toLauncher(ends[1]);

  const pid_t keeper = checkSystem(fork(), "start the ranks");
  if (keeper == 0) {
    toKeeper = {};
    feeds.clear();
    _exit(keepRanks(setup, std::move(pipes), toLauncher));
  }
  toLauncher = {};
  pipes.clear();

  // On a thread of its own, so that a slow reader cannot delay a signal.
  std::future<bool> relay = std::async(std::launch::async, relayLines, std::move(feeds));
  const Ending ending = forwardSignals(keeper);
  killDescendants();
  const bool keeperKilled = WIFSIGNALED(ending.keeperOutcome);
  const int status = keeperKilled ? kSignalBase + WTERMSIG(ending.keeperOutcome) : WEXITSTATUS(ending.keeperOutcome);

  const sigset_t handled = handledSignals();
  pthread_sigmask(SIG_UNBLOCK, &handled, nullptr);
  if (ending.requested && relay.wait_for(kLastOutputWait) == std::future_status::timeout) _exit(status);
  const bool passedOnAll = relay.get();
  if (!passedOnAll) say("some of the ranks' output was lost");
  const std::string verdict = keeperKilled ? "the ranks' parent was killed; stopped the ranks" : readVerdict(toKeeper);
  if (!verdict.empty()) say(verdict);
  return status == 0 && !passedOnAll ? kCannotSetUp : status;
}

}  // namespace tutti::cli::run
