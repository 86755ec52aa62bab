// A rank's thread for the network. It keeps lines to the ranks 1, 2, 4, ... away on either side and carries the news
// over them, so news gets round in a logarithmic number of hops, past ranks that are stopped or gone. The end of a line
// is how a death or a cut link shows.
#pragma once

#include <condition_variable>
#include <list>
#include <set>

#include "control/news.h"
#include "net/switchboard.h"

namespace tutti {

class Courier {
 public:
  Courier(const Commons& commons, const net::Secret& secret);
  Courier(const Courier&) = delete;
  Courier& operator=(const Courier&) = delete;
  ~Courier();

  net::Switchboard& switchboard() { return switchboard_; }

  // Call it once the directory is complete.
  void start(StallPolicy policy);
  // Those to whom a line is still to be made.
  std::vector<int> missingNeighbours() const;
  bool hasAllNeighbours() const { return missingCount_ == 0; }
  // Returns once what this rank's record says is on its way, so that the process may end.
  void announce() noexcept;

 private:
  struct Neighbour {
    int rank;
    net::Line line;
  };
  struct Suspicion {
    Clock::time_point due;
    Presence verdict;
  };

  void run(const std::stop_token& stop);
  void makeRound(net::Poller& poller);
  void welcome(net::Connected connected);
  bool hear(Neighbour& neighbour);
  void suspect(int rank, Presence verdict, Duration grace);
  void pronounceDue();
  void mendRing();
  void tellAll(const net::Frame& frame, const Neighbour* except = nullptr);
  void tellCalls();
  void hangUp(const std::stop_token& stop);

  const Commons& commons_;
  net::Switchboard switchboard_;
  std::optional<News> news_;
  std::list<Neighbour> neighbours_;
  std::set<int> called_;
  std::map<int, Suspicion> suspicions_;
  Clock::time_point nextChores_;
  int lastSuccessor_ = -1;

  mutable std::mutex mutex_;
  std::set<std::pair<int, bool>> missing_;  // Each rank, and whether this one calls it.
  std::atomic<std::size_t> missingCount_ = 0;
  std::condition_variable_any announced_;
  std::uint64_t announcementsAsked_ = 0;
  std::uint64_t announcementsMade_ = 0;
  bool saidGoodbye_ = false;
  std::jthread thread_;
};

}  // namespace tutti
