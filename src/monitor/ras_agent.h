// A rank's share of the process's network thread. It keeps lines to the ranks 1, 2, 4, ... away on either side and
// carries the news over them, so news gets round in a logarithmic number of hops, past ranks that are stopped or gone.
// The end of a line is how a death or a cut link shows.
#pragma once

#include <condition_variable>
#include <list>
#include <set>

#include "monitor/gossip.h"
#include "net/connection_manager.h"
#include "net/reactor.h"

namespace tutti {

class RasAgent final : private net::Task {
 public:
  RasAgent(const RankControl& control, const net::Secret& secret);
  ~RasAgent() override;

  net::ConnectionManager& connectionManager() { return connectionManager_; }

  // Call it once the directory is complete.
  void start(StallPolicy policy);
  // Those to whom a line is still to be made.
  std::vector<int> missingNeighbours() const;
  bool hasAllNeighbours() const { return missingCount_ == 0; }
  // Returns once what this rank's record says is on its way, so that the process may end. After a clean leave that can
  // mean waiting for a link to heal, unless `cancelled` ends the wait.
  void announce(const std::atomic<bool>& cancelled = false) noexcept;
  // Whether the neighbours' hosts have received this rank's final counts.
  bool hasDeliveredFinalCounts() const { return deliveredFinalCounts_; }

 private:
  struct Neighbour {
    int rank;
    net::FrameSocket line;
    Clock::time_point silentAt{};  // When a check last found that the link had no answers.
  };
  struct Suspect {
    Clock::time_point due;
    Presence verdict;
  };

  enum class Stage { Running, Leaving, Gone };

  Duration watch(net::Poller& poller) override;
  void advance(const net::Poller& poller) override;
  bool isBusy(Clock::time_point now) override;
  std::uint64_t activity() const;
  bool checkLinks(Clock::time_point now);
  void listen(const net::Poller& poller);
  void speak();
  void welcome(net::Connected connected);
  bool hear(Neighbour& neighbour);
  void suspect(int rank, Presence verdict, Duration grace);
  void declareOverdueGone();
  void mendRing();
  void tellAll(const net::Frame& frame, const Neighbour* except = nullptr);
  void tellCalls();
  void hangUp();

  const RankControl& control_;
  net::ConnectionManager connectionManager_;
  std::optional<Gossip> gossip_;
  std::list<Neighbour> neighbours_;
  std::set<int> called_;
  std::map<int, Suspect> suspicions_;
  Clock::time_point nextAsyncJobs_;
  Clock::time_point nextLinkCheck_;
  bool isPaused_ = false;  // For a round after an error, which a descriptor that stays ready might repeat.
  int lastSuccessor_ = -1;
  bool isRingSettled_ = false;
  Stage stage_ = Stage::Running;
  std::vector<int> hostMates_;  // This rank too.
  std::uint64_t lastActivity_ = 0;
  std::uint64_t lastCollectives_ = 0;
  Clock::time_point collectiveSeenAt_;

  mutable std::mutex mutex_;
  std::set<std::pair<int, bool>> missing_;  // Each rank, and whether this one calls it.
  std::atomic<std::size_t> missingCount_ = 0;
  std::condition_variable announced_;
  std::uint64_t announcementsAsked_ = 0;
  std::uint64_t announcementsMade_ = 0;
  bool saidGoodbye_ = false;
  std::atomic<bool> deliveredFinalCounts_ = false;
  std::optional<net::Registration> registration_;
};

}  // namespace tutti
