#include "share/fd_server.h"

#include "base/shared_by_key.h"
#include "base/timeouts.h"

namespace tutti::share {
namespace {

using namespace std::chrono_literals;

struct Offers {
  std::mutex mutex;  // Never held during a driver call, nor while a descriptor is closed.
  std::map<std::uint64_t, const FdOffer*> byId;
};

}  // namespace

FdOffer::FdOffer(std::span<const FileDescriptor> offered, Health* serverFault) : files(offered), fault(serverFault) {
  auto& offers = perProcess<Offers>();
  const std::lock_guard lock(offers.mutex);
  offers.byId[id] = this;
}

FdOffer::~FdOffer() {
  auto& offers = perProcess<Offers>();
  const std::lock_guard lock(offers.mutex);
  offers.byId.erase(id);
}

std::shared_ptr<FdServer> FdServer::get() {
  perProcess<Offers>();  // Made here, since the thread could not report a failure to make it.
  return sharedByKey<FdServer>(0, [] { return std::make_shared<FdServer>(); });
}

FdServer::~FdServer() {
  thread_.request_stop();
  try {
    LocalSocket::connect(name_);  // Wakes the thread.
  } catch (const Error&) {        // It also wakes by itself.
  }
}

void FdServer::run(const std::stop_token& stop) const {
  auto& offers = perProcess<Offers>();
  while (!stop.stop_requested()) {
    try {
      const LocalSocket client = listener_.readableWithin(500ms) ? listener_.accept() : LocalSocket();
      std::uint64_t id = 0;
      if (!client || !client.readableWithin(timeouts::kFdRequest) || !client.receive(id)) continue;
      const std::lock_guard lock(offers.mutex);
      if (const auto found = offers.byId.find(id); found != offers.byId.end()) client.sendFiles(found->second->files);
    } catch (const std::exception&) {  // Out of descriptors, say. The client waits, and the next try may do better.
      std::this_thread::sleep_for(10ms);
      const std::lock_guard lock(offers.mutex);
      for (const auto& [id, offer] : offers.byId) {
        if (offer->fault != nullptr) offer->fault->report(currentError());
      }
    }
  }
}

std::vector<FileDescriptor> fetchFiles(const FdHandle& handle, int owner, const std::function<void()>& interruption) {
  // The server's backlog may be full, and it hangs up on a client that is slow to ask.
  constexpr int kAttempts = 4;
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    std::this_thread::sleep_for(attempt * 10ms);
    const LocalSocket server = LocalSocket::connect(handle.server);
    if (!server || !server.send(handle.offer)) continue;
    while (!server.readableWithin(10ms)) interruption();
    if (std::vector<FileDescriptor> files = server.receiveFiles(); !files.empty()) return files;
  }
  throw Error::namingRank(Status::RemoteError, text("rank {} no longer has the buffer that it passed", owner));
}

}  // namespace tutti::share
