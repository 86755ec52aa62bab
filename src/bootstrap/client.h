// A host's line to whoever convenes the hosts of a job, and what is said on it.
#pragma once

#include <functional>

#include "bootstrap/job_id.h"
#include "net/connection_manager.h"
#include "net/connector.h"
#include "net/frame_socket.h"
#include "plan/layout.h"

namespace tutti {

enum class Motion {
  Enrol,      // Up: the host, an Approach, and the ids of the conveners further up.
  Welcome,    // Down.
  Referral,   // Down, in place of Welcome: the ids of the volunteers to report through, nearest first.
  Convener,   // Down: which rank is in the process of the convener, if one is.
  Pulse,      // Up, often, from a convener: its rank or -1, and those of any below it that have fallen silent.
  Arrivals,   // Up: the number of ranks, and some Arrivals.
  AllHere,    // Up: every rank is on one host, which needs no convener.
  Roll,       // Down: every rank's Place, once all have come.
  Listings,   // Up: some RankListings, once those ranks are ready for calls.
  Directory,  // Down: every rank's Listing. The communicator now stands.
  WhoIsLate,  // Up.
  PassedOn,   // Down, to those who asked: the name of the farthest convener that the question has been sent to.
  Absentees,  // Down, to those who asked: Absentees.
  Failure,    // Either way: an Error.
};

enum class Approach {
  Plain,
  Volunteering,  // The last id is that of the host's own convener. Only such a host is referred.
  Referred,
};

struct Arrival {
  int rank;
  Place place;
};

struct RankListing {
  int rank;
  net::Listing listing;
};

struct Absentees {
  static Absentees from(net::Frame& frame);
  net::Frame asFrame() const;

  std::vector<int> ranks;            // Whose Arrivals are missing, or after the Roll their Listings.
  std::vector<int> silentConveners;  // Some of those may have come to one of these.
};

// Ids hold secrets and lines are not encrypted, so the ids that end a frame are masked by the secret of the line.
net::Frame& putIds(net::Frame& frame, std::span<const JobId> ids, const net::Secret& key);
std::vector<JobId> takeIds(net::Frame& frame, const net::Secret& key);

class Uplink {
 public:
  // Opens a convener for later hosts, if it can.
  using Offer = std::function<std::optional<JobId>()>;

  // It calls the first of `route`, each of which reports to the next.
  Uplink(std::vector<JobId> route, std::uint64_t host);

  bool welcomed() const { return welcomed_; }
  bool wasReferred() const { return wasReferred_; }
  bool wasTurnedAway() const { return tries_ > 0; }
  bool isSilent() const { return line_ && line_.socket().isSilent(); }
  // It keeps the frame until it has been welcomed.
  void send(const net::Frame& frame);
  void watch(net::Poller& poller) const;
  // Gives the next frame from above, if there is one. Fails when the convener is gone or cannot be reached.
  std::optional<net::Frame> advance(const Offer& offer = {});
  void askWhoIsLate();
  // The answer, once.
  std::optional<Absentees> takeAbsentees() { return std::exchange(absentees_, std::nullopt); }
  // The convener that is holding it up.
  std::string nameOfAsked() const { return passedOnTo_.empty() ? nameOfConvener() : passedOnTo_; }
  // Why it has not been welcomed.
  std::string account() const;

 private:
  std::string nameOfConvener() const;
  bool digest(net::Frame& frame);
  bool isDoneWaitingForVolunteer() const;
  void startDial();
  void advanceDial(const Offer& offer);
  void enrol(const Offer& offer);
  void turnTo(std::vector<JobId> route);
  void passOverVolunteer();
  void retryLater(net::Dial::Failure failure, std::string account);

  std::vector<JobId> route_;
  std::uint64_t host_;
  net::LinkTimeout timeout_;
  std::int64_t retriesLeft_;
  Duration pause_;
  Clock::time_point nextTry_ = Clock::now();
  Clock::time_point rejectedSince_ = Clock::time_point::max();
  Clock::time_point turnedAt_ = Clock::now();
  bool wasReferred_ = false;
  std::optional<net::Dial> dial_;
  net::Line line_;
  bool welcomed_ = false;
  std::vector<net::Frame> held_;
  std::optional<int> convenersRank_;
  std::string passedOnTo_;
  std::optional<Absentees> absentees_;
  std::string lastTry_;
  int tries_ = 0;
};

}  // namespace tutti
