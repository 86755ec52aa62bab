// Hands descriptors to this user's other processes on this host. Whoever knows a ticket can ask at any time, so the
// ticket can travel by any means.
#pragma once

#include "base/os/local_socket.h"

namespace tutti::share {

struct Ticket {
  std::uint64_t lender;
  std::uint64_t loan;
};

// Keeps descriptors on offer. They must outlive it.
class Loan {
 public:
  explicit Loan(std::span<const FileDescriptor> files);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan();

  std::uint64_t id() const { return id_; }

 private:
  std::uint64_t id_ = randomWord();
};

// The thread that answers for all of a process's loans, for as long as anyone holds it.
class Lender {
 public:
  static std::shared_ptr<Lender> get();

  Lender();
  ~Lender();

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
