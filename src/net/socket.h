// Non-blocking TCP sockets, and waiting for them.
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

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  std::uint16_t port() const;

  // They give the number of bytes moved: 0 if it would block, or if it has ended.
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

  // Ends it if the connection has failed, which otherwise only a read or a write shows.
  void checkError();
  // Call it now and then. It reports a link that has gone silent, and ends the socket once the link is lost.
  void checkSilence();
  // How that report starts, as in "rank 0 has had no answer from rank 1 on two". Without this there is no report.
  void describeSilenceAs(std::string message) { silenceMessage_ = std::move(message); }
  // Whether several packets in a row have not been acknowledged.
  bool isSilent() const;
  bool ended() const { return ended_; }
  int error() const { return error_; }  // 0 if the other end closed it.
  // Whether the other host, rather than only its process, is out of reach.
  bool isCutOff() const;

 private:
  template <class Open>
  static Socket open(LinkTimeout timeout, Open action);
  void reportSilence(Clock::time_point lastAck) const;
  void end(int error);
  std::size_t moved(ssize_t result);

  int descriptor_ = -1;
  int error_ = 0;
  bool ended_ = false;
  bool awaitsSending_ = false;
  unsigned forks_ = 0;
  LinkTimeout timeout_;
  SilenceTimer silence_;
  std::string silenceMessage_;
};

// One round of waiting for descriptors.
class Poller {
 public:
  void add(int descriptor, bool forWriting = false);
  // Returns whether any is ready, and forgets them for the next round.
  bool wait(Duration longest);
  // Whether the last wait() found it ready. Also true if that wait did not include it.
  bool mayBeReady(int descriptor) const;
  // Those that have been added for the next round.
  std::span<const pollfd> watched() const { return watched_; }

 private:
  std::vector<pollfd> watched_;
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
