// One convener's part in a meeting of hosts. At the root it counts the ranks and decides; any other relays.
#pragma once

#include <list>
#include <map>
#include <set>

#include "bootstrap/client.h"
#include "bootstrap/relays.h"

namespace tutti {

class Assembly {
 public:
  // `ownRank` is a rank of this process, if one is known yet.
  Assembly(const JobId& id, std::optional<int> ownRank) : secret_(id.secret), ownRank_(ownRank) {}

  void admit(net::Line line, net::Frame enrolment);
  void watch(net::Poller& poller) const;
  Duration longestWait() const;
  void advance(const net::Poller& poller);
  void breakOff(const Error& error);

  bool hasRolled() const { return rolled_; }
  bool canStop() const { return isFlushed() && (outcome_ || !rolled_); }
  bool isOver() const { return outcome_ && isFlushed() && (rolled_ || Clock::now() > latecomersUntil_); }

 private:
  struct Member {
    net::Line line;
    int speaker = -1;  // The rank to name if the line ends.
    bool asksWhoIsLate = false;
    std::string toldOfAsked{};
    Clock::time_point pulseDue = Clock::time_point::max();
    std::vector<int> silentBelow{};
  };

  bool refer(net::Line& line, const JobId& volunteer);
  net::Frame introduction() const;
  bool isFlushed() const;
  bool hear(Member& member);
  void noteArrivals(Member& member, net::Frame& frame);
  void noteListings(Member& member, net::Frame& frame);
  static void notePulse(Member& member, net::Frame& frame);
  void noteQuestion(Member& member);
  std::vector<int> silentConveners() const;
  Absentees absent() const;
  void answerWhoIsLate();
  void decide();
  void relay();
  void pulse();
  void conclude(const net::Frame& outcome, bool isNewsAbove);
  void tellAll(const net::Circular& circular);

  net::Secret secret_;
  std::optional<int> ownRank_;
  std::list<Member> members_;
  std::set<std::uint64_t> hosts_;
  Volunteers volunteers_;
  std::optional<Uplink> above_;
  int ranks_ = -1;
  std::map<int, Place> places_;
  std::map<int, net::Listing> listings_;
  std::vector<Arrival> unreportedArrivals_;
  std::vector<RankListing> unreportedListings_;
  Clock::time_point nextReport_;
  Clock::time_point nextPulse_;
  bool rolled_ = false;
  std::optional<net::Circular> outcome_;
  Clock::time_point latecomersUntil_;
};

}  // namespace tutti
