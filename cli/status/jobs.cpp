#include "jobs.h"

#include <algorithm>
#include <array>
#include <fstream>
#include <iterator>
#include <map>
#include <numeric>
#include <set>
#include <tuple>

namespace tutti::cli::status {
namespace {

// Ranks wait for each other all the time, and a snapshot does not see them all at one instant.
constexpr Seconds kStuckAfter{1.0};
constexpr Seconds kIdleAfter{1.0};

bool isStuck(const RankView& rank) { return rank.wait && rank.wait->waited >= kStuckAfter; }

Seconds lastActive(const RankView& rank) {
  const std::vector<CallView> last = lastCalls(rank, 1);
  return last.empty() ? Seconds::min() : last.back().start + last.back().duration;
}

RankState stateOf(const RankView& rank, const CommunicatorView& communicator, Seconds now) {
  if (rank.presence == Presence::Left) return RankState::Left;
  if (rank.presence == Presence::Aborted) return RankState::Aborted;
  if (rank.presence >= Presence::Died) return RankState::Died;
  if (rank.stopped) return RankState::Stopped;
  if (rank.presence == Presence::Joining) return RankState::Joining;
  if (rank.presence == Presence::Revoked) return RankState::Revoked;
  if (isStuck(rank)) return RankState::Stuck;
  if (rank.isRemote) return RankState::Remote;
  if (rank.inCall || rank.wait) return RankState::Running;
  return communicator.failure || lastActive(rank) < now - kIdleAfter ? RankState::Idle : RankState::Running;
}

Condition conditionOf(const Communicator& communicator) {
  const auto has = [&](RankState state) { return std::ranges::count(communicator.ranks, state, &Rank::state) > 0; };
  if (communicator.view->failure || has(RankState::Died)) return Condition::Failed;
  if (has(RankState::Stuck)) return Condition::Stuck;
  if (has(RankState::Stopped)) return Condition::Stopped;
  if (!has(RankState::Running) && !has(RankState::Joining)) return Condition::Idle;
  return communicator.straggler ? Condition::Straggling : Condition::Running;
}

// By process and thread, since thread ids repeat across pid namespaces.
using StuckThreads = std::map<std::pair<std::uint64_t, int>, const CommunicatorView*>;

StuckThreads findStuckThreads(const StatusSnapshot& snapshot) {
  StuckThreads threads;
  for (const CommunicatorView& communicator : snapshot.communicators) {
    for (const RankView& rank : communicator.ranks) {
      const bool stuck = stateOf(rank, communicator, snapshot.taken) == RankState::Stuck;
      if (stuck && rank.inCall && !rank.isRemote) threads[{rank.peerInfo.process, rank.thread}] = &communicator;
    }
  }
  return threads;
}

Communicator examine(const CommunicatorView& view, const StuckThreads& stuckThreads, Seconds now) {
  Communicator communicator{&view, Condition::Idle, {}, Arrivals(view).straggler()};
  for (const RankView& rank : view.ranks) {
    const RankState state = stateOf(rank, view, now);
    const auto stuck = stuckThreads.find({rank.peerInfo.process, rank.thread});
    const bool elsewhere = state == RankState::Idle && stuck != stuckThreads.end() && stuck->second != &view;
    const int number = static_cast<int>(communicator.ranks.size());
    communicator.ranks.push_back({number, &rank, state, elsewhere ? stuck->second : nullptr});
  }
  communicator.condition = conditionOf(communicator);
  return communicator;
}

std::vector<std::string> readCommand(int pid) {
  std::ifstream file(text("/proc/{}/cmdline", pid));
  std::vector<std::string> words;
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  // A process that gives itself a title pads it with zeros.
  while (!words.empty() && words.back().empty()) words.pop_back();
  return words;
}

std::vector<Process> findProcesses(const std::vector<Communicator>& communicators) {
  std::map<int, bool> died;
  for (const Communicator& communicator : communicators) {
    for (const Rank& rank : communicator.ranks) {
      if (rank.view->peerInfo.pid != 0) died[rank.view->peerInfo.pid] |= rank.state == RankState::Died;
    }
  }
  std::vector<Process> processes;
  processes.reserve(died.size());
  // A dead process's pid may be another's by now.
  for (const auto& [pid, dead] : died) processes.push_back({pid, dead ? std::vector<std::string>() : readCommand(pid)});
  return processes;
}

std::vector<Cycle> findCycles(const StatusSnapshot& snapshot, const std::vector<Communicator>& communicators) {
  const auto stuck = [&](RankIndex at) { return isStuck(snapshot.communicators[at.communicator].ranks[at.rank]); };
  std::vector<Cycle> cycles;
  std::set<std::pair<std::size_t, int>> shown;
  for (const Communicator& communicator : communicators) {
    const std::size_t index = communicator.view - snapshot.communicators.data();
    for (const Rank& rank : communicator.ranks) {
      if (rank.state != RankState::Stuck || shown.contains({index, rank.number})) continue;
      Cycle cycle = findCycle(snapshot, {index, rank.number});
      if (cycle.empty() || !std::ranges::all_of(cycle, stuck)) continue;
      for (const RankIndex member : cycle) shown.emplace(member.communicator, member.rank);
      cycles.push_back(std::move(cycle));
    }
  }
  return cycles;
}

// Gives each communicator a label that it shares with the others of its job.
std::vector<std::size_t> labelByJob(const StatusSnapshot& snapshot) {
  std::vector<std::size_t> labels(snapshot.communicators.size());
  std::iota(labels.begin(), labels.end(), 0);
  std::map<std::uint64_t, std::size_t> firstOfProcess;
  for (std::size_t index = 0; index < labels.size(); ++index) {
    for (const RankView& rank : snapshot.communicators[index].ranks) {
      if (rank.isRemote) continue;
      const std::size_t theirs = labels[firstOfProcess.emplace(rank.peerInfo.process, index).first->second];
      const std::size_t ours = labels[index];
      if (ours != theirs) std::ranges::replace(labels, ours, theirs);
    }
  }
  return labels;
}

bool comesFirst(const Communicator& left, const Communicator& right) {
  // Running and idle count alike, so that a live view keeps its order.
  const auto weight = [](const Communicator& one) {
    return std::tuple(std::max(one.condition, Condition::Running), one.ranks.size(), ~one.view->name);
  };
  return weight(left) > weight(right);
}

}  // namespace

const char* nameOf(RankState state) {
  constexpr std::array kNames = {"left",    "remote", "idle",    "running", "joining",
                                 "revoked", "stuck",  "stopped", "aborted", "died"};
  return kNames.at(static_cast<std::size_t>(state));
}

const char* nameOf(Condition condition) {
  constexpr std::array kNames = {"idle", "running", "straggling", "stopped", "stuck", "failed"};
  return kNames.at(static_cast<std::size_t>(condition));
}

std::vector<Job> findJobs(const StatusSnapshot& snapshot, std::optional<int> pid) {
  const std::vector<std::size_t> labels = labelByJob(snapshot);
  const StuckThreads stuckThreads = findStuckThreads(snapshot);
  std::map<std::size_t, Job> byLabel;
  for (std::size_t index = 0; index < labels.size(); ++index) {
    byLabel[labels[index]].communicators.push_back(
        examine(snapshot.communicators[index], stuckThreads, snapshot.taken));
  }
  std::vector<Job> jobs;
  for (auto& [label, job] : byLabel) {
    job.processes = findProcesses(job.communicators);
    if (job.processes.empty() || (pid && std::ranges::count(job.processes, *pid, &Process::pid) == 0)) continue;
    std::ranges::sort(job.communicators, comesFirst);
    job.condition = std::ranges::max_element(job.communicators, {}, &Communicator::condition)->condition;
    job.cycles = findCycles(snapshot, job.communicators);
    jobs.push_back(std::move(job));
  }
  std::ranges::sort(jobs, {}, [](const Job& job) { return job.processes.front().pid; });
  return jobs;
}

std::vector<CallView> lastCalls(const RankView& rank, std::size_t most) {
  const auto tail = [&](const std::vector<CallView>& all) {
    return all.end() - static_cast<std::ptrdiff_t>(std::min(most, all.size()));
  };
  std::vector<CallView> calls;
  std::merge(tail(rank.recentCollectives), rank.recentCollectives.end(), tail(rank.recentTransfers),
             rank.recentTransfers.end(), std::back_inserter(calls),
             [](const CallView& left, const CallView& right) { return left.start < right.start; });
  calls.erase(calls.begin(), tail(calls));
  return calls;
}

bool isUnfinished(const RankView& rank, const CallView& call) {
  const auto hasLater = [&](const std::vector<CallView>& all) { return !all.empty() && all.back().start > call.start; };
  return rank.inCall && !isGone(rank.presence) && call.duration == Seconds::zero() &&
         !hasLater(rank.recentCollectives) && !hasLater(rank.recentTransfers);
}

std::string idOf(const CommunicatorView& communicator) { return text("{:#x}", communicator.name); }

std::string commandLine(const Process& process) {
  if (process.command.empty()) return "(ended)";
  if (process.command.size() == 1) return process.command.front();
  std::string line;
  for (const std::string& word : process.command) {
    if (!line.empty()) line += ' ';
    if (!word.empty() && word.find_first_of(" \t\n'\"\\$`&|;<>()*?") == std::string::npos) {
      line += word;
      continue;
    }
    line += '\'';
    for (const char letter : word) line += letter == '\'' ? std::string("'\\''") : std::string(1, letter);
    line += '\'';
  }
  return line;
}

}  // namespace tutti::cli::status
