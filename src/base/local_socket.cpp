#include "base/local_socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>

#include "base/error.h"

namespace tutti {
namespace {

constexpr int kSocketFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

FileDescriptor openSocket() {
  return FileDescriptor(checkSystem(socket(AF_UNIX, SOCK_SEQPACKET | kSocketFlags, 0), "open a local socket"));
}

// Calls bind or connect with the abstract address for a name.
int withAddress(int (*action)(int, const sockaddr*, socklen_t), const FileDescriptor& socket, std::uint64_t name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  const std::size_t length = text("tutti-{:016x}", name).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return action(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                offsetof(sockaddr_un, sun_path) + 1 + length);
}

ucred otherEndOf(const FileDescriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  checkSystem(getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size), "identify a local peer");
  return peer;
}

// A one-byte message with room for a descriptor.
struct Envelope {
  Envelope() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

LocalSocket LocalSocket::listen(std::uint64_t name) {
  FileDescriptor socket = openSocket();
  const int bound = withAddress(::bind, socket, name);
  if (bound < 0 && errno == EADDRINUSE) return {};
  checkSystem(bound, "name a local socket");
  checkSystem(::listen(socket.get(), SOMAXCONN), "listen on a local socket");
  return LocalSocket(std::move(socket));
}

LocalSocket LocalSocket::connect(std::uint64_t name) {
  LocalSocket connection(openSocket());
  const int connected = withAddress(::connect, connection.socket_, name);
  if (connected < 0 && (errno == ECONNREFUSED || errno == EAGAIN)) return {};
  checkSystem(connected, "connect to a local socket");
  if (!connection.isOwnUser()) fail(Status::InvalidUsage, "all ranks must run as the same user");
  return connection;
}

LocalSocket LocalSocket::accept() const {
  const int accepted = accept4(socket_.get(), nullptr, nullptr, kSocketFlags);
  if (accepted < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return {};
  LocalSocket connection(FileDescriptor(checkSystem(accepted, "accept a local connection")));
  return connection.isOwnUser() ? std::move(connection) : LocalSocket();
}

bool LocalSocket::isOwnUser() const { return otherEndOf(socket_).uid == geteuid(); }

bool LocalSocket::otherEndHasDied() const {
  const pid_t pid = otherEndOf(socket_).pid;
  if (pid == 0) return false;  // It is in another namespace.
  const FileDescriptor process(static_cast<int>(syscall(SYS_pidfd_open, pid, 0)));
  if (!process) return errno == ESRCH;
  pollfd ended{.fd = process.get(), .events = POLLIN, .revents = 0};
  return poll(&ended, 1, 0) > 0;
}

bool LocalSocket::readableWithin(Duration timeout) const {
  pollfd watched{.fd = socket_.get(), .events = POLLIN, .revents = 0};
  return poll(&watched, 1, static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(timeout).count())) > 0;
}

bool LocalSocket::sendBytes(const void* bytes, std::size_t size) const {
  return ::send(socket_.get(), bytes, size, MSG_NOSIGNAL) == static_cast<ssize_t>(size);
}

bool LocalSocket::receiveBytes(void* bytes, std::size_t size) const {
  return recv(socket_.get(), bytes, size, MSG_TRUNC) == static_cast<ssize_t>(size);
}

bool LocalSocket::sendFile(const FileDescriptor& file) const {
  Envelope envelope;
  cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = file.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  return sendmsg(socket_.get(), &envelope.header, MSG_NOSIGNAL) == 1;
}

FileDescriptor LocalSocket::receiveFile() const {
  Envelope envelope;
  if (recvmsg(socket_.get(), &envelope.header, MSG_CMSG_CLOEXEC) != 1) return {};
  if ((envelope.header.msg_flags & MSG_CTRUNC) != 0) {
    fail(Status::SystemError, "cannot receive a descriptor: too many open files");
  }
  const cmsghdr* rights = CMSG_FIRSTHDR(&envelope.header);
  int number = -1;
  if (rights != nullptr) std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return FileDescriptor(number);
}

}  // namespace tutti
