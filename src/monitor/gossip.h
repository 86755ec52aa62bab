// Keeps a host's records of the ranks on other hosts up to date, so that faults are found across hosts as on one.
// Every rank passes on what is new to it. Ranks speak only when something rare happens: one comes or goes, they make a
// communicator, or one has waited long enough to ask where the others are.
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

  // Returns whether the frame should be passed on.
  bool hear(int from, net::Frame frame);
  // What all should hear that this rank has not passed on yet.
  std::vector<net::Frame> gather();
  // What a new neighbour may have missed.
  std::vector<net::Frame> catchUp();
  // This rank's collectives since the last time. The ranks on either side compare them with their own.
  std::optional<net::Frame> recentCalls();

  // For a rank on another host that can no longer speak for itself.
  void declareGone(int rank, Presence presence, bool unannounced = false);

 private:
  struct PeerReport;

  PeerReport peerReportOf(int rank, std::uint32_t version) const;
  net::Frame frameOf(const PeerReport& peerReport) const;
  void mirror(const PeerReport& peerReport) const;
  void mirrorFinalCounts(const PeerReport& peerReport, net::Frame& frame) const;
  void noteInquiry(std::uint32_t inquiry);
  bool shouldInquire() const;
  void compareCalls();

  const RankControl& control_;
  Duration inquiryInterval_;
  std::vector<int> hostMates_;
  std::vector<std::uint32_t> passedOn_;  // The version of each rank's standing.
  std::vector<int> declaredGone_;
  std::uint32_t inquiry_ = 0;
  Clock::time_point inquiredAt_;
  std::tuple<Presence, std::uint64_t, std::uint32_t, bool> told_;
  Clock::time_point waitTold_;  // When the wait that this rank last spoke of began.
  bool failureTold_ = false;
  std::uint64_t callsTold_ = 0;
  std::map<int, std::deque<std::pair<std::uint64_t, Shape>>> uncompared_;
};

}  // namespace tutti
