#include "base/os/local_socket.h"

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
  reserveStandardDescriptors();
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

// A one-byte message with space for descriptors.
struct FdMessage {
  FdMessage() {
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  char byte = 0;
  iovec part{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(SharedMemory::kMostFiles * sizeof(int))> control{};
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
  reserveStandardDescriptors();
  const int accepted = accept4(socket_.get(), nullptr, nullptr, kSocketFlags);
  if (accepted < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return {};
  LocalSocket connection(FileDescriptor(checkSystem(accepted, "accept a local connection")));
  return connection.isOwnUser() ? std::move(connection) : LocalSocket();
}

bool LocalSocket::isOwnUser() const { return otherEndOf(socket_).uid == geteuid(); }

bool LocalSocket::otherEndHasDied() const {
  const pid_t pid = otherEndOf(socket_).pid;
  if (pid == 0) return false;  // It is in another namespace.
  reserveStandardDescriptors();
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

bool LocalSocket::sendFiles(std::span<const FileDescriptor> files) const {
  FdMessage message;
  message.header.msg_controllen = CMSG_SPACE(files.size() * sizeof(int));
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(files.size() * sizeof(int));
  for (std::size_t index = 0; index < files.size(); ++index) {
    const int number = files[index].get();
    std::memcpy(CMSG_DATA(rights) + index * sizeof number, &number, sizeof number);
  }
  const ssize_t sent = sendmsg(socket_.get(), &message.header, MSG_NOSIGNAL);
  if (sent < 0 && errno == ETOOMANYREFS) {
    fail(Status::SystemError,
         "cannot send descriptors: more are on their way than the limit on open files (ulimit -n)");
  }
  return sent == 1;
}

std::vector<FileDescriptor> LocalSocket::receiveFiles() const {
  // Allocating after the descriptors have come could fail, and leak them.
  std::vector<FileDescriptor> files;
  files.reserve(SharedMemory::kMostFiles);
  reserveStandardDescriptors();
  FdMessage message;
  if (recvmsg(socket_.get(), &message.header, MSG_CMSG_CLOEXEC) != 1) return {};
  const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  for (std::size_t at = 0; rights != nullptr && CMSG_LEN(at) < rights->cmsg_len; at += sizeof(int)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights) + at, sizeof number);
    files.emplace_back(number);
  }
  if ((message.header.msg_flags & MSG_CTRUNC) != 0) {
    fail(Status::SystemError, "cannot receive a descriptor: too many open files");
  }
  return files;
}

}  // namespace tutti
