#include "perf/launcher.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <thread>

#include "perf/input.h"
#include "perf/team.h"
#include "perf/timing.h"

namespace tutti::perf {
namespace {

struct Convention {
  const char* rank;
  const char* size;
  const char* localSize;
  std::array<const char*, 2> jobNames;
};

// The innermost launcher comes first: torchrun may itself run under mpirun, and either under srun.
constexpr std::array<Convention, 4> kConventions{{
    {"RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", {"MASTER_ADDR", "MASTER_PORT"}},
    {"OMPI_COMM_WORLD_RANK",
     "OMPI_COMM_WORLD_SIZE",
     "OMPI_COMM_WORLD_LOCAL_SIZE",
     {"PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}},
    {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {"PMI_JOBID", "PMI_KVSNAME"}},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE", {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
}};

struct Greeting {
  int process;
  int processes;
  int shapeKey;
};

// An abstract name leaves no file behind.
sockaddr_un addressOf(const Launcher& launcher) {
  const std::string name =
      "tutti-perf/" + std::to_string(getuid()) + "/" + std::to_string(std::hash<std::string>()(launcher.jobName));
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(&address.sun_path[1], sizeof address.sun_path - 1);
  return address;
}

Descriptor openSocket() {
  return Descriptor(checkSystem(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "opening a socket"));
}

// Abstract sockets have no permissions, so any user could be at the other end.
bool sameUser(const Descriptor& connection) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

class Deadline {
 public:
  explicit Deadline(int seconds) : seconds_(seconds) {}

  void check(const std::string& awaited) const {
    if (clock_.seconds() < seconds_) return;
    throw std::runtime_error("waited " + std::to_string(seconds_) + " s for " + awaited + "; all must be on this host");
  }

  void awaitInput(const Descriptor& socket, const std::string& awaited) const {
    pollfd request{socket.get(), POLLIN, 0};
    while (poll(&request, 1, 100) <= 0) check(awaited);
  }

 private:
  int seconds_;
  Stopwatch clock_;
};

// A one-byte message with room for a descriptor.
struct DescriptorMessage {
  DescriptorMessage() = default;
  DescriptorMessage(const DescriptorMessage&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{nullptr, 0, &data, 1, control.data(), control.size(), 0};
};

void sendDescriptor(const Descriptor& socket, const Descriptor& sent) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  const int number = sent.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  checkSystem(sendmsg(socket.get(), &message.header, MSG_NOSIGNAL), "sharing memory with another process");
}

Descriptor receiveDescriptor(const Descriptor& socket) {
  DescriptorMessage message;
  const bool received = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) == 1;
  cmsghdr* rights = received ? CMSG_FIRSTHDR(&message.header) : nullptr;
  if (rights == nullptr) throw std::runtime_error("process 0 ended before the job started");
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return Descriptor(number);
}

std::vector<PeerLink> admitPeers(const Launcher& launcher, int shapeKey, const Deadline& deadline) {
  const Descriptor listener = openSocket();
  const sockaddr_un address = addressOf(launcher);
  checkSystem(bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address),
              "claiming this job's name (is a job with the same launcher variables starting?)");
  checkSystem(listen(listener.get(), launcher.processes), "listening for the other processes");

  std::vector<int> missing;
  for (int process = 1; process < launcher.processes; ++process) missing.push_back(process);
  std::vector<PeerLink> peers;
  while (!missing.empty()) {
    const std::string awaited = "process " + std::to_string(missing.front()) + " of the launcher's job";
    deadline.awaitInput(listener, awaited);
    Descriptor connection(checkSystem(accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accepting a process"));
    if (!sameUser(connection)) continue;
    deadline.awaitInput(connection, awaited);
    Greeting greeting{};
    if (recv(connection.get(), &greeting, sizeof greeting, 0) != sizeof greeting) continue;
    const std::string who = "process " + std::to_string(greeting.process);
    if (greeting.processes != launcher.processes || greeting.shapeKey != shapeKey) {
      throw UsageError(who + " has another job size, -t or -g than process 0");
    }
    if (std::erase(missing, greeting.process) == 0) throw UsageError("the launcher started " + who + " twice");
    peers.push_back({greeting.process, std::move(connection)});
  }
  return peers;
}

Descriptor reachFirstProcess(const Launcher& launcher, const Deadline& deadline) {
  const sockaddr_un address = addressOf(launcher);
  for (;;) {
    Descriptor connection = openSocket();
    if (connect(connection.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0) {
      if (!sameUser(connection)) throw std::runtime_error("another user holds this job's name");
      return connection;
    }
    deadline.check("process 0 of the launcher's job");
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace

std::optional<Launcher> detectLauncher() {
  for (const Convention& convention : kConventions) {
    const char* rank = std::getenv(convention.rank);
    const char* size = std::getenv(convention.size);
    if (rank == nullptr || size == nullptr) continue;

    Launcher launcher;
    launcher.variable = convention.rank;
    launcher.processes = parseInteger(convention.size, size, 1, kMaxRanks);
    launcher.process = parseInteger(convention.rank, rank, 0, launcher.processes - 1);
    const char* localSize = std::getenv(convention.localSize);
    if (localSize != nullptr && std::string_view(localSize) != size) {
      throw UsageError(std::string("all processes must be on one host, but ") + convention.size + " is " + size +
                       " and " + convention.localSize + " is " + localSize);
    }
    for (const char* variable : convention.jobNames) {
      if (const char* value = std::getenv(variable)) launcher.jobName += std::string(value) + "/";
    }
    // A launcher that does not name its jobs is at least the parent of all their processes.
    if (launcher.jobName.empty()) launcher.jobName = std::to_string(getppid());
    return launcher;
  }
  return std::nullopt;
}

std::vector<PeerLink> meetPeers(const Launcher& launcher, int shapeKey, int timeoutSeconds, Descriptor& memory) {
  constexpr int kDefaultSeconds = 60;
  const Deadline deadline(timeoutSeconds > 0 ? timeoutSeconds : kDefaultSeconds);
  std::vector<PeerLink> peers;
  if (launcher.process == 0) {
    peers = admitPeers(launcher, shapeKey, deadline);
    for (const PeerLink& peer : peers) sendDescriptor(peer.socket, memory);
    return peers;
  }
  Descriptor connection = reachFirstProcess(launcher, deadline);
  const Greeting greeting{launcher.process, launcher.processes, shapeKey};
  checkSystem(send(connection.get(), &greeting, sizeof greeting, MSG_NOSIGNAL), "greeting process 0");
  deadline.awaitInput(connection, "the rest of the launcher's job");
  memory = receiveDescriptor(connection);
  peers.push_back({0, std::move(connection)});
  return peers;
}

}  // namespace tutti::perf
