// Starts rank processes and watches them. They are kept between jobs, because starting CUDA takes a second. This
// process never calls CUDA or the library, so it can always fork more.
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "job_control.h"

namespace conformance {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kMaxHangs = 3;
constexpr long kPollNanoseconds = 20'000'000;
constexpr useconds_t kGraceMicroseconds = 300'000;

int hangs = 0;

struct Unmap {
  void operator()(JobControl* control) const { munmap(control, sizeof(JobControl)); }
};

std::unique_ptr<JobControl, Unmap> makeControl() {
  void* memory = mmap(nullptr, sizeof(JobControl), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  std::unique_ptr<JobControl, Unmap> control(new (memory) JobControl);
  for (sem_t& start : control->start) sem_init(&start, 1, 0);
  sem_init(&control->done, 1, 0);
  return control;
}

int divideUp(int total, int each) { return (total + each - 1) / each; }

Clock::time_point nextDeadline() { return Clock::now() + std::chrono::seconds(configuration().hangSeconds); }

class Workers {
 public:
  explicit Workers(std::string memory) : memory_(std::move(memory)) {}
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;

  bool lackBackend() const { return control_->noBackend; }

  std::string run(const JobSpec& spec) {
    const int processes = divideUp(spec.ranks, spec.ranksPerProcess);
    prepare(spec);
    while (std::ssize(pids_) < processes) spawn();
    for (int process = 0; process < processes; ++process) sem_post(&control_->start[process]);

    const std::string trouble = watch(processes);
    if (trouble.empty()) {
      pthread_barrier_destroy(&control_->barrier);
      // Processes that are on their way out may still report. stop() collects it all.
      return spec.exitAfterwards ? "" : takeReports();
    }
    const std::string positions = whereRanksAre();
    killAll();
    std::string report = takeReports() + trouble + positions;
    control_ = makeControl();
    return report;
  }

  std::string stop() {
    control_->spec.stop = true;
    for (size_t process = 0; process < pids_.size(); ++process) sem_post(&control_->start[process]);
    std::string trouble;
    const auto deadline = nextDeadline();
    while (std::any_of(pids_.begin(), pids_.end(), [](pid_t pid) { return pid != 0; })) {
      if (Clock::now() > deadline) {
        trouble += "a process hung while exiting\n";
        break;
      }
      usleep(1000);
      trouble += reap(true);
    }
    killAll();
    return takeReports() + trouble;
  }

 private:
  void prepare(const JobSpec& spec) {
    control_->spec = spec;
    for (RankState& rank : control_->ranks) {
      rank.activity[0] = '\0';
      rank.call = nullptr;
      rank.finished = false;
    }
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&control_->barrier, &shared, divideUp(spec.ranks, spec.ranksPerThread));
  }

  void spawn() {
    std::fflush(nullptr);
    const pid_t pid = fork();
    if (pid < 0) throw std::runtime_error(std::string("fork: ") + std::strerror(errno));
    if (pid == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      runJobs(*control_, static_cast<int>(pids_.size()), memory_);
    }
    pids_.push_back(pid);
  }

  bool waitBrieflyForOne() {
    timespec until{};
    clock_gettime(CLOCK_REALTIME, &until);
    until.tv_nsec += kPollNanoseconds;
    until.tv_sec += until.tv_nsec / std::nano::den;
    until.tv_nsec %= std::nano::den;
    return sem_timedwait(&control_->done, &until) == 0;
  }

  // Returns why the job did not come to its end, if it did not.
  std::string watch(int processes) {
    uint64_t seen = control_->progress;
    auto deadline = nextDeadline();
    while (processes > 0) {
      if (waitBrieflyForOne()) {
        --processes;
        continue;
      }
      if (std::string deaths = reap(control_->spec.exitAfterwards); !deaths.empty()) return deaths;
      if (control_->abandoned) {
        usleep(kGraceMicroseconds);  // The other ranks may have something to say too.
        return "the job was abandoned\n";
      }
      if (const uint64_t progress = control_->progress; progress != seen) {
        seen = progress;
        deadline = nextDeadline();
      } else if (Clock::now() > deadline) {
        ++hangs;
        return "hang: no progress for " + std::to_string(configuration().hangSeconds) + " s\n";
      }
    }
    return {};
  }

  std::string reap(bool mayExit) {
    std::string deaths;
    for (size_t process = 0; process < pids_.size(); ++process) {
      int status = 0;
      if (pids_[process] == 0 || waitpid(pids_[process], &status, WNOHANG) <= 0) continue;
      pids_[process] = 0;
      if (status == 0 && mayExit) continue;
      deaths += "process " + std::to_string(process);
      deaths += WIFSIGNALED(status) ? std::string(" died: ") + strsignal(WTERMSIG(status))
                                    : " exited with status " + std::to_string(WEXITSTATUS(status));
      deaths += '\n';
    }
    return deaths;
  }

  void killAll() {
    std::erase(pids_, 0);
    for (const pid_t pid : pids_) kill(pid, SIGKILL);
    for (const pid_t pid : pids_) waitpid(pid, nullptr, 0);
    pids_.clear();
  }

  std::string takeReports() {
    std::string text;
    const int count = control_->reportCount.exchange(0);
    for (int i = 0; i < std::min(count, kMaxReports); ++i) text.append(control_->reports[i].data()).append("\n");
    if (count > kMaxReports) text += "and " + std::to_string(count - kMaxReports) + " more\n";
    return text;
  }

  std::string whereRanksAre() const {
    std::string text;
    for (int rank = 0; rank < control_->spec.ranks; rank += control_->spec.ranksPerThread) {
      const RankState& state = control_->ranks[rank];
      text.append("  rank ").append(std::to_string(rank)).append(state.finished ? " has finished" : " is running");
      if (state.activity[0] != '\0' && !state.finished) text.append(" ").append(state.activity.data());
      if (const char* call = state.call; call != nullptr && !state.finished) text.append(", at ").append(call);
      text += '\n';
    }
    return text;
  }

  std::string memory_;
  std::unique_ptr<JobControl, Unmap> control_ = makeControl();
  std::vector<pid_t> pids_;  // 0 once reaped
};

Workers& keptWorkers() {
  // Never destroyed: a rank process that exits still reports to its JobControl.
  static Workers& workers = *new Workers(configuration().memory);
  return workers;
}

JobSpec specFor(const TestCase& test, int ranks, const std::vector<uint64_t>& arguments) {
  const Layout layout = configuration().layout;
  JobSpec spec{.rankBody = test.rankBody,
               .teamBody = test.teamBody,
               .ranks = ranks,
               .ranksPerProcess = layout == Layout::Processes ? 1
                                  : layout == Layout::Mixed   ? 2
                                                              : ranks,
               .ranksPerThread = layout == Layout::Grouped ? ranks : 1,
               .joined = test.job.joined,
               .exitAfterwards = test.job.fresh,
               .arenaBytes = test.job.arenaBytes,
               .argumentCount = std::min(arguments.size(), kMaxArguments)};
  std::copy_n(arguments.begin(), spec.argumentCount, spec.arguments.begin());
  return spec;
}

}  // namespace

std::string runJob(const TestCase& test, int ranks, const std::vector<uint64_t>& arguments) {
  if (hangs >= kMaxHangs) return "not run, after " + std::to_string(hangs) + " hangs\n";
  const JobSpec spec = specFor(test, ranks, arguments);
  if (!test.job.fresh) return keptWorkers().run(spec);
  Workers workers(test.job.hostBackend ? "host" : configuration().memory);
  const std::string report = workers.run(spec);
  return report + workers.stop();
}

std::string stopWorkers() { return keptWorkers().stop(); }

bool backendIsAvailable() {
  const std::string report = keptWorkers().run({.ranks = 1});
  if (!report.empty()) throw std::runtime_error("the back end did not start:\n" + report);
  return !keptWorkers().lackBackend();
}

}  // namespace conformance
