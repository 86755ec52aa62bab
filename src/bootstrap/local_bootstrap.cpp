#include "bootstrap/local_bootstrap.h"

#include "bootstrap/local_protocol.h"
#include "bootstrap/root.h"

namespace tutti {

using namespace std::chrono_literals;

RankControl attachRank(std::shared_ptr<SharedMemory> memory, const InitArgs& initArgs) {
  memory->holdLock(initArgs.rank);
  RankControl control(std::move(memory), initArgs.rank, initArgs.ranks);
  control.own().thread = threadId();
  control.own().presence = Presence::Present;
  return control;
}

BootstrapResult bootstrap(const InitArgs& initArgs, const std::function<PeerInfo()>& locate,
                          const SizeForExecutors& executorBytes) {
  Hello hello{.id = initArgs.id,
              .relayCount = initArgs.relays.size(),
              .madeTheId = wasIssuedHere(initArgs.id),
              .rank = initArgs.rank,
              .ranks = initArgs.ranks};
  if (initArgs.deferredError) hello.deferredError = ErrorRecord(*initArgs.deferredError);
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
    hello.outcome = ErrorRecord(currentError());
  }
  hello.peerInfo.host = host;
  hello.peerInfo.machine = machineToken();
  hello.peerInfo.nonce = randomWord();
  hello.peerInfo.launcherRank = initArgs.launcherRank;
  hello.peerInfo.inSubgroup = initArgs.inSubgroup;
  const std::string hostId = settings.value("NCCL_HOSTID");
  (hostId.empty() ? hostName() : hostId).copy(hello.peerInfo.hostName.data(), hello.peerInfo.hostName.size());
  if (initArgs.ranks == 1) return runLocalRoot(initArgs, {}, hello, executorBytes);

  const JobId& id = initArgs.id;
  const std::uint64_t socketName =
      hashText(text("{} {} {} {}", id.name, id.secret.label(), host, id.kind == JobId::Kind::Fixed ? id.host : 0));
  const Clock::time_point deadline = initArgs.deadlineFromNow();
  for (Duration pause = 50us; Clock::now() < deadline; pause = std::min(2 * pause, kLocalPollInterval)) {
    if (LocalSocket listener = LocalSocket::listen(socketName)) {
      return runLocalRoot(initArgs, std::move(listener), hello, executorBytes);
    }
    if (const LocalSocket root = LocalSocket::connect(socketName)) {
      if (std::optional<RankControl> control = runLocalClient(initArgs, root, hello)) return {*std::move(control)};
    }
    initArgs.checkWorthWaiting();
    std::this_thread::sleep_for(pause);
  }
  fail(Status::SystemError, "something that is not a rank of this job holds its bootstrap socket");
}

}  // namespace tutti
