#include "net/socket.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

#include "base/error.h"
#include "base/immortal.h"
#include "base/log.h"

namespace tutti::net {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr std::chrono::seconds kLongestIdleBeforeProbing{5};
// TCP_RTO_MAX_MS, from Linux 6.15. Earlier kernels refuse it, and back off for up to two minutes.
constexpr int kLongestBackoffOption = 44;

void setOption(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof value);
}

int millisecondsIn(Duration time) { return static_cast<int>(time / std::chrono::milliseconds(1)); }

// The kernel soon stops retransmitting for a closed socket, unless it has TCP_USER_TIMEOUT. That is set only on
// closing, since it would also end a connection to a receiver that is merely late.
void keepSendingOnceClosed(int descriptor, LinkTimeout timeout) {
  setOption(descriptor, IPPROTO_TCP, TCP_USER_TIMEOUT, millisecondsIn(timeout.longestRecovery()));
}

struct OpenSockets {
  OpenSockets() {
    pthread_atfork([] { immortal<OpenSockets>().mutex.lock(); }, [] { immortal<OpenSockets>().mutex.unlock(); },
                   [] { immortal<OpenSockets>().dropInChild(); });
    std::atexit([] { immortal<OpenSockets>().prepareForExit(); });
  }

  void dropInChild() {
    for (const auto& [descriptor, timeout] : descriptors) close(descriptor);
    descriptors.clear();
    ++forks;
    mutex.unlock();
  }

  // A signal handler may call exit() on a thread that holds the lock.
  void prepareForExit() {
    const std::unique_lock lock(mutex, std::try_to_lock);
    if (!lock) return;
    for (const auto& [descriptor, timeout] : descriptors) keepSendingOnceClosed(descriptor, timeout);
  }

  std::mutex mutex;
  std::map<int, LinkTimeout> descriptors;
  std::map<std::string, Clock::time_point> silenceReportedAt;  // By the peer's address.
  unsigned forks = 0;
};

tcp_info infoOn(int descriptor) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(descriptor, IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

// A listener for both families sees an IPv4 client at a mapped IPv6 address, so all addresses are given in that form.
std::string peerAddressOf(int descriptor) {
  sockaddr_in6 peer{};
  socklen_t size = sizeof peer;
  getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size);
  if (peer.sin6_family == AF_INET6) return {reinterpret_cast<const char*>(&peer.sin6_addr), sizeof(in6_addr)};
  const auto v4 = reinterpret_cast<const char*>(&peer) + offsetof(sockaddr_in, sin_addr);
  return std::string(10, '\0') + "\xff\xff" + std::string(v4, sizeof(in_addr));
}

int unackedIn(const tcp_info& info) { return info.tcpi_retransmits + info.tcpi_probes; }

int queuedBytes(int descriptor, unsigned long which) {
  int bytes = 0;
  ioctl(descriptor, which, &bytes);
  return bytes;
}

// checkSilence() gives up before the kernel does. The kernel's limit is for sockets that nobody checks.
void tune(int descriptor, LinkTimeout timeout) {
  const std::chrono::seconds interval = timeout.keepaliveInterval();
  setOption(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
  setOption(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
  setOption(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, std::min(interval, kLongestIdleBeforeProbing).count());
  setOption(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, interval.count());
  setOption(descriptor, IPPROTO_TCP, TCP_KEEPCNT, timeout.limit / interval + 3);
  setOption(descriptor, IPPROTO_TCP, kLongestBackoffOption, millisecondsIn(timeout.longestBackoff()));
}

// Calls bind or connect.
int withAddress(int (*action)(int, const sockaddr*, socklen_t), int descriptor, const Address& address,
                std::uint16_t port) {
  if (address.isV6) {
    sockaddr_in6 v6{
        .sin6_family = AF_INET6, .sin6_port = htons(port), .sin6_flowinfo = 0, .sin6_addr = {}, .sin6_scope_id = 0};
    std::memcpy(&v6.sin6_addr, address.bytes.data(), sizeof v6.sin6_addr);
    return action(descriptor, reinterpret_cast<const sockaddr*>(&v6), sizeof v6);
  }
  sockaddr_in v4{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {}, .sin_zero = {}};
  std::memcpy(&v4.sin_addr, address.bytes.data(), sizeof v4.sin_addr);
  return action(descriptor, reinterpret_cast<const sockaddr*>(&v4), sizeof v4);
}

int newSocket(const Address& address) {
  return socket(address.isV6 ? AF_INET6 : AF_INET, SOCK_STREAM | kSocketFlags, 0);
}

}  // namespace

template <class Open>
Socket Socket::open(LinkTimeout timeout, Open action) {
  auto& sockets = immortal<OpenSockets>();
  Socket socket;
  const std::lock_guard lock(sockets.mutex);
  socket.forks_ = sockets.forks;
  socket.timeout_ = timeout;
  reserveStandardDescriptors();
  socket.descriptor_ = action();
  if (socket) {
    sockets.descriptors.emplace(socket.descriptor_, timeout);
  } else {
    socket.end(errno);
  }
  return socket;
}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(error_, other.error_);
  std::swap(ended_, other.ended_);
  std::swap(awaitsSending_, other.awaitsSending_);
  std::swap(forks_, other.forks_);
  std::swap(timeout_, other.timeout_);
  std::swap(silence_, other.silence_);
  std::swap(silenceMessage_, other.silenceMessage_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ < 0) return;
  auto& sockets = immortal<OpenSockets>();
  const std::lock_guard lock(sockets.mutex);
  if (forks_ != sockets.forks) return;
  sockets.descriptors.erase(descriptor_);
  keepSendingOnceClosed(descriptor_, timeout_);
  close(descriptor_);
}

