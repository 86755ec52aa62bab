#include "net/socket.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <cstring>
#include <mutex>
#include <set>

#include "base/error.h"
#include "base/immortal.h"

namespace tutti::net {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;
constexpr int kSecondsBeforeProbing = 5;
constexpr int kSecondsBetweenProbes = 2;

struct OpenSockets {
  OpenSockets() {
    pthread_atfork([] { immortal<OpenSockets>().mutex.lock(); }, [] { immortal<OpenSockets>().mutex.unlock(); },
                   [] { immortal<OpenSockets>().dropInChild(); });
  }

  void dropInChild() {
    for (const int descriptor : descriptors) close(descriptor);
    descriptors.clear();
    ++forks;
    mutex.unlock();
  }

  std::mutex mutex;
  std::set<int> descriptors;
  unsigned forks = 0;
};

void setOption(int descriptor, int level, int name, int value) {
  setsockopt(descriptor, level, name, &value, sizeof value);
}

int queuedBytes(int descriptor, unsigned long which) {
  int bytes = 0;
  ioctl(descriptor, which, &bytes);
  return bytes;
}

void tune(int descriptor) {
  setOption(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
  setOption(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
  setOption(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, kSecondsBeforeProbing);
  setOption(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, kSecondsBetweenProbes);
  setOption(descriptor, IPPROTO_TCP, TCP_KEEPCNT,
            (kLongestSilence / std::chrono::seconds(1) - kSecondsBeforeProbing) / kSecondsBetweenProbes);
}

// Calls bind or connect.
int withEndpoint(int (*action)(int, const sockaddr*, socklen_t), int descriptor, const Address& address,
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
Socket Socket::open(Open action) {
  auto& sockets = immortal<OpenSockets>();
  Socket socket;
  const std::lock_guard lock(sockets.mutex);
  socket.forks_ = sockets.forks;
  reserveStandardDescriptors();
  socket.descriptor_ = action();
  if (socket) {
    sockets.descriptors.insert(socket.descriptor_);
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
  return *this;
}

Socket::~Socket() {
  if (descriptor_ < 0) return;
  auto& sockets = immortal<OpenSockets>();
  const std::lock_guard lock(sockets.mutex);
  if (forks_ != sockets.forks) return;
  sockets.descriptors.erase(descriptor_);
  close(descriptor_);
}

Socket Socket::listen(const Address& address, std::uint16_t port) {
  Socket socket = open([&] { return newSocket(address); });
  if (!socket) return socket;
  setOption(socket.descriptor_, SOL_SOCKET, SO_REUSEADDR, 1);
  if (address.isV6) setOption(socket.descriptor_, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  tune(socket.descriptor_);  // Its connections inherit that.
  if (withEndpoint(::bind, socket.descriptor_, address, port) < 0 || ::listen(socket.descriptor_, SOMAXCONN) < 0) {
    socket.end(errno);
  }
  return socket;
}

Socket Socket::connect(const Address& address, std::uint16_t port) {
  Socket socket = open([&] { return newSocket(address); });
  if (!socket) return socket;
  tune(socket.descriptor_);
  if (withEndpoint(::connect, socket.descriptor_, address, port) < 0 && errno != EINPROGRESS) socket.end(errno);
  return socket;
}

Socket Socket::accept() const {
  return open([&] { return accept4(descriptor_, nullptr, nullptr, kSocketFlags); });
}

std::uint16_t Socket::port() const {
  sockaddr_in6 endpoint{};  // The port is in the same place in both families.
  socklen_t size = sizeof endpoint;
  checkSystem(getsockname(descriptor_, reinterpret_cast<sockaddr*>(&endpoint), &size), "find a socket's port");
  return ntohs(endpoint.sin6_port);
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
  tcp_info info{};
  socklen_t infoSize = sizeof info;
  if (getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &info, &infoSize) < 0 || info.tcpi_state != TCP_CLOSE) return;
  getsockopt(descriptor_, SOL_SOCKET, SO_ERROR, &error, &size);
  end(error);
}

// Keep-alive covers an idle connection. TCP_USER_TIMEOUT would cover a busy one, but also ends one to a stopped
// process.
void Socket::checkSilence() {
  tcp_info info{};
  socklen_t size = sizeof info;
  if (ended_ || getsockopt(descriptor_, IPPROTO_TCP, TCP_INFO, &info, &size) < 0) return;
  const bool unanswered = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2;
  if (unanswered && std::chrono::milliseconds(info.tcpi_last_ack_recv) > kLongestSilence) end(ETIMEDOUT);
}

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

Buzzer::Buzzer() : event_(checkSystem(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an event")) {}

void Buzzer::press() const { eventfd_write(event_.get(), 1); }

void Buzzer::clear() const {
  eventfd_t presses = 0;
  eventfd_read(event_.get(), &presses);
}

}  // namespace tutti::net
