// Brings the hosts of a job together: it counts their ranks, and tells each host about all the others. It may instead
// serve only some hosts and report to another bootstrap root, so that none has many to serve.
#pragma once

#include <mutex>

#include "bootstrap/client.h"
#include "net/listener.h"

namespace tutti {

// It has no thread until a host calls.
class BootstrapRoot {
 public:
  // `onEnd` runs on its thread, when it has nothing more to tell anyone.
  BootstrapRoot(
      const JobId& id, const Settings& settings, std::function<void()> onEnd = [] {});
  // A volunteer, whose own rank reports to another.
  BootstrapRoot(const JobId& id, const Settings& settings, int ownRank);
  // At the same door as `neighbour`.
  BootstrapRoot(const JobId& id, const net::Service& neighbour);
  BootstrapRoot(const BootstrapRoot&) = delete;
  BootstrapRoot& operator=(const BootstrapRoot&) = delete;
  ~BootstrapRoot();

  const net::AddressList& addressList() const { return service_->addressList(); }
  // What to tell hosts that are still meeting when it is destroyed. They would otherwise only see it leave.
  void setFinalError(const Error& error);

 private:
  void admit(net::FrameSocket line, net::Frame join);
  net::Service::Hooks hooks();
  void run(const std::stop_token& stop);

  JobId id_;
  std::optional<int> ownRank_;
  std::function<void()> onEnd_ = [] {};
  std::mutex mutex_;
  std::vector<std::pair<net::FrameSocket, net::Frame>> callers_;
  std::optional<Error> fault_;
  std::optional<Error> finalError_;
  std::optional<net::EventFd> eventFd_;
  std::jthread thread_;
  std::optional<net::Service> service_;
};

// Makes an id good for any host. This process then listens until it retires the id, or the hosts have met.
JobId issue(const JobId& id);
bool wasIssuedHere(const JobId& id);
void retire(const JobId& id);

}  // namespace tutti
