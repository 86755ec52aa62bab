#include "net/connection_manager.h"

#include <sys/epoll.h>

namespace tutti::net {
namespace {

constexpr Duration kFaultLifetime = std::chrono::milliseconds(100);

enum class Opening { Call, Answer };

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
               {[this](FrameSocket line, Frame first) { admit(std::move(line), std::move(first)); },
                [this](const Error& error) {
                  const std::lock_guard lock(mutex_);
                  fault_ = error;
                  faultTime_ = Clock::now();
                }}) {
  directory[rank].addressList = service_.addressList();
  raiseDescriptorLimit();  // An all-to-all takes one for each peer.
}

void ConnectionManager::offerRdma(std::string workerAddress, bool knowsGpus) {
  directory_[rank_].offersRdma = true;
  directory_[rank_].rdmaKnowsGpus = knowsGpus;
  const std::lock_guard lock(mutex_);
  workerAddress_ = std::move(workerAddress);
}

void ConnectionManager::admit(FrameSocket line, Frame first) {
  Connected connected{.peer = first.take<int>(), .use = first.take<Use>(), .isOutgoing = false};
  if (connected.peer < 0 || connected.peer >= std::ssize(directory_) || connected.use > Use::Puts) return;
  connected.workerAddress = first.takeText();
  std::unique_lock lock(mutex_);

  line.send(Frame(Opening::Answer).putAll(workerAddress_));
  lock.unlock();
  connected.socket = std::move(line.socket());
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
  if (fault_ && Clock::now() < faultTime_ + kFaultLifetime) throw Error(*fault_);
}

void ConnectionManager::forwardPuts(std::function<void(Connected)> take) {
  const std::lock_guard lock(mutex_);
  takePuts_ = std::move(take);
}

void ConnectionManager::notifyWhenReady(const Socket& socket, bool forReading, bool forWriting) const {
  epoll_event event{.events = EPOLLONESHOT | (forReading ? EPOLLIN : 0U) | (forWriting ? EPOLLOUT : 0U), .data = {}};
  // Should both fail, the rank looks again after its nap.
  if (epoll_ctl(awaited_.get(), EPOLL_CTL_MOD, socket.descriptor(), &event) < 0) {
    epoll_ctl(awaited_.get(), EPOLL_CTL_ADD, socket.descriptor(), &event);
  }
}

void ConnectionManager::watch(Poller& poller) const {
  poller.add(eventFd_.descriptor());
  poller.add(awaited_.get());
  for (const Outgoing& call : outgoing_) call.line ? call.line.watch(poller) : call.connector.watch(poller);
}

std::vector<Connected> ConnectionManager::advance(const Poller& poller) {
  if (poller.mayBeReady(eventFd_.descriptor())) eventFd_.clear();
  std::array<epoll_event, 16> events{};
  if (poller.mayBeReady(awaited_.get()) && epoll_wait(awaited_.get(), events.data(), events.size(), 0) > 0)
    bell_.notify();
  std::unique_lock lock(mutex_);
  outgoing_.splice(outgoing_.end(), requested_);
  lock.unlock();
  outgoing_.remove_if([&](Outgoing& call) {
    if (!advance(call)) return false;
    deliver(std::move(call.result));
    return true;
  });
  lock.lock();
  return std::exchange(control_, {});
}

bool ConnectionManager::advance(Outgoing& call) {
  Connected& result = call.result;
  if (!call.line) {
    call.line = FrameSocket(call.connector.advance());
    if (!call.line) {
      result.failure = call.connector.failure();
      if (result.failure) result.details = call.connector.account();
      return result.failure.has_value();
    }
    const std::lock_guard lock(mutex_);
    call.line.queue(Frame(Opening::Call).put(rank_).put(result.use).putAll(workerAddress_));
  }
  call.line.flush();
  if (std::optional<Frame> answer = call.line.receiveExactly()) {
    result.workerAddress = answer->takeText();
    result.socket = std::move(call.line.socket());
    return true;
  }
  call.line.socket().checkSilence();
  if (!call.line.socket().ended()) return false;
  result.failure = call.line.socket().isCutOff() ? Connector::Failure::Unreachable : Connector::Failure::Refused;
  result.details = "the connection ended as soon as it was made";
  return true;
}

}  // namespace tutti::net
