#include "bootstrap/local_bootstrap.h"

#include <algorithm>
#include <cstring>
#include <optional>

#include "base/os/local_socket.h"
#include "base/shared_by_key.h"
#include "bootstrap/relays.h"
#include "bootstrap/root.h"
#include "monitor/status_snapshot.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPollInterval = 10ms;
// After a failure the host stays this long, to tell ranks that are still on their way.
constexpr Duration kLingerAfterFailure = 1s;

struct Outcome {
  Outcome() = default;
  explicit Outcome(const Error& error) : status(error.status()) {
    std::string_view(error.what()).copy(message.data(), message.size() - 1);
  }
  bool failed() const { return status != Status::Success; }
  Error error() const { return {status, std::string(message.data(), strnlen(message.data(), message.size()))}; }

  Status status = Status::Success;
  std::array<char, 500> message{};
};

struct Hello {
  JobId id;
  std::array<JobId, kMostRelays> relays;
  std::size_t relayCount;
  bool madeTheId;
  int rank;
  int ranks;
  PeerInfo peerInfo;
  Outcome outcome;
  Outcome deferredError;
};

struct HelloReply {
  int hostRank;
};

// The descriptor of the shared memory follows a final one, unless it brings a failure.
struct Verdict {
  Outcome outcome;
  std::uint64_t memoryKey = 0;
  bool isFinal = true;  // Or else it only says that the host has made the stall report.
};

struct Acknowledgement {
  Outcome outcome;
};

void checkWorthWaiting(const InitArgs& initArgs) {
  initArgs.parentContext.checkNotCancelled();
  initArgs.parentContext.checkStillPossible();
}

Error earlyLeaveOf(int rank, const InitArgs& initArgs) {
  return {Status::RemoteError, text("rank {} left before all ranks had come", initArgs.knownAs(rank))};
}

RankControl attachRank(std::shared_ptr<SharedMemory> memory, const InitArgs& initArgs) {
  memory->holdLock(initArgs.rank);
  RankControl control(std::move(memory), initArgs.rank, initArgs.ranks);
  control.own().thread = threadId();
  control.own().presence = Presence::Present;
  return control;
}

class LocalRoot {
 public:
  LocalRoot(const InitArgs& initArgs, std::uint64_t host, LocalSocket listener)
      : initArgs_(initArgs),
        host_(host),
        hostLeader_(host, initArgs.rank, initArgs.ranks),
        listener_(std::move(listener)),
        deadline_(initArgs.deadlineFromNow()),
        stall_(initArgs),
        peerInfos_(initArgs.ranks),
        came_(initArgs.ranks) {}

  BootstrapResult run(const Hello& own, const SizeForExecutors& executorBytes) {
    try {
      accept(own);
      gather();
      if (failure_) throw Error(*failure_);
      BootstrapResult bootstrapped{shareMemory(executorBytes)};
      if (!spansHosts_) hostLeader_.noteSingleHost(makerIsHere_);
      if (spansHosts_) bootstrapped.hostLeader = std::move(hostLeader_);
      return bootstrapped;
    } catch (...) {
      listener_ = {};
      hostLeader_.noteFailure(currentError());
      const Verdict verdict{Outcome(currentError())};
      for (const Client& client : clients_) client.socket.send(verdict);
      throw;
    }
  }

 private:
  struct Client {
    LocalSocket socket;
    int rank = -1;  // Until it has said hello.
    bool knowsOfStallReport = false;
  };

  void noteFailure(const Error& error) {
    if (failure_) return;
    failure_ = error;
    hostLeader_.noteFailure(error);
    deadline_ = std::min(deadline_, Clock::now() + kLingerAfterFailure);
  }