Socket Socket::listen(const Address& address, std::uint16_t port, LinkTimeout timeout) {
  Socket socket = open(timeout, [&] { return newSocket(address); });
  if (!socket) return socket;
  setOption(socket.descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.isV6) setOption(socket.descriptor_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  tune(socket.descriptor_, timeout);  // Its connections inherit that.
  if (withAddress(::bind, socket.descriptor_, address, port) < 0 || ::listen(socket.descriptor_, SOMAXCONN) < 0) {
    socket.end(errno);
  }
  return socket;
}

Socket Socket::connect(const Address& address, std::uint16_t port, LinkTimeout timeout) {
  Socket socket = open(timeout, [&] { return newSocket(address); });
  if (!socket) return socket;
  tune(socket.descriptor_, timeout);
  if (withAddress(::connect, socket.descriptor_, address, port) < 0 && errno != EINPROGRESS) socket.end(errno);
  return socket;
}

Socket Socket::accept() const {
  return open(timeout_, [&] { return accept4(descriptor_, nullptr, nullptr, kSocketFlags); });
}

std::uint16_t Socket::port() const {
  sockaddr_in6 local{};  // The port is in the same place in both families.
  socklen_t size = sizeof local;
  checkSystem(getsockname(descriptor_, reinterpret_cast<sockaddr*>(&local), &size), "find a socket's port");
  return ntohs(local.sin6_port);
}

void Socket::end(int error) {
  if (!std::exchange(ended_, true)) error_ = error;
}

std::size_t Socket::moved(ssize_t result) {
  if (result > 0) return static_cast<std::size_t>(result);
  if (result == 0 || (errno != EAGAIN && errno != EINTR)) end(result == 0 ? 0 : errno);
  return 0;
}

std::size_t Socket::write(std::span<iovec> parts) {
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return moved(sendmsg(descriptor_, &message, MSG_NOSIGNAL));
}

std::size_t Socket::read(std::span<iovec> parts) {
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return moved(recvmsg(descriptor_, &message, 0));
}

std::size_t Socket::write(const void* bytes, std::size_t size) {
  return moved(send(descriptor_, bytes, size, MSG_NOSIGNAL));
}

std::size_t Socket::read(void* bytes, std::size_t size) { return moved(recv(descriptor_, bytes, size, 0)); }

void Socket::endWriting() const { shutdown(descriptor_, SHUT_WR); }

bool Socket::hasSentAll() const { return queuedBytes(descriptor_, SIOCOUTQNSD) == 0; }
bool Socket::hasDeliveredAll() const { return queuedBytes(descriptor_, SIOCOUTQ) == 0; }

void Socket::awaitSending(bool awaits) {
  if (std::exchange(awaitsSending_, awaits) != awaits)
    setOption(descriptor_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, awaits ? 1 : 0);
}

void Socket::checkError() {
  int error = 0;
  socklen_t size = sizeof error;
  if (infoOn(descriptor_).tcpi_state != TCP_CLOSE) return;
  getsockopt(descriptor_, SOL_SOCKET, SO_ERROR, &error, &size);
  end(error);
}

void Socket::checkSilence() {
  if (ended_) return;
  const tcp_info info = infoOn(descriptor_);
  const Clock::time_point now = Clock::now();
  const Clock::time_point lastAck = now - std::chrono::milliseconds(info.tcpi_last_ack_recv);
  const SilenceTimer::Verdict verdict = silence_.observe(now, lastAck, unackedIn(info), timeout_);
  if (verdict == SilenceTimer::Verdict::Report) reportSilence(lastAck);
  if (verdict == SilenceTimer::Verdict::GiveUp) end(ETIMEDOUT);
}

// A process has many connections to a host, and one report of each outage is enough.
void Socket::reportSilence(Clock::time_point lastAck) const {
  if (silenceMessage_.empty()) return;
  auto& sockets = immortal<OpenSockets>();
  std::unique_lock lock(sockets.mutex);
  Clock::time_point& reportedAt = sockets.silenceReportedAt[peerAddressOf(descriptor_)];
  if (reportedAt > lastAck) return;
  reportedAt = Clock::now();
  lock.unlock();
  log::alert(text("{} for {:g} s; the link is given up after {} s (TUTTI_LINK_TIMEOUT)", silenceMessage_,
                  Seconds(timeout_.reportAfter()).count(), timeout_.limit.count()));
}

bool Socket::isSilent() const { return unackedIn(infoOn(descriptor_)) > 1; }

bool Socket::isCutOff() const {
  return error_ == ETIMEDOUT || error_ == EHOSTUNREACH || error_ == ENETUNREACH || error_ == ENETDOWN ||
         error_ == EHOSTDOWN;
}

void Poller::add(int descriptor, bool forWriting) {
  watched_.push_back({descriptor, static_cast<short>(POLLIN | (forWriting ? POLLOUT : 0)), 0});
}

bool Poller::wait(Duration longest) {
  longest = std::max(longest, Duration::zero());
  const int count = poll(watched_.data(), watched_.size(),
                         static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(longest).count()));
  ready_.clear();
  for (const pollfd& entry : watched_) ready_[entry.fd] = entry.revents != 0;
  watched_.clear();
  return count != 0;
}

bool Poller::mayBeReady(int descriptor) const {
  const auto found = ready_.find(descriptor);
  return found == ready_.end() || found->second;
}

EventFd::EventFd() : event_(checkSystem(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event")) {}

void EventFd::signal() const { eventfd_write(event_.get(), 1); }

void EventFd::clear() const {
  eventfd_t count = 0;
  eventfd_read(event_.get(), &count);
}

}  // namespace tutti::net
