#include "net/connection_manager.h"

#include <sys/epoll.h>

#include "base/timeouts.h"

namespace tutti::net {
namespace {

// A Request holds the connecting rank, the Use and its RDMA worker address. A Reply holds the other worker address.
enum class ConnectMessage { Request, Reply };

}  // namespace

ConnectionManager::ConnectionManager(const Settings& settings, const Secret& secret, int rank,
                                     std::span<ConnectHandle> directory, Doorbell& bell,
                                     std::function<std::string(int)> hostOf)
    : secret_(secret),
      rank_(rank),
      directory_(directory),
      bell_(bell),
      hostOf_(std::move(hostOf)),
      timeout_(LinkTimeout::from(settings)),
      awaited_(checkSystem(epoll_create1(EPOLL_CLOEXEC), "create an epoll set")),
      service_(settings, {}, secret, directory[rank].service = randomWord(),
               {[this](FrameSocket frames, Frame first) { accept(std::move(frames), std::move(first)); },
                [this](const Error& error) {
                  const std::lock_guard lock(mutex_);
                  fault_ = error;
                  faultTime_ = Clock::now();
                }}) {
  directory[rank].addressList = service_.addressList();
  raiseDescriptorLimit();  // An all-to-all takes one for each peer.
}

void ConnectionManager::offerRdma(std::string workerAddress, bool isGpuAware) {
  directory_[rank_].offersRdma = true;
  directory_[rank_].rdmaIsGpuAware = isGpuAware;
  const std::lock_guard lock(mutex_);
  workerAddress_ = std::move(workerAddress);
}

void ConnectionManager::accept(FrameSocket frames, Frame first) {
  Connected connected{.peer = first.take<int>(), .use = first.take<Use>(), .isOutgoing = false};
  if (connected.peer < 0 || connected.peer >= std::ssize(directory_) || connected.use > Use::Puts) return;
  connected.workerAddress = first.takeText();
  std::unique_lock lock(mutex_);

  frames.send(Frame(ConnectMessage::Reply).putAll(workerAddress_));
  lock.unlock();
  connected.socket = std::move(frames.socket());
  deliver(std::move(connected));
}

void ConnectionManager::deliver(Connected connected) {
  connected.socket.describeSilenceAs(
      text("rank {} has had no answer from rank {} on {}", rank_, connected.peer, hostOf_(connected.peer)));
  const std::lock_guard lock(mutex_);
  if (connected.use == Use::Control) {
    control_.push_back(std::move(connected));
    return wake();
  }
  if (connected.use == Use::Puts && !connected.isOutgoing) {
    if (takePuts_) takePuts_(std::move(connected));
    return;
  }
  const std::tuple key(connected.peer, connected.use, connected.isOutgoing);
  ready_.insert_or_assign(key, std::move(connected));
  bell_.notify();
}

void ConnectionManager::connect(int peer, Use use) {
  const std::lock_guard lock(mutex_);
  requested_.push_back(
      {{peer, use, true}, Connector(directory_[peer].addressList, secret_, directory_[peer].service, timeout_)});
  wake();
}

std::optional<Connected> ConnectionManager::takeConnection(int peer, Use use, bool isOutgoing) {
  std::unique_lock lock(mutex_);
  if (auto found = ready_.extract({peer, use, isOutgoing})) return std::move(found.mapped());
  lock.unlock();
  if (!isOutgoing) checkAccepts();
  return std::nullopt;
}

void ConnectionManager::checkAccepts() {
  const std::lock_guard lock(mutex_);
  if (fault_ && Clock::now() < faultTime_ + timeouts::kAcceptErrorLifetime) throw Error(*fault_);
}

void ConnectionManager::forwardPuts(std::function<void(Connected)> take) {
  const std::lock_guard lock(mutex_);
  takePuts_ = std::move(take);
}

void ConnectionManager::notifyWhenReady(const Socket& socket, bool forReading, bool forWriting) const {
  epoll_event event{.events = EPOLLONESHOT | (forReading ? EPOLLIN : 0U) | (forWriting ? EPOLLOUT : 0U), .data = {}};
  // If both fail, the rank polls the socket again after its sleep.
  if (epoll_ctl(awaited_.get(), EPOLL_CTL_MOD, socket.descriptor(), &event) < 0) {
    epoll_ctl(awaited_.get(), EPOLL_CTL_ADD, socket.descriptor(), &event);
  }
}

void ConnectionManager::watch(Poller& poller) const {
  poller.add(eventFd_.descriptor());
  poller.add(awaited_.get());
  for (const PendingConnect& pending : connecting_)
    pending.frames ? pending.frames.watch(poller) : pending.connector.watch(poller);
}

std::vector<Connected> ConnectionManager::advance(const Poller& poller) {
  if (poller.mayBeReady(eventFd_.descriptor())) eventFd_.clear();
  std::array<epoll_event, 16> events{};
  if (poller.mayBeReady(awaited_.get()) && epoll_wait(awaited_.get(), events.data(), events.size(), 0) > 0)
    bell_.notify();
  std::unique_lock lock(mutex_);
  connecting_.splice(connecting_.end(), requested_);
  lock.unlock();
  connecting_.remove_if([&](PendingConnect& pending) {
    if (!advance(pending)) return false;
    deliver(std::move(pending.result));
    return true;
  });
  lock.lock();
  return std::exchange(control_, {});
}

bool ConnectionManager::advance(PendingConnect& pending) {
  Connected& result = pending.result;
  if (!pending.frames) {
    pending.frames = FrameSocket(pending.connector.advance());
    if (!pending.frames) {
      result.failure = pending.connector.failure();
      if (result.failure) result.details = pending.connector.details();
      return result.failure.has_value();
    }
    const std::lock_guard lock(mutex_);
    pending.frames.queue(Frame(ConnectMessage::Request).put(rank_).put(result.use).putAll(workerAddress_));
  }
  pending.frames.flush();
  if (std::optional<Frame> reply = pending.frames.receiveExactly()) {
    result.workerAddress = reply->takeText();
    result.socket = std::move(pending.frames.socket());
    return true;
  }
  pending.frames.socket().checkSilence();
  if (!pending.frames.socket().ended()) return false;
  result.failure = pending.frames.socket().isCutOff() ? Connector::Failure::Unreachable : Connector::Failure::Refused;
  result.details = "the connection ended as soon as it was made";
  return true;
}

}  // namespace tutti::net