  void accept(const Hello& hello) {
    ++arrivals_;
    makerIsHere_ |= hello.madeTheId;
    if (hello.deferredError.failed()) deferredError_ = hello.deferredError.error().what();
    std::vector<JobId> route(hello.relays.begin(), hello.relays.begin() + hello.relayCount);
    route.push_back(hello.id);
    hostLeader_.noteRoute(std::move(route), hello.rank);
    if (hello.outcome.failed()) {
      noteFailure({hello.outcome.status, text("rank {}: {}", hello.rank, hello.outcome.error().what())});
    } else if (hello.ranks != initArgs_.ranks) {
      noteFailure({Status::InvalidUsage, text("rank {} counts {} ranks but rank {} counts {}", initArgs_.rank,
                                              initArgs_.ranks, hello.rank, hello.ranks)});
    } else if (came_.at(hello.rank)) {
      noteFailure({Status::InvalidUsage, text("two callers both claim to be rank {}", hello.rank)});
    } else {
      came_[hello.rank] = true;
      peerInfos_[hello.rank] = hello.peerInfo;
      hostLeader_.noteJoined({hello.rank, hello.peerInfo});
    }
    expected_ = std::max(expected_, hello.ranks);
  }

  // Returns false if the guest is gone, or is a stranger.
  bool hear(Client& client) {
    if (client.rank >= 0) {
      noteFailure(earlyLeaveOf(client.rank, initArgs_));
      return false;
    }
    Hello hello{};
    if (!client.socket.receive(hello) || !hello.id.isSameJob(initArgs_.id)) return false;
    client.rank = hello.rank;
    client.socket.send(HelloReply{initArgs_.rank});
    accept(hello);
    return true;
  }

  void gather() {
    net::Poller poller;
    for (std::size_t polls = 0; arrivals_ < expected_ && !hearOtherHosts();) {
      checkWorthWaiting(initArgs_);
      checkLateness();
      if (failure_ && Clock::now() > deadline_) return;
      for (const Client& client : clients_) poller.add(client.socket.descriptor());
      poller.add(listener_.descriptor());
      hostLeader_.watch(poller);
      const bool quiet = !poller.wait(hostLeader_.longestWait());
      const std::size_t suspect = ++polls % (clients_.size() + 1);
      for (std::size_t index = clients_.size(); index-- > 0;) {
        const LocalSocket& socket = clients_[index].socket;
        const bool stirs =
            poller.mayBeReady(socket.descriptor()) || (quiet && index == suspect && socket.otherEndHasDied());
        if (stirs && !hear(clients_[index])) clients_.erase(clients_.begin() + index);
      }
      while (LocalSocket socket = listener_.accept()) clients_.push_back({std::move(socket)});
    }
  }

  // Returns true once all ranks have come.
  bool hearOtherHosts() {
    try {
      std::optional<std::vector<PeerInfo>> peerInfos = hostLeader_.advance();
      spansHosts_ = peerInfos.has_value();
      if (spansHosts_) peerInfos_ = *std::move(peerInfos);
    } catch (const Error& error) {
      noteFailure(error);
    }
    return spansHosts_;
  }

  void checkLateness() {
    const bool overdue = Clock::now() > deadline_;
    if (failure_) return;
    const auto came = [this](int rank) -> bool { return came_[rank]; };
    if (const auto late = overdue || stall_.isDue() ? hostLeader_.missingRanks(came) : std::nullopt) {
      const std::string cause = deferredError_.empty() ? hostLeader_.problem() : deferredError_;
      if (overdue) return noteFailure(initArgs_.absenceOf(*late, cause));
      stall_.print(initArgs_.nameAsKnown(*late), cause);
      stallReported_ = true;
    }
    if (!stallReported_) return;
    for (Client& client : clients_) {
      if (client.rank >= 0 && !std::exchange(client.knowsOfStallReport, true))
        client.socket.send(Verdict{.outcome = {}, .isFinal = false});
    }
  }

