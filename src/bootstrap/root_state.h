// One bootstrap root's part in a meeting of hosts. At the root it counts the ranks and decides; any other relays.
#pragma once

#include <list>
#include <map>
#include <set>

#include "bootstrap/client.h"
#include "bootstrap/relays.h"

namespace tutti {

class RootState {
 public:
  // `ownRank` is a rank of this process, if one is known yet.
  RootState(const JobId& id, std::optional<int> ownRank) : secret_(id.secret), ownRank_(ownRank) {}

  void admit(net::FrameSocket line, net::Frame join);
  void watch(net::Poller& poller) const;
  Duration longestWait() const;
  void advance(const net::Poller& poller);
  void breakOff(const Error& error);

  bool hasSentPeerTable() const { return sentPeerTable_; }
  bool canStop() const { return isFlushed() && (outcome_ || !sentPeerTable_); }
  bool isOver() const { return outcome_ && isFlushed() && (sentPeerTable_ || Clock::now() > latecomersUntil_); }

 private:
  struct Member {
    net::FrameSocket line;
    int speaker = -1;  // The rank to name if the line ends.
    bool asksWhoIsLate = false;
    std::string toldOfAsked{};
    Clock::time_point heartbeatDue = Clock::time_point::max();
    std::vector<int> silentBelow{};
  };

  bool redirect(net::FrameSocket& line, const JobId& dynamicRelay);
  net::Frame introduction() const;
  bool isFlushed() const;
  bool hear(Member& member);
  void noteArrivals(Member& member, net::Frame& frame);
  void noteConnectHandles(Member& member, net::Frame& frame);
  static void noteHeartbeat(Member& member, net::Frame& frame);
  void noteQuestion(Member& member);
  std::vector<int> silentBootstrapRoots() const;
  MissingRanks absent() const;
  void answerWhoIsLate();
  void decide();
  void relay();
  void heartbeat();
  void conclude(const net::Frame& outcome, bool isGossipAbove);
  void tellAll(const net::SharedFrame& sharedFrame);

  net::Secret secret_;
  std::optional<int> ownRank_;
  std::list<Member> members_;
  std::set<std::uint64_t> hosts_;
  DynamicRelays dynamicRelays_;
  std::optional<BootstrapClient> above_;
  int ranks_ = -1;
  std::map<int, PeerInfo> peerInfos_;
  std::map<int, net::ConnectHandle> connectHandles_;
  std::vector<JoinedRank> unreportedArrivals_;
  std::vector<RankConnectHandle> unreportedConnectHandles_;
  Clock::time_point nextReport_;
  Clock::time_point nextHeartbeat_;
  bool sentPeerTable_ = false;
  std::optional<net::SharedFrame> outcome_;
  Clock::time_point latecomersUntil_;
};

}  // namespace tutti
