// Watches a communicator's ranks on other hosts, as NCCL's RAS subsystem does. A process's agents share a thread.
//
// The agent keeps a control connection to the ranks 1, 2, 4, ... away on either side, its neighbours, and carries the
// gossip over those. So a report reaches every rank in a logarithmic number of hops, past ranks that are stopped or
// gone. A connection that closes shows a death, and one that times out shows a lost link.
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
  // The neighbours that are not connected yet.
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
    net::FrameSocket link;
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
  void receiveAll(const net::Poller& poller);
  void sendAll();
  void addNeighbour(net::Connected connected);
  bool receive(Neighbour& neighbour);
  void suspect(int rank, Presence verdict, Duration grace);
  void declareOverdueGone();
  void connectToSuccessor();
  void sendToAll(const net::Frame& frame, const Neighbour* except = nullptr);
  void sendRecentCalls();
  void disconnect();

  const RankControl& control_;
  net::ConnectionManager connectionManager_;
  std::optional<Gossip> gossip_;
  std::list<Neighbour> neighbours_;
  std::set<int> connectedTo_;
  std::map<int, Suspect> suspects_;
  Clock::time_point nextUpkeep_;
  Clock::time_point nextLinkCheck_;
  bool isPaused_ = false;  // After an error it rests for a round, since a ready descriptor might repeat it.
  int lastSuccessor_ = -1;
  bool isSuccessorSettled_ = false;
  Stage stage_ = Stage::Running;
  std::vector<int> localRanks_;  // The ranks of this host, this one included.
  std::uint64_t lastActivity_ = 0;
  std::uint64_t lastCollectives_ = 0;
  Clock::time_point collectiveSeenAt_;

  mutable std::mutex mutex_;
  std::set<std::pair<int, bool>> missing_;  // Each missing neighbour, and whether this rank connects to it.
  std::atomic<std::size_t> missingCount_ = 0;
  std::condition_variable announced_;
  std::uint64_t announcementsAsked_ = 0;
  std::uint64_t announcementsMade_ = 0;
  bool announcedLeaving_ = false;
  std::atomic<bool> deliveredFinalCounts_ = false;
  std::optional<net::Registration> registration_;
};

}  // namespace tutti