  RankControl shareMemory(const SizeForExecutors& executorBytes) {
    // A rank that goes straight on to meet again under the same id must not find this socket.
    listener_ = {};
    std::erase_if(clients_, [](const Client& client) { return client.rank < 0; });
    const std::size_t bytes =
        measure<ControlBlock>(initArgs_.ranks) + executorBytes(Layout(std::span(peerInfos_)), initArgs_.rank);
    const Verdict verdict{.outcome = {}, .memoryKey = randomWord()};
    const auto create = [&] {
      return std::make_shared<SharedMemory>(SharedMemory::createFiles(kControlBlockFileName, bytes));
    };
    RankControl control = attachRank(sharedByKey<SharedMemory>(verdict.memoryKey, create), initArgs_);
    std::copy(peerInfos_.begin(), peerInfos_.end(), control.peerInfos.begin());
    control.header->ranks = initArgs_.ranks;
    control.header->name = initArgs_.id.afterBootstrap(peerInfos_[0].nonce).name;
    control.header->host = host_;
    for (int rank = 0; rank < initArgs_.ranks; ++rank) {
      if (control.isRemote(rank)) control.ranks[rank].presence = Presence::Present;
    }
    control.header->bornTicks = ticksNow();
    control.header->born = Clock::now();
    control.header->protocol = net::kProtocol;
    for (const Client& client : clients_) {
      client.socket.send(verdict);
      client.socket.sendFiles(control.memory().files());
    }
    // From here on the guests listen to the shared memory alone.
    try {
      for (const Client& client : clients_) awaitAttached(client, control);
    } catch (...) {
      control.own().presence = Presence::Aborted;
      throw;
    }
    return control;
  }

  // Until a rank is seated, only its socket shows whether it lives.
  void awaitAttached(const Client& client, const RankControl& control) const {
    const Clock::time_point graceEnd = Clock::now() + kLingerAfterFailure;
    StallReport stall(initArgs_);
    while (!client.socket.readableWithin(kPollInterval) && !client.socket.otherEndHasDied()) {
      if (Clock::now() > deadline_ && Clock::now() > graceEnd) control.report(initArgs_.absenceOf({client.rank}));
      if (stall.isDue()) stall.print(initArgs_.nameAsKnown({client.rank}));
      try {
        initArgs_.parentContext.checkNotCancelled();
      } catch (const Error& error) {
        control.report(error);
      }
      if (control.health->failed()) return;
    }
    Acknowledgement reply;
    if (control.ranks[client.rank].presence != Presence::Joining) return;
    const bool explained = client.socket.receive(reply) && reply.outcome.failed();
    control.report({Status::RemoteError, text("rank {} failed to join: {}", initArgs_.knownAs(client.rank),
                                              explained ? reply.outcome.error().what() : "it died")});
  }

  const InitArgs& initArgs_;
  std::uint64_t host_;
  HostLeader hostLeader_;
  bool spansHosts_ = false;
  bool makerIsHere_ = false;
  bool stallReported_ = false;
  LocalSocket listener_;
  Clock::time_point deadline_;
  StallReport stall_;
  std::string deferredError_;
  std::vector<Client> clients_;
  std::vector<PeerInfo> peerInfos_;
  std::vector<bool> came_;
  int arrivals_ = 0;
  int expected_ = 0;
  std::optional<Error> failure_;
};

class LocalClient {
 public:
  // The host has a deadline and a report of its own and can say who is missing, so it gets time to.
  LocalClient(const InitArgs& initArgs, LocalSocket host)
      : initArgs_(initArgs),
        host_(std::move(host)),
        deadline_(initArgs.deadlineFromNow(2 * kLingerAfterFailure)),
        stall_(initArgs, kLingerAfterFailure) {}

