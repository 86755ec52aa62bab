#include "launch/launcher.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdlib>

#include "base/error.h"
#include "base/os/system.h"

namespace tutti::launch {
namespace {

// Above the ports that Linux gives to outgoing connections, and far from those that launchers choose.
constexpr int kFirstBootstrapPort = 61000;
constexpr int kBootstrapPorts = 65536 - kFirstBootstrapPort;

// The names of one launcher's environment variables.
struct Convention {
  const char* rank;
  const char* ranks;
  const char* localRank;
  const char* localRanks;
};

constexpr Convention kTorchrun{"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"};
constexpr Convention kOpenMpi{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                              "OMPI_COMM_WORLD_LOCAL_SIZE"};
constexpr Convention kPmi{"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"};
constexpr Convention kSlurm{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"};

// The innermost comes first: torchrun may itself run under mpirun, and either under srun.
constexpr std::array kConventions{&kTorchrun, &kOpenMpi, &kPmi, &kSlurm};

std::string_view valueOf(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? trim(value) : "";
}

bool isSet(const char* variable) { return !valueOf(variable).empty(); }

int numberIn(const char* variable, int least, int most) {
  const std::string_view value = valueOf(variable);
  int number = 0;
  const auto [end, error] = std::from_chars(value.begin(), value.end(), number);
  if (error != std::errc() || end != value.end() || number < least || number > most) {
    fail(Status::InvalidArgument, "{}: '{}' is not a whole number from {} to {}", variable, value, least, most);
  }
  return number;
}

// Of a Slurm list such as "rack[1-2]-n[03,07-09],login".
std::string firstOfHostList(std::string_view list) {
  std::string host;
  enum { kName, kFirstNumber, kOtherNumbers } part = kName;
  for (const char letter : list) {
    if (letter == '[' || letter == ']') {
      part = letter == '[' ? kFirstNumber : kName;
    } else if (part == kName && letter == ',') {
      break;
    } else if (part == kFirstNumber && (letter == ',' || letter == '-')) {
      part = kOtherNumbers;
    } else if (part != kOtherNumbers) {
      host += letter;
    }
  }
  return host;
}

bool agrees(const Convention& convention, const Launcher& launcher) {
  return valueOf(convention.rank) == std::to_string(launcher.rank) &&
         valueOf(convention.ranks) == std::to_string(launcher.ranks);
}

// A script that copies an outer launcher's rank and size often leaves out the local rank, even if it names a master.
int localRankOf(const Convention& innermost, const Launcher& launcher) {
  for (const Convention* convention : kConventions) {
    if ((convention == &innermost || agrees(*convention, launcher)) && isSet(convention->localRank)) {
      return numberIn(convention->localRank, 0, launcher.ranks - 1);
    }
  }
  return launcher.rank;
}

// The launchers that see this process as the same rank of the same job: the innermost, and any whose variables a
// script or a launcher has merely copied.
class MatchingLaunchers {
 public:
  MatchingLaunchers(const Convention& innermost, const Launcher& launcher) {
    // A real torchrun names its master. Under it the outer launchers agree only by chance, and not on every rank.
    const bool standsAlone = &innermost == &kTorchrun && isSet("MASTER_ADDR");
    for (const Convention* convention : kConventions) {
      if (convention == &innermost || (agrees(*convention, launcher) && !standsAlone)) all_.push_back(convention);
    }
  }

  bool include(const Convention& convention) const { return std::count(all_.begin(), all_.end(), &convention) != 0; }

  // The first of their variables of one kind that is set, or null.
  const char* variableFor(const char* Convention::*kind) const {
    for (const Convention* convention : all_) {
      if (isSet(convention->*kind)) return convention->*kind;
    }
    return nullptr;
  }

 private:
  std::vector<const Convention*> all_;
};

// A process id that all ranks agree on, to name a job on one host whose launcher gives it no name. Under MPICH it is
// the process at the other end of PMI_FD, and otherwise the session leader.
pid_t localStarter() {
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool connected =
      isSet("PMI_FD") && getsockopt(numberIn("PMI_FD", 0, INT_MAX), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return connected ? peer.pid : getsid(0);
}

std::string nameJob(const MatchingLaunchers& matching, bool onOneHost) {
  std::string name;
  const auto add = [&](std::initializer_list<const char*> variables) {
    for (const char* variable : variables) {
      if (isSet(variable)) name += text("{}={} ", variable, valueOf(variable));
    }
  };
  add({"MASTER_PORT"});
  if (matching.include(kTorchrun)) add({"TORCHELASTIC_RUN_ID"});
  // Each host counts its own restarts. But no rank starts again until every host has stopped its old ones.
  if (matching.include(kTorchrun) && onOneHost) add({"TORCHELASTIC_RESTART_COUNT"});
  if (matching.include(kOpenMpi)) add({"PMIX_NAMESPACE"});
  if (matching.include(kSlurm)) add({"SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"});
  return name.empty() && onOneHost ? std::to_string(localStarter()) : name;
}

Launcher readConvention(const Convention& convention) {
  Launcher launcher;
  launcher.variable = convention.rank;
  launcher.ranks = numberIn(convention.ranks, 1, INT_MAX);
  launcher.rank = numberIn(convention.rank, 0, launcher.ranks - 1);
  launcher.localRank = localRankOf(convention, launcher);

  const MatchingLaunchers matching(convention, launcher);
  launcher.offersPmix = isSet("PMIX_NAMESPACE") && valueOf("PMIX_RANK") == std::to_string(launcher.rank) &&
                        (matching.include(kOpenMpi) || matching.include(kSlurm));

  const char* localRanks = matching.variableFor(&Convention::localRanks);
  const bool onOneHost = localRanks != nullptr ? valueOf(localRanks) == std::to_string(launcher.ranks)
                                               : !isSet("MASTER_ADDR") && !matching.include(kSlurm);
  launcher.spansHosts = localRanks != nullptr && !onOneHost;
  if (onOneHost) {
    launcher.firstHost = "127.0.0.1";
  } else if (matching.include(kSlurm) && isSet("SLURM_STEP_NODELIST")) {
    launcher.firstHost = firstOfHostList(valueOf("SLURM_STEP_NODELIST"));
  } else {
    launcher.firstHost = valueOf("MASTER_ADDR");
  }
  launcher.jobName = nameJob(matching, onOneHost);
  return launcher;
}

}  // namespace

std::optional<Launcher> Launcher::detect() {
  for (const Convention* convention : kConventions) {
    if (isSet(convention->rank) && isSet(convention->ranks)) return readConvention(*convention);
  }
  // Running on alone would give each process a world of its own, and wrong sums.
  for (const auto& [variable, alone] : {std::pair("PMIX_RANK", "0"), std::pair(kTorchrun.ranks, "1")}) {
    if (!isSet(variable) || valueOf(variable) == alone) continue;
    fail(Status::InvalidArgument, "{} is set, but no launcher gives both a rank and a size: set RANK and WORLD_SIZE",
         variable);
  }
  return std::nullopt;
}

std::string Launcher::bootstrapAddress(int turn) const {
  if (firstHost.empty()) {
    fail(Status::InvalidUsage,
         "the launcher that set {} does not say where rank 0 is, and no PMIx library can carry an id: set MASTER_ADDR "
         "to rank 0's host, or NCCL_COMM_ID to that and a port",
         variable);
  }
  const auto portAt = [](std::uint64_t position) { return kFirstBootstrapPort + position % kBootstrapPorts; };
  const std::uint64_t position = hashText(jobName) % kBootstrapPorts + turn;
  const bool taken = valueOf("MASTER_PORT") == std::to_string(portAt(position));
  const bool needsBrackets = firstHost.find(':') != std::string::npos && firstHost[0] != '[';
  return text("{}:{}", needsBrackets ? "[" + firstHost + "]" : firstHost,
              portAt(position + (taken ? kBootstrapPorts / 2 : 0)));
}

}  // namespace tutti::launch
