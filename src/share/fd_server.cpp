#include "share/fd_server.h"

#include <unordered_map>

#include "base/error.h"
#include "base/shared_by_key.h"

namespace tutti::share {
namespace {

using namespace std::chrono_literals;

struct Loans {
  std::mutex mutex;
  std::unordered_map<std::uint64_t, std::span<const FileDescriptor>> files;
};

void answer(const LocalSocket& borrower) {
  std::uint64_t id = 0;
  if (!borrower || !borrower.readableWithin(1s) || !borrower.receive(id)) return;
  auto& loans = perProcess<Loans>();
  const std::lock_guard lock(loans.mutex);
  if (const auto found = loans.files.find(id); found != loans.files.end()) borrower.sendFiles(found->second);
}

}  // namespace

FdOffer::FdOffer(std::span<const FileDescriptor> files) {
  auto& loans = perProcess<Loans>();
  const std::lock_guard lock(loans.mutex);
  loans.files[id_] = files;
}

FdOffer::~FdOffer() {
  auto& loans = perProcess<Loans>();
  const std::lock_guard lock(loans.mutex);
  loans.files.erase(id_);
}

std::shared_ptr<FdServer> FdServer::get() {
  return sharedByKey<FdServer>(0, [] { return std::make_shared<FdServer>(); });
}

FdServer::FdServer()
    : listener_(LocalSocket::listen(name_)),
      thread_(startThread("tutti-fds", [this](const std::stop_token& stop) { serve(stop); })) {}

FdServer::~FdServer() {
  thread_.request_stop();
  try {
    LocalSocket::connect(name_);  // Wakes the thread.
  } catch (const Error&) {        // It also wakes by itself.
  }
}

void FdServer::serve(const std::stop_token& stop) const {
  while (!stop.stop_requested()) {
    try {
      if (listener_.readableWithin(500ms)) answer(listener_.accept());
    } catch (const std::exception&) {  // Out of descriptors, say. The borrower waits, and the next try may do better.
      std::this_thread::sleep_for(10ms);
    }
  }
}

std::vector<FileDescriptor> borrow(const Ticket& ticket, const std::function<void()>& interruption) {
  // A lender's queue may be full, and it hangs up on a borrower that is slow to ask.
  constexpr int kAttempts = 4;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::this_thread::sleep_for(attempt * 10ms);
    const LocalSocket fdServer = LocalSocket::connect(ticket.fdServer);
    if (!fdServer || !fdServer.send(ticket.loan)) continue;
    while (!fdServer.readableWithin(10ms)) interruption();
    if (std::vector<FileDescriptor> files = fdServer.receiveFiles(); !files.empty()) return files;
  }
  return {};
}

}  // namespace tutti::share
