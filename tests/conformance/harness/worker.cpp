// A rank process: runs each job's body on a thread for each of its teams.
#include <algorithm>
#include <cstdlib>
#include <exception>
#include <thread>

#include "job_control.h"
#include "rank.h"

namespace conformance {
namespace {

// No one catches what a back end throws, so it arrives here with no destructor run.
[[noreturn]] void reportUncaught() {
  try {
    if (const std::exception_ptr error = std::current_exception()) std::rethrow_exception(error);
  } catch (const std::exception& error) {
    abandon(std::string("exception: ") + error.what());
  }
  abandon("std::terminate was called");
}

void runTeam(JobControl& control, Backend& backend, int firstRank) {
  const JobSpec& spec = control.spec;
  reportAs(firstRank);
  {
    Team team(control, backend, firstRank);
    team.barrier();
    if (spec.joined) team.join();
    if (spec.rankBody != nullptr) spec.rankBody(team.ranks.front());
    if (spec.teamBody != nullptr) spec.teamBody(team);
    // Freeing may wait for the whole device. But ranks that are about to exit must be able to do so one by one.
    if (!spec.exitAfterwards) team.barrier();
    note("teardown");
  }
  control.ranks[firstRank].finished = true;
}

void runTeams(JobControl& control, Backend& backend, int process) {
  const JobSpec& spec = control.spec;
  const int first = process * spec.ranksPerProcess;
  const int end = std::min(spec.ranks, first + spec.ranksPerProcess);
  std::vector<std::thread> threads;
  for (int rank = first; rank < end; rank += spec.ranksPerThread) {
    threads.emplace_back([&control, &backend, rank] { runTeam(control, backend, rank); });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

void runJobs(JobControl& control, int process, std::string memory) {
  const Configuration& config = configuration();
  if (config.oddOnCpu && process % 2 == 1) memory = "host";
  if (!config.hosts.empty()) setenv("NCCL_HOSTID", ("host" + std::to_string(config.hostOfProcess(process))).c_str(), 1);
  reportTo(control);
  std::set_terminate(reportUncaught);
  setenv("TUTTI_DEVICE", memory == "host" ? "host" : "gpu", 1);
  // Returning or unwinding from here would run the rest of the test program a second time.
  [&]() noexcept {
    const std::unique_ptr<Backend> backend = memory == "host" ? makeHostBackend() : makeGpuBackend(memory);
    if (!backend) control.noBackend = true;
    noteCall(nullptr);
    for (bool last = false; !last;) {
      if (sem_wait(&control.start[process]) != 0) continue;
      if (control.spec.stop) break;
      last = control.spec.exitAfterwards;
      if (backend) runTeams(control, *backend, process);
      sem_post(&control.done);
    }
  }();
  std::exit(0);  // Static destructors and the sanitizers' final checks are part of the test.
}

}  // namespace conformance
