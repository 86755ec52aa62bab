// The protocol that keeps this host's mirrors up to date, so that faults are found across hosts as they are on one.
//
// A peer report is a copy of a rank's record with a version number. Every rank forwards a report to its neighbours if
// the version is new to it, so a report reaches all ranks and then dies out. A report that a rank is gone has the
// highest version, so nothing that the rank said earlier can undo it.
//
// Calls send no reports. A rank sends one when it finishes, revokes, leaves or enters an exchange, and in answer to a
// status request, which any rank floods once it has waited long enough. Nothing here touches a socket.
#pragma once

#include <deque>
#include <map>

#include "net/frames.h"
#include "state/rank_control.h"
#include "state/stall_policy.h"

namespace tutti {

class Gossip {
 public:
  Gossip(const RankControl& control, StallPolicy policy);

  // Returns whether the frame should be forwarded.
  bool receive(int from, net::Frame frame);
  // What every rank should receive, and this one has not sent yet.
  std::vector<net::Frame> takeOutgoing();
  // What a new neighbour may have missed.
  std::vector<net::Frame> catchUp();
  // This rank's collectives since the last time. The ranks on either side compare them with their own.
  std::optional<net::Frame> recentCalls();

  // For a rank on another host that can no longer send reports.
  void declareGone(int rank, Presence presence, bool unannounced = false);

 private:
  struct PeerReport;

  PeerReport reportOf(int rank, std::uint32_t version) const;
  net::Frame frameOf(const PeerReport& report) const;
  void mirror(const PeerReport& report) const;
  void mirrorFinalCounts(const PeerReport& report, net::Frame& frame) const;
  void noteStatusRequest(std::uint32_t request);
  bool shouldRequestStatus() const;
  void compareCalls();

  const RankControl& control_;
  Duration requestInterval_;
  std::vector<int> localRanks_;
  std::vector<std::uint32_t> forwarded_;  // The latest version of each rank's report that this one has sent.
  std::vector<int> declaredGone_;
  std::uint32_t request_ = 0;
  Clock::time_point requestedAt_;
  std::tuple<Presence, std::uint64_t, std::uint32_t, bool> reported_;
  Clock::time_point waitReported_;  // The start of the wait that this rank last reported.
  bool failureSent_ = false;
  std::uint64_t callsSent_ = 0;
  std::map<int, std::deque<std::pair<std::uint64_t, Shape>>> uncompared_;
};

}  // namespace tutti
