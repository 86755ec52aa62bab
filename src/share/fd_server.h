// Hands descriptors to this user's other processes on this host. Whoever knows a ticket can ask at any time, so the
// ticket can travel by any means.
#pragma once

#include "base/os/local_socket.h"

namespace tutti::share {

struct Ticket {
  std::uint64_t fdServer;
  std::uint64_t loan;
};

// Keeps descriptors on offer. They must outlive it.
class FdOffer {
 public:
  explicit FdOffer(std::span<const FileDescriptor> files);
  FdOffer(const FdOffer&) = delete;
  FdOffer& operator=(const FdOffer&) = delete;
  ~FdOffer();

  std::uint64_t id() const { return id_; }

 private:
  std::uint64_t id_ = randomWord();
};

// The thread that answers for all of a process's loans, for as long as anyone holds it.
class FdServer {
 public:
  static std::shared_ptr<FdServer> get();

  FdServer();
  ~FdServer();

  Ticket ticketFor(std::uint64_t loan) const { return {name_, loan}; }

 private:
  void serve(const std::stop_token& stop) const;

  std::uint64_t name_ = randomWord();
  LocalSocket listener_;
  std::jthread thread_;
};

// Empty if the loan or its process has ended. `interruption` is called while waiting, and may throw.
std::vector<FileDescriptor> borrow(const Ticket& ticket, const std::function<void()>& interruption);

}  // namespace tutti::share
