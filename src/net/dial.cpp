#include "net/dial.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>

#include "base/error.h"

namespace tutti::net {
namespace {

using namespace std::chrono_literals;

constexpr Duration kHeadStart = 100ms;
constexpr Duration kPauseAfterHangUp = 10ms;
constexpr int kMostHangUps = 20;

bool isConnected(const Socket& socket) {
  sockaddr_in6 peer{};
  socklen_t size = sizeof peer;
  return getpeername(socket.descriptor(), reinterpret_cast<sockaddr*>(&peer), &size) == 0;
}

}  // namespace

Dial::Dial(const Contact& contact, const Secret& secret)
    : port_(contact.port()), leftOut_(contact.leftOut()), secret_(secret) {
  const Clock::time_point now = Clock::now();
  for (const Address& address : contact.addresses()) {
    attempts_.push_back({address, now + std::ssize(attempts_) * kHeadStart});
  }
}

void Dial::watch(Poller& poller) const {
  for (const Attempt& attempt : attempts_) {
    if (attempt.socket) poller.add(attempt.socket.descriptor());
  }
}

Socket Dial::advance() {
  const Clock::time_point now = Clock::now();
  bool allBeforeFailed = true;
  for (Attempt& attempt : attempts_) {
    if (allBeforeFailed && attempt.hangUps == 0) attempt.start = std::min(attempt.start, now);
    if (!attempt.failure && now >= attempt.start && advance(attempt, now)) return std::move(attempt.socket);
    allBeforeFailed &= attempt.failure.has_value();
  }
  return {};
}

bool Dial::advance(Attempt& attempt, Clock::time_point now) {
  Socket& socket = attempt.socket;
  if (!socket) socket = Socket::connect(attempt.address, port_);
  const Challenge* challenge = socket.ended() ? nullptr : attempt.challenge.readFrom(socket);
  if (challenge != nullptr && challenge->magic != Challenge::kMagic) {
    giveUp(attempt, Failure::Refused, "what listens there is not Tutti");
  } else if (challenge != nullptr && challenge->protocol != kProtocol) {
    giveUp(attempt, Failure::Rejected,
           text("it has another version of Tutti, with wire version {} and not {}", challenge->protocol, kProtocol));
  } else if (challenge != nullptr && !attempt.expected) {
    const Response response = Response::to(*challenge, secret_);
    attempt.expected = response.confirmation(*challenge, secret_);
    socket.write(&response, sizeof response);
  } else if (const Signature* confirmation = attempt.expected ? attempt.confirmation.readFrom(socket) : nullptr) {
    if (matches(*confirmation, *attempt.expected)) return true;
    giveUp(attempt, Failure::Rejected, "it has another secret");
  } else if (now - attempt.start > kLongestSilence && !socket.ended() && !isConnected(socket)) {
    giveUp(attempt, Failure::Unreachable, "no answer");
  }
  if (socket.ended()) noteEnd(attempt, now);
  return false;
}

void Dial::noteEnd(Attempt& attempt, Clock::time_point now) {
  const int error = attempt.socket.error();
  // A listener that is crowded, or that this process kept waiting, drops callers that have yet to prove themselves.
  if (error == 0 || error == ECONNRESET || error == EPIPE) {
    if (attempt.hangUps == kMostHangUps) return giveUp(attempt, Failure::Refused, "it keeps hanging up");
    attempt = {
        .address = attempt.address, .start = now + attempt.hangUps * kPauseAfterHangUp, .hangUps = attempt.hangUps + 1};
    return;
  }
  const bool exhausted = error == EMFILE || error == ENFILE || error == ENOMEM || error == ENOBUFS;
  // An address that this host has no route to at all says nothing about the other host.
  const bool silent = attempt.socket.isCutOff() && (error != ENETUNREACH || attempts_.size() == 1);
  giveUp(attempt,
         exhausted ? Failure::NoResources
         : silent  ? Failure::Unreachable
                   : Failure::Refused,
         std::generic_category().message(error));
}

void Dial::giveUp(Attempt& attempt, Failure failure, std::string reason) {
  attempt.failure = failure;
  attempt.reason = std::move(reason);
  attempt.socket = {};
}

std::optional<Dial::Failure> Dial::failure() const {
  Failure worst = Failure::Refused;
  for (const Attempt& attempt : attempts_) {
    if (!attempt.failure) return std::nullopt;
    worst = std::max(worst, *attempt.failure);
  }
  return worst;
}

std::string Dial::account() const {
  std::string tried;
  for (const Attempt& attempt : attempts_) {
    tried += text("{}{}:{} ({})", tried.empty() ? "" : ", ", attempt.address.text(), port_,
                  attempt.socket && isConnected(attempt.socket) ? "connected, but it says nothing" : attempt.reason);
  }
  if (tried.empty()) return "it has no address to try";
  if (leftOut_ == 0) return "tried " + tried;
  // This comes first because a long message is cut short.
  return text("no room for {} of its addresses (NCCL_SOCKET_IFNAME chooses among them); tried {}", leftOut_, tried);
}

}  // namespace tutti::net
