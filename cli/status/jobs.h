// What a snapshot means: its communicators sorted into jobs, and how each is doing.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "monitor/status_snapshot.h"
#include "straggler.h"

namespace tutti::cli::status {

// These two go from the least to the most in need of attention.
enum class RankState { Left, Remote, Idle, Running, Joining, Revoked, Stuck, Stopped, Aborted, Died };
enum class Condition { Idle, Running, Straggling, Stopped, Stuck, Failed };

const char* nameOf(RankState state);
const char* nameOf(Condition condition);

struct Process {
  int pid;
  std::vector<std::string> command;  // Empty once it has ended.
};

struct Rank {
  int number;
  const RankView* view;
  RankState state;
  const CommunicatorView* stuckElsewhere;  // Where its thread is stuck instead of calling here, or null.
};

struct Communicator {
  const CommunicatorView* view;
  Condition condition;
  std::vector<Rank> ranks;
  std::optional<Straggler> straggler;
};

using Cycle = std::vector<RankIndex>;

// Communicators connected by the processes they share. Points into the snapshot.
struct Job {
  Condition condition = Condition::Idle;
  std::vector<Process> processes;           // By pid. Never empty.
  std::vector<Communicator> communicators;  // The worst off first.
  std::vector<Cycle> cycles;
};

// With a pid, only the job that this process is part of.
std::vector<Job> findJobs(const StatusSnapshot& snapshot, std::optional<int> pid);

// Collectives and transfers together, oldest first.
std::vector<CallView> lastCalls(const RankView& rank, std::size_t most);
// Whether the rank is still inside this call.
bool isUnfinished(const RankView& rank, const CallView& call);

std::string idOf(const CommunicatorView& communicator);
// With the quotes that a shell would need.
std::string commandLine(const Process& process);

}  // namespace tutti::cli::status
