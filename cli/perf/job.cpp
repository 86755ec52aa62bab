#include "perf/job.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <exception>
#include <list>
#include <memory>
#include <string>
#include <thread>

#include "common/input.h"
#include "common/process.h"

namespace tutti::cli::perf {
namespace {

using Body = std::function<int(Member&)>;

std::string nameRanks(int first, int count) {
  if (count == 1) return "rank " + std::to_string(first);
  return "ranks " + std::to_string(first) + "-" + std::to_string(first + count - 1);
}

thread_local std::string threadName = "a library thread";

// Ranks leave their exceptions uncaught and so end here with no unwinding: destructors that free GPU memory or a
// communicator could wait for ever on peers that are inside a collective.
[[noreturn]] void endFailedProcess() {
  try {
    if (const std::exception_ptr failure = std::current_exception()) std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", threadName.c_str(), error.what());
    std::fflush(stdout);
    _exit(kFailureExit);
  } catch (...) {
    std::abort();
  }
  std::abort();
}

[[noreturn]] void runProcess(TeamState& state, const Job& job, int process, const Body& body) noexcept {
  std::set_terminate(endFailedProcess);
  const JobShape& shape = job.shape;
  threadName = nameRanks(process * shape.ranksPerProcess(), shape.ranksPerProcess());
  std::unique_ptr<World> world;
  try {
    const int shapeKey = shape.threadsPerProcess * (kMaxRanksOnOneHost + 1) + shape.ranksPerThread;
    if (job.launcher) world = std::make_unique<World>(*job.launcher, shapeKey);
  } catch (...) {
    endFailedProcess();
  }
  std::vector<std::thread> threads;
  threads.reserve(shape.threadsPerProcess);
  for (int thread = 0; thread < shape.threadsPerProcess; ++thread) {
    threads.emplace_back([&, thread] {
      Member member(state, world.get(), shape, process * shape.threadsPerProcess + thread);
      threadName = nameRanks(member.firstRank(), shape.ranksPerThread);
      const int code = body(member);
      // A launcher may kill the job once any process fails, so none ends before all have written their output.
      flushOutput();
      state.exitCode = member.maximum(code);
    });
  }
  for (std::thread& thread : threads) thread.join();
  world.reset();
  state.processFinished[process] = true;
  std::exit(0);
}

// A child that is killed if it is still running when this goes.
class Worker {
 public:
  Worker(int process, const std::function<void()>& run) : process_(process) {
    std::array<int, 2> ends{};
    checkSystem(pipe2(ends.data(), O_CLOEXEC), "open a pipe");
    exitPipe_ = FileDescriptor(ends[0]);
    const FileDescriptor heldByChild(ends[1]);
    pid_ = forkChild();
    if (pid_ == 0) run();
  }
  ~Worker() {
    if (pid_ == 0) return;
    kill(pid_, SIGKILL);
    waitForChild(pid_);
  }

  int process() const { return process_; }
  // Closes when the child ends.
  const FileDescriptor& exitPipe() const { return exitPipe_; }

  // Says how the child failed, or nothing if it did not.
  std::string reap(const TeamState& state) {
    const std::string who = "(pid " + std::to_string(pid_) + ") ";
    const int status = waitForChild(std::exchange(pid_, 0));
    if (status != 0) return who + describeEnding(status);
    return state.processFinished[process_] ? "" : who + "exited early";
  }

 private:
  int process_;
  pid_t pid_ = 0;
  FileDescriptor exitPipe_;
};

class Supervisor {
 public:
  explicit Supervisor(const Job& job) : job_(job) {
    void* mapped = mmap(nullptr, sizeof(TeamState), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    checkSystem(mapped == MAP_FAILED ? -1 : 0, "map shared memory");
    state_.reset(static_cast<TeamState*>(mapped));
  }

  int run(const Body& body) {
    for (int process = 0; process < job_.shape.processes; ++process) {
      if (job_.launcher && process != job_.launcher->process) continue;
      workers_.emplace_back(process, [&] { runProcess(*state_, job_, process, body); });
    }
    while (!workers_.empty()) {
      sleepUntilSomethingEnds();
      collectEnded();
      checkProgress();
    }
    return state_->exitCode;
  }

 private:
  struct Unmap {
    void operator()(TeamState* state) const { munmap(state, sizeof(TeamState)); }
  };

  static bool closed(const FileDescriptor& descriptor) {
    pollfd request{descriptor.get(), POLLIN, 0};
    return poll(&request, 1, 0) > 0;
  }

  void sleepUntilSomethingEnds() const {
    constexpr int kProgressCheckMilliseconds = 200;
    std::vector<pollfd> requests;
    requests.reserve(workers_.size());
    for (const Worker& worker : workers_) requests.push_back({worker.exitPipe().get(), POLLIN, 0});
    poll(requests.data(), requests.size(), job_.timeoutSeconds > 0 ? kProgressCheckMilliseconds : -1);
  }

  // Names every process that has failed by now, since the first death may already have caused others.
  void collectEnded() {
    std::string failures;
    workers_.remove_if([&](Worker& worker) {
      if (!closed(worker.exitPipe())) return false;
      const std::string failure = worker.reap(*state_);
      if (!failure.empty()) failures += nameProcess(worker.process()) + " " + failure + "; ";
      return true;
    });
    if (!failures.empty()) throw std::runtime_error(failures + "the job was stopped");
  }

  void checkProgress() {
    const std::uint32_t arrivals = state_->arrivals;
    if (std::exchange(arrivalsSeen_, arrivals) != arrivals) sinceProgress_ = Stopwatch();
    if (job_.timeoutSeconds == 0 || workers_.empty() || sinceProgress_.seconds() < job_.timeoutSeconds) return;
    throw std::runtime_error("timeout: no progress for " + std::to_string(job_.timeoutSeconds) +
                             " s; the job was stopped");
  }

  std::string nameProcess(int process) const {
    return nameRanks(process * job_.shape.ranksPerProcess(), job_.shape.ranksPerProcess());
  }

  const Job& job_;
  std::unique_ptr<TeamState, Unmap> state_;
  std::list<Worker> workers_;
  std::uint32_t arrivalsSeen_ = 0;
  Stopwatch sinceProgress_;
};

}  // namespace

int runJob(const Job& job, const Body& body) { return Supervisor(job).run(body); }

}  // namespace tutti::cli::perf
