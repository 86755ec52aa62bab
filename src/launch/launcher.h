// What `tutti run`, torchrun, mpirun and srun tell a process through its environment.
#pragma once

#include <optional>
#include <string>

namespace tutti::launch {

struct Launcher {
  // Gives nothing if no launcher started this process. Fails if its variables make no sense.
  static std::optional<Launcher> detect();

  // The `host:port` at which rank 0 can listen for a job's `turn`th bootstrap. Every rank works out the same.
  std::string bootstrapAddress(int turn) const;

  std::string variable;  // The one that gave the rank.
  int rank = 0;
  int ranks = 1;
  int localRank = 0;  // Among the ranks on this host.
  bool offersPmix = false;
  bool spansHosts = false;  // False too if the launcher does not say.
  std::string firstHost;    // Rank 0's, or empty if the launcher does not say.
  std::string jobName;      // Tells this job from others and from its own earlier runs, as far as all ranks can agree.
};

}  // namespace tutti::launch
