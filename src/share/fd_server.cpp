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

FdOffer::FdOffer(std::span<const FileDescriptor> offered) : files(offered) {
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

void FdServer::run(const std::stop_token& stop) {
  while (!stop.stop_requested()) {
    if (!listener_.readableWithin(500ms)) continue;
    client_ = {};
    try {
      client_ = listener_.accept();
      if (client_ && sendRequestedFiles()) continue;
    } catch (const std::exception&) {  // Another thread has taken the descriptor, say. The next try may do better.
      std::this_thread::sleep_for(10ms);
    }
    if (client_) client_.send(false);  // An answer with no files is a refusal.
  }
}

bool FdServer::sendRequestedFiles() const {
  std::uint64_t id = 0;
  if (!client_.readableWithin(timeouts::kFdRequest) || !client_.receive(id)) return false;
  auto& offers = perProcess<Offers>();
  const std::lock_guard lock(offers.mutex);
  const auto found = offers.byId.find(id);
  return found != offers.byId.end() && client_.sendFiles(found->second->files);
}

std::vector<FileDescriptor> fetchFiles(const FdHandle& handle, int owner, const std::function<void()>& interruption) {
  // The server's backlog may be full, and it refuses a client that is slow to ask.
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
