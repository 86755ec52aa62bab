// A rank process: runs each job's body on a thread for each of its teams.
#include <algorithm>
#include <cstdlib>
#include <exception>
#include <thread>

#include "board.h"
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

void runTeam(Board& board, Backend& backend, int firstRank) {
  const Order& order = board.order;
  reportAs(firstRank);
  {
    Team team(board, backend, firstRank);
    team.barrier();
    if (order.joined) team.join();
    if (order.rankBody != nullptr) order.rankBody(team.ranks.front());
    if (order.teamBody != nullptr) order.teamBody(team);
    // Freeing may wait for the whole device. But ranks that are about to exit must be able to do so one by one.
    if (!order.exitAfterwards) team.barrier();
    note("teardown");
  }
  board.ranks[firstRank].finished = true;
}

void runTeams(Board& board, Backend& backend, int process) {
  const Order& order = board.order;
  const int first = process * order.ranksPerProcess;
  const int end = std::min(order.ranks, first + order.ranksPerProcess);
  std::vector<std::thread> threads;
  for (int rank = first; rank < end; rank += order.ranksPerThread) {
    threads.emplace_back([&board, &backend, rank] { runTeam(board, backend, rank); });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace

void serveOrders(Board& board, int process, std::string memory) {
  const Configuration& config = configuration();
  if (config.oddOnCpu && process % 2 == 1) memory = "host";
  if (!config.hosts.empty()) setenv("NCCL_HOSTID", ("host" + std::to_string(config.hostOfProcess(process))).c_str(), 1);
  reportTo(board);
  std::set_terminate(reportUncaught);
  setenv("TUTTI_DEVICE", memory == "host" ? "host" : "gpu", 1);
  // Returning or unwinding from here would run the rest of the test program a second time.
  [&]() noexcept {
    const std::unique_ptr<Backend> backend = memory == "host" ? makeHostBackend() : makeGpuBackend(memory);
    if (!backend) board.noBackend = true;
    noteCall(nullptr);
    for (bool last = false; !last;) {
      if (sem_wait(&board.start[process]) != 0) continue;
      if (board.order.stop) break;
      last = board.order.exitAfterwards;
      if (backend) runTeams(board, *backend, process);
      sem_post(&board.done);
    }
  }();
  std::exit(0);  // Static destructors and the sanitizers' final checks are part of the test.
}

}  // namespace conformance
