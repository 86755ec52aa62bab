// Brings the hosts of a job together: it counts their ranks, and tells each host about all the others. It may instead
// serve only some hosts and report to another convener, so that none has many to serve.
#pragma once

#include <mutex>

#include "bootstrap/client.h"
#include "net/listener.h"

namespace tutti {

// It has no thread until a host calls.
class Convener {
 public:
  // `onEnd` runs on its thread, when it has nothing more to tell anyone.
  Convener(
      const JobId& id, const Settings& settings, std::function<void()> onEnd = [] {});
  // A volunteer, whose own rank reports to another.
  Convener(const JobId& id, const Settings& settings, int ownRank);
  // At the same door as `neighbour`.
  Convener(const JobId& id, const net::Room& neighbour);
  Convener(const Convener&) = delete;
  Convener& operator=(const Convener&) = delete;
  ~Convener();

  const net::Contact& contact() const { return room_->contact(); }
  // What to tell hosts that are still meeting when it is destroyed. They would otherwise only see it leave.
  void setLastWord(const Error& error);

 private:
  void admit(net::Line line, net::Frame enrolment);
  net::Room::Hooks hooks();
  void run(const std::stop_token& stop);

  JobId id_;
  std::optional<int> ownRank_;
  std::function<void()> onEnd_ = [] {};
  std::mutex mutex_;
  std::vector<std::pair<net::Line, net::Frame>> callers_;
  std::optional<Error> fault_;
  std::optional<Error> lastWord_;
  std::optional<net::Buzzer> buzzer_;
  std::jthread thread_;
  std::optional<net::Room> room_;
};

// Makes an id good for any host. This process then listens until it retires the id, or the hosts have met.
JobId issue(const JobId& id);
bool wasIssuedHere(const JobId& id);
void retire(const JobId& id);

}  // namespace tutti
