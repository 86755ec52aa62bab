// Non-blocking TCP sockets, with or without TLS, and waiting for them.
#pragma once

#include <poll.h>
#include <sys/uio.h>

#include <span>
#include <unordered_map>

#include "base/os/files.h"
#include "base/os/system.h"
#include "base/waiting.h"
#include "net/address_list.h"
#include "net/link_timeout.h"
#include "net/tls.h"

namespace tutti::net {

// A forked child closes its copies of these. Otherwise the connections would outlive the parent and hide its death.
class Socket {
 public:
  Socket() = default;
  Socket(Socket&& other) noexcept { *this = std::move(other); }
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  // These leave the reason for a failure in error(). Port 0 is any.
  static Socket listen(const Address& address, std::uint16_t port, LinkTimeout timeout);
  static Socket connect(const Address& address, std::uint16_t port, LinkTimeout timeout);
  Socket accept() const;
  // Two Unix sockets that are connected to each other.
  static std::pair<Socket, Socket> pair();

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  std::uint16_t port() const;

  // Whether both ends have one address, or this end a loopback address, so that no packet leaves the network namespace.
  bool isLoopback() const;

  // The arguments are those of Tls, after the descriptor.
  template <class... Arguments>
  void startTls(Arguments&&... arguments) {
    tls_ = std::make_unique<Tls>(descriptor_, std::forward<Arguments>(arguments)...);
  }
  // Returns whether it has finished. If it fails, the socket ends, and tls() knows why.
  bool advanceHandshake();
  const Tls* tls() const { return tls_.get(); }
  // Goes on in the clear. Both ends must do so at the same place in both directions, between two writes.
  void stopTls() { tls_.reset(); }
  // For an owner that waits for the socket only after a read has blocked.
  void readAhead();

  // They give the number of bytes moved: 0 if it would block, or if it has ended. A byte that has been written is in
  // the kernel. What a write has not taken must be offered again, unchanged. They fail, once, if TLS finds that the
  // data was changed in transit.
  std::size_t write(std::span<iovec> parts);
  std::size_t read(std::span<iovec> parts);
  std::size_t write(const void* bytes, std::size_t size);
  std::size_t read(void* bytes, std::size_t size);
  void endWriting() const;
  // Whether all that was written has left this host, and whether the other host has it too.
  bool hasSentAll() const;
  bool hasDeliveredAll() const;
  // Makes it count as writable only once it has sent all.
  void awaitSending(bool awaits);

  // Totals since the connection was made.
  struct SendTimes {
    Duration busy;        // With data that had not been acknowledged.
    Duration windowFull;  // The part of that for which the receiver had no room.
  };
  SendTimes sendTimes() const;
  Duration roundTrip() const;  // The shortest so far.

  // Ends it if the connection has failed, which otherwise only a read or a write shows.
  void checkError();
  // Call it now and then. It reports a link that has gone silent, and ends the socket once the link is lost.
  void checkSilence();
  // How messages name the two ends, as in "rank 0" and "rank 1 on two". Without names, silence is not reported.
  void nameEnds(std::string own, std::string peer);
  // Whether several packets in a row have not been acknowledged.
  bool isSilent() const;
  bool ended() const { return ended_; }
  int error() const { return error_; }  // 0 if the other end closed it.
  // Whether the link has failed, rather than the process at its other end.
  bool isCutOff() const;

 private:
  template <class Open>
  static Socket open(LinkTimeout timeout, Open action);
  void reportSilence(Clock::time_point lastAck) const;
  void end(int error);
  std::size_t moved(ssize_t result);
  std::size_t movedByTls(ssize_t result);

  int descriptor_ = -1;
  int error_ = 0;
  bool ended_ = false;
  bool awaitsSending_ = false;
  unsigned forks_ = 0;
  LinkTimeout timeout_;
  SilenceTimer silence_;
  std::string ownName_;
  std::string peerName_;
  std::unique_ptr<Tls> tls_;
};

// One round of waiting for descriptors.
class Poller {
 public:
  void add(int descriptor, bool forWriting = false);
  // It also counts as ready if TLS holds data that has not been read.
  void add(const Socket& socket, bool forWriting = false);
  // Returns whether any is ready, and forgets them for the next round.
  bool wait(Duration longest);
  // Whether the last wait() found it ready. Also true if that wait did not include it.
  bool mayBeReady(int descriptor) const;
  // Those that have been added for the next round.
  std::span<const pollfd> watched() const { return watched_; }

 private:
  std::vector<pollfd> watched_;
  std::vector<int> withUnread_;
  std::unordered_map<int, bool> ready_;
};

// Wakes a thread that waits in a Poller.
class EventFd {
 public:
  EventFd();

  int descriptor() const { return event_.get(); }
  void signal() const;
  void clear() const;

 private:
  FileDescriptor event_;
};

}  // namespace tutti::net
