#include "net/connection_manager.h"

#include <sys/epoll.h>

namespace tutti::net {
namespace {

constexpr Duration kFaultLifetime = std::chrono::milliseconds(100);

enum class Opening { Call, Answer };

}  // namespace

Switchboard::Switchboard(const Settings& settings, const Secret& secret, int rank, std::span<Listing> directory,
                         Doorbell& bell, std::function<std::string(int)> hostOf)
    : secret_(secret),
      rank_(rank),
      directory_(directory),
      bell_(bell),
      hostOf_(std::move(hostOf)),
      timeout_(LinkTimeout::from(settings)),
      awaited_(checkSystem(epoll_create1(EPOLL_CLOEXEC), "create an epoll set")),
      room_(settings, {}, secret, directory[rank].room = randomWord(),
            {[this](Line line, Frame first) { admit(std::move(line), std::move(first)); },
             [this](const Error& error) {
               const std::lock_guard lock(mutex_);
               fault_ = error;
               faultTime_ = Clock::now();
             }}) {
  directory[rank].contact = room_.contact();
  raiseDescriptorLimit();  // An all-to-all takes one for each peer.
}

void Switchboard::offerFabric(std::string greeting, bool knowsGpus) {
  directory_[rank_].offersFabric = true;
  directory_[rank_].fabricKnowsGpus = knowsGpus;
  const std::lock_guard lock(mutex_);
  greeting_ = std::move(greeting);
}

void Switchboard::admit(Line line, Frame first) {
  Connected connected{.peer = first.take<int>(), .use = first.take<Use>(), .dialed = false};
  if (connected.peer < 0 || connected.peer >= std::ssize(directory_) || connected.use > Use::Puts) return;
  connected.greeting = first.takeText();
  std::unique_lock lock(mutex_);

  line.send(Frame(Opening::Answer).putAll(greeting_));
  lock.unlock();
  connected.socket = std::move(line.socket());
  deliver(std::move(connected));
}

void Switchboard::deliver(Connected connected) {
  connected.socket.describeSilenceAs(
      text("rank {} has had no answer from rank {} on {}", rank_, connected.peer, hostOf_(connected.peer)));
  const std::lock_guard lock(mutex_);
  if (connected.use == Use::Control) {
    control_.push_back(std::move(connected));
    return wake();
  }
  if (connected.use == Use::Puts && !connected.dialed) {
    if (takePuts_) takePuts_(std::move(connected));
    return;
  }
  const std::tuple key(connected.peer, connected.use, connected.dialed);
  ready_.insert_or_assign(key, std::move(connected));
  bell_.ring();
}

void Switchboard::call(int peer, Use use) {
  const std::lock_guard lock(mutex_);
  requested_.push_back({{peer, use, true}, Dial(directory_[peer].contact, secret_, directory_[peer].room, timeout_)});
  wake();
}

std::optional<Connected> Switchboard::pickUp(int peer, Use use, bool dialed) {
  std::unique_lock lock(mutex_);
  if (auto found = ready_.extract({peer, use, dialed})) return std::move(found.mapped());
  lock.unlock();
  if (!dialed) checkTakesCalls();
  return std::nullopt;
}

void Switchboard::checkTakesCalls() {
  const std::lock_guard lock(mutex_);
  if (fault_ && Clock::now() < faultTime_ + kFaultLifetime) throw Error(*fault_);
}

void Switchboard::forwardPuts(std::function<void(Connected)> take) {
  const std::lock_guard lock(mutex_);
  takePuts_ = std::move(take);
}

void Switchboard::ringWhenReady(const Socket& socket, bool forReading, bool forWriting) const {
  epoll_event event{.events = EPOLLONESHOT | (forReading ? EPOLLIN : 0U) | (forWriting ? EPOLLOUT : 0U), .data = {}};
  // Should both fail, the rank looks again after its nap.
  if (epoll_ctl(awaited_.get(), EPOLL_CTL_MOD, socket.descriptor(), &event) < 0) {
    epoll_ctl(awaited_.get(), EPOLL_CTL_ADD, socket.descriptor(), &event);
  }
}

void Switchboard::watch(Poller& poller) const {
  poller.add(buzzer_.descriptor());
  poller.add(awaited_.get());
  for (const Outgoing& call : outgoing_) call.line ? call.line.watch(poller) : call.dial.watch(poller);
}

std::vector<Connected> Switchboard::advance(const Poller& poller) {
  if (poller.mayBeReady(buzzer_.descriptor())) buzzer_.clear();
  std::array<epoll_event, 16> events{};
  if (poller.mayBeReady(awaited_.get()) && epoll_wait(awaited_.get(), events.data(), events.size(), 0) > 0)
    bell_.ring();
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

bool Switchboard::advance(Outgoing& call) {
  Connected& result = call.result;
  if (!call.line) {
    call.line = Line(call.dial.advance());
    if (!call.line) {
      result.failure = call.dial.failure();
      if (result.failure) result.account = call.dial.account();
      return result.failure.has_value();
    }
    const std::lock_guard lock(mutex_);
    call.line.queue(Frame(Opening::Call).put(rank_).put(result.use).putAll(greeting_));
  }
  call.line.flush();
  if (std::optional<Frame> answer = call.line.receiveExactly()) {
    result.greeting = answer->takeText();
    result.socket = std::move(call.line.socket());
    return true;
  }
  call.line.socket().checkSilence();
  if (!call.line.socket().ended()) return false;
  result.failure = call.line.socket().isCutOff() ? Dial::Failure::Unreachable : Dial::Failure::Refused;
  result.account = "the connection ended as soon as it was made";
  return true;
}

}  // namespace tutti::net
