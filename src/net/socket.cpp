#include "net/socket.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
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
// TCP_CLOSE. Only glibc's header has it, and that one has only the older part of tcp_info.
constexpr int kClosedState = 7;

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

// Calls getsockname or getpeername. A listener for both families sees an IPv4 client at a mapped IPv6 address.
Address addressOf(int (*action)(int, sockaddr*, socklen_t*), int descriptor) {
  sockaddr_in6 raw{};
  socklen_t size = sizeof raw;
  action(descriptor, reinterpret_cast<sockaddr*>(&raw), &size);
  Address address{.isV6 = raw.sin6_family == AF_INET6 && !IN6_IS_ADDR_V4MAPPED(&raw.sin6_addr), .bytes = {}};
  const void* v4 = reinterpret_cast<const char*>(&raw) + offsetof(sockaddr_in, sin_addr);
  if (raw.sin6_family == AF_INET6) v4 = &raw.sin6_addr.s6_addr[sizeof(in6_addr) - sizeof(in_addr)];
  std::memcpy(address.bytes.data(), address.isV6 ? &raw.sin6_addr : v4,
              address.isV6 ? sizeof(in6_addr) : sizeof(in_addr));
  return address;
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

// The kernel may give a client the port at which rank 0 will listen. They can share it only if both allow that.
int newSocket(const Address& address) {
  const int descriptor = socket(address.isV6 ? AF_INET6 : AF_INET, SOCK_STREAM | kSocketFlags, 0);
  if (descriptor >= 0) setOption(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
  return descriptor;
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
  std::swap(ownName_, other.ownName_);
  std::swap(peerName_, other.peerName_);
  std::swap(tls_, other.tls_);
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
  if (address.isV6) setOption(socket.descriptor_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  tune(socket.descriptor_, timeout);  // Its connections inherit that.
  if (withAddress(::bind, socket.descriptor_, address, port) < 0 || ::listen(socket.descriptor_, SOMAXCONN) < 0) {
    socket.end(errno);
  }
  return socket;
}

std::pair<Socket, Socket> Socket::pair() {
  std::array ends{-1, -1};
  Socket first =
      open({}, [&] { return socketpair(AF_UNIX, SOCK_STREAM | kSocketFlags, 0, ends.data()) == 0 ? ends[0] : -1; });
  return {std::move(first), open({}, [&] { return ends[1]; })};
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

bool Socket::isLoopback() const {
  const Address own = addressOf(getsockname, descriptor_);
  return own == addressOf(getpeername, descriptor_) || (!own.isV6 && own.bytes[0] == IN_LOOPBACKNET);
}

bool Socket::advanceHandshake() { return moved(tls_->handshake()) != 0; }

void Socket::readAhead() {
  if (tls_) tls_->readAhead();
}

void Socket::nameEnds(std::string own, std::string peer) {
  ownName_ = std::move(own);
  peerName_ = std::move(peer);
}

void Socket::end(int error) {
  if (!std::exchange(ended_, true)) error_ = error;
}

std::size_t Socket::moved(ssize_t result) {
  if (result > 0) return static_cast<std::size_t>(result);
  if (result == 0 || (errno != EAGAIN && errno != EINTR)) end(result == 0 ? 0 : errno);
  return 0;
}

// A link that changes data cannot be trusted again, and no later event could explain it better. So it fails at once.
std::size_t Socket::movedByTls(ssize_t result) {
  if (result >= 0 || errno != EBADMSG || ended_) return moved(result);
  end(EBADMSG);
  std::string from = peerName_.empty() ? addressOf(getpeername, descriptor_).text() : peerName_;
  std::string to = ownName_.empty() ? addressOf(getsockname, descriptor_).text() : ownName_;
  if (tls_->failedAtPeer()) std::swap(from, to);
  throw Error::namingRank(Status::RemoteError,
                          text("data from {} to {} was changed in transit (TLS: {})", from, to, tls_->failure()));
}

std::size_t Socket::write(std::span<iovec> parts) {
  if (tls_) return movedByTls(tls_->write(parts));
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return moved(sendmsg(descriptor_, &message, MSG_NOSIGNAL));
}

std::size_t Socket::read(std::span<iovec> parts) {
  if (tls_) return movedByTls(tls_->read(parts));
  msghdr message{};
  message.msg_iov = parts.data();
  message.msg_iovlen = parts.size();
  return moved(recvmsg(descriptor_, &message, 0));
}

std::size_t Socket::write(const void* bytes, std::size_t size) {
  std::array parts{iovec{const_cast<void*>(bytes), size}};
  return write(parts);
}

std::size_t Socket::read(void* bytes, std::size_t size) {
  std::array parts{iovec{bytes, size}};
  return read(parts);
}

void Socket::endWriting() const { shutdown(descriptor_, SHUT_WR); }

bool Socket::hasSentAll() const { return queuedBytes(descriptor_, SIOCOUTQNSD) == 0; }
bool Socket::hasDeliveredAll() const { return queuedBytes(descriptor_, SIOCOUTQ) == 0; }

void Socket::awaitSending(bool awaits) {
  if (std::exchange(awaitsSending_, awaits) != awaits)
    setOption(descriptor_, IPPROTO_TCP, TCP_NOTSENT_LOWAT, awaits ? 1 : 0);
}

Socket::SendTimes Socket::sendTimes() const {
  const tcp_info info = infoOn(descriptor_);
  return {std::chrono::microseconds(info.tcpi_busy_time), std::chrono::microseconds(info.tcpi_rwnd_limited)};
}

Duration Socket::roundTrip() const {
  const std::uint32_t microseconds = infoOn(descriptor_).tcpi_min_rtt;
  return std::chrono::microseconds(microseconds != UINT32_MAX ? microseconds : 0);
}

void Socket::checkError() {
  int error = 0;
  socklen_t size = sizeof error;
  if (infoOn(descriptor_).tcpi_state != kClosedState) return;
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
  if (peerName_.empty()) return;
  auto& sockets = immortal<OpenSockets>();
  std::unique_lock lock(sockets.mutex);
  Clock::time_point& reportedAt = sockets.silenceReportedAt[addressOf(getpeername, descriptor_).text()];
  if (reportedAt > lastAck) return;
  reportedAt = Clock::now();
  lock.unlock();
  log::alert(text("{} has had no answer from {} for {:g} s; the link is given up after {} s (TUTTI_LINK_TIMEOUT)",
                  ownName_, peerName_, Seconds(timeout_.reportAfter()).count(), timeout_.limit.count()));
}

bool Socket::isSilent() const { return unackedIn(infoOn(descriptor_)) > 1; }

bool Socket::isCutOff() const {
  return error_ == ETIMEDOUT || error_ == EHOSTUNREACH || error_ == ENETUNREACH || error_ == ENETDOWN ||
         error_ == EHOSTDOWN || error_ == EBADMSG;
}

void Poller::add(int descriptor, bool forWriting) {
  watched_.push_back({descriptor, static_cast<short>(POLLIN | (forWriting ? POLLOUT : 0)), 0});
}

void Poller::add(const Socket& socket, bool forWriting) {
  add(socket.descriptor(), forWriting);
  if (socket.tls() != nullptr && socket.tls()->hasUnread()) withUnread_.push_back(socket.descriptor());
}

bool Poller::wait(Duration longest) {
  longest = withUnread_.empty() ? std::max(longest, Duration::zero()) : Duration::zero();
  const int count = poll(watched_.data(), watched_.size(),
                         static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(longest).count()));
  ready_.clear();
  for (const pollfd& entry : watched_) ready_[entry.fd] = entry.revents != 0;
  for (const int descriptor : withUnread_) ready_[descriptor] = true;
  watched_.clear();
  return !std::exchange(withUnread_, {}).empty() || count != 0;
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