  // Gives nothing if the host was closing its door.
  std::optional<RankControl> run(const Hello& own) {
    HelloReply reply{};
    if (!host_.send(own) || !awaitHost().receive(reply)) return std::nullopt;
    if (own.outcome.failed()) throw own.outcome.error();
    nameOfHost_ = initArgs_.nameAsKnown({reply.hostRank});
    const Error hostLeft = earlyLeaveOf(reply.hostRank, initArgs_);
    Verdict verdict;
    do {
      if (!awaitHost().receive(verdict)) throw Error(hostLeft);
      stall_.cancel();
    } while (!verdict.isFinal);
    if (verdict.outcome.failed()) throw verdict.outcome.error();
    try {
      awaitHost();
      // Only one thread of a process takes the descriptor: closing a second would drop the process's marks.
      const auto receive = [&] {
        std::vector<FileDescriptor> files = host_.receiveFiles();
        if (files.empty()) throw Error(hostLeft);
        return std::make_shared<SharedMemory>(std::move(files));
      };
      RankControl control = attachRank(sharedByKey<SharedMemory>(verdict.memoryKey, receive), initArgs_);
      host_.send(Acknowledgement{});
      return control;
    } catch (...) {
      host_.send(Acknowledgement{Outcome(currentError())});
      throw;
    }
  }

 private:
  const LocalSocket& awaitHost() {
    while (!host_.readableWithin(kPollInterval) && !host_.otherEndHasDied()) {
      checkWorthWaiting(initArgs_);
      const auto silence = [this] {
        return nameOfHost_ + " gathers the ranks of this host, and does not say who is late";
      };
      if (Clock::now() > deadline_) throw initArgs_.overdue("not all ranks came", silence());
      if (stall_.isDue()) stall_.print("the others", silence());
    }
    return host_;
  }

  const InitArgs& initArgs_;
  LocalSocket host_;
  std::string nameOfHost_ = "another rank";
  Clock::time_point deadline_;
  StallReport stall_;
};

}  // namespace

BootstrapResult bootstrap(const InitArgs& initArgs, const std::function<PeerInfo()>& locate,
                          const SizeForExecutors& executorBytes) {
  Hello hello{initArgs.id,
              {},
              initArgs.relays.size(),
              wasIssuedHere(initArgs.id),
              initArgs.rank,
              initArgs.ranks,
              {},
              {},
              initArgs.deferredError ? Outcome(*initArgs.deferredError) : Outcome()};
  std::copy(initArgs.relays.begin(), initArgs.relays.end(), hello.relays.begin());
  const Settings settings;
  const std::uint64_t host = hostToken(settings);
  if (initArgs.id.isLocal() && initArgs.id.host != 0 && initArgs.id.host != host) {
    throw initArgs.deferredError.value_or(
        Error(Status::SystemError, "the unique id is good only on the host that made it"));
  }
  try {
    hello.peerInfo = locate();
  } catch (...) {
    hello.outcome = Outcome(currentError());
  }
  hello.peerInfo.host = host;
  hello.peerInfo.machine = machineToken();
  hello.peerInfo.nonce = randomWord();
  hello.peerInfo.launcherRank = initArgs.launcherRank;
  hello.peerInfo.inSubgroup = initArgs.inSubgroup;
  const std::string hostId = settings.value("NCCL_HOSTID");
  (hostId.empty() ? hostName() : hostId).copy(hello.peerInfo.hostName.data(), hello.peerInfo.hostName.size());
  if (initArgs.ranks == 1) return LocalRoot(initArgs, host, {}).run(hello, executorBytes);

  const JobId& id = initArgs.id;
  const std::uint64_t socketName =
      hashText(text("{} {} {} {}", id.name, id.secret.label(), host, id.kind == JobId::Kind::Fixed ? id.host : 0));
  const Clock::time_point deadline = initArgs.deadlineFromNow();
  for (Duration pause = 50us; Clock::now() < deadline; pause = std::min(2 * pause, kPollInterval)) {
    if (LocalSocket listener = LocalSocket::listen(socketName)) {
      return LocalRoot(initArgs, host, std::move(listener)).run(hello, executorBytes);
    }
    if (LocalSocket first = LocalSocket::connect(socketName)) {
      if (std::optional<RankControl> control = LocalClient(initArgs, std::move(first)).run(hello))
        return {*std::move(control)};
    }
    checkWorthWaiting(initArgs);
    std::this_thread::sleep_for(pause);
  }
  fail(Status::SystemError, "something that is not a rank of this job holds its bootstrap socket");
}

}  // namespace tutti
