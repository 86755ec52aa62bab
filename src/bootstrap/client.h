// A host's line to whoever convenes the hosts of a job, and what is said on it.
#pragma once

#include <functional>

#include "bootstrap/job_id.h"
#include "net/connection_manager.h"
#include "net/connector.h"
#include "net/frame_socket.h"
#include "plan/layout.h"

namespace tutti {

enum class BootstrapMessage {
  Join,           // Up: the host, an JoinKind, and the ids of the bootstrap roots further up.
  Welcome,        // Down.
  Redirect,       // Down, in place of Welcome: the ids of the volunteers to report through, nearest first.
  BootstrapRoot,  // Down: which rank is in the process of the bootstrap root, if one is.
  Heartbeat,    // Up, often, from a bootstrap root: its rank or -1, and those of any below it that have fallen silent.
  JoinedRanks,  // Up: the number of ranks, and some JoinedRanks.
  AllHere,      // Up: every rank is on one host, which needs no bootstrap root.
  PeerTable,    // Down: every rank's PeerInfo, once all have come.
  ConnectHandles,  // Up: some RankConnectHandles, once those ranks are ready for calls.
  Directory,       // Down: every rank's ConnectHandle. The communicator now stands.
  WhoIsLate,       // Up.
  PassedOn,  // Down, to those who asked: the name of the farthest bootstrap root that the question has been sent to.
  MissingRanks,  // Down, to those who asked: Absentees.
  Failure,       // Either way: an Error.
};

enum class JoinKind {
  Plain,
  OffersRelay,  // The last id is that of the host's own bootstrap root. Only such a host is referred.
  Redirected,
};

struct JoinedRank {
  int rank;
  PeerInfo peerInfo;
};

struct RankConnectHandle {
  int rank;
  net::ConnectHandle connectHandle;
};

struct MissingRanks {
  static MissingRanks from(net::Frame& frame);
  net::Frame asFrame() const;

  std::vector<int> ranks;                 // Whose JoinedRanks are missing, or after the PeerTable their ConnectHandles.
  std::vector<int> silentBootstrapRoots;  // Some of those may have come to one of these.
};

// Ids hold secrets and lines are not encrypted, so the ids that end a frame are masked by the secret of the line.
net::Frame& putIds(net::Frame& frame, std::span<const JobId> ids, const net::Secret& key);
std::vector<JobId> takeIds(net::Frame& frame, const net::Secret& key);

class BootstrapClient {
 public:
  // Opens a bootstrap root for later hosts, if it can.
  using Offer = std::function<std::optional<JobId>()>;

  // It calls the first of `route`, each of which reports to the next.
  BootstrapClient(std::vector<JobId> route, std::uint64_t host);

  bool welcomed() const { return welcomed_; }
  bool wasRedirected() const { return wasRedirected_; }
  bool wasTurnedAway() const { return tries_ > 0; }
  bool isSilent() const { return line_ && line_.socket().isSilent(); }
  // It keeps the frame until it has been welcomed.
  void send(const net::Frame& frame);
  void watch(net::Poller& poller) const;
  // Gives the next frame from above, if there is one. Fails when the bootstrap root is gone or cannot be reached.
  std::optional<net::Frame> advance(const Offer& offer = {});
  void askWhoIsLate();
  // The answer, once.
  std::optional<MissingRanks> takeMissingRanks() { return std::exchange(missing_, std::nullopt); }
  // The bootstrap root that is holding it up.
  std::string nameOfAsked() const { return passedOnTo_.empty() ? nameOfBootstrapRoot() : passedOnTo_; }
  // Why it has not been welcomed.
  std::string account() const;

 private:
  std::string nameOfBootstrapRoot() const;
  bool digest(net::Frame& frame);
  bool isDoneWaitingForVolunteer() const;
  void startDial();
  void advanceDial(const Offer& offer);
  void sendJoin(const Offer& offer);
  void turnTo(std::vector<JobId> route);
  void passOverVolunteer();
  void retryLater(net::Connector::Failure failure, std::string account);

  std::vector<JobId> route_;
  std::uint64_t host_;
  net::LinkTimeout timeout_;
  std::int64_t retriesLeft_;
  Duration pause_;
  Clock::time_point nextTry_ = Clock::now();
  Clock::time_point rejectedSince_ = Clock::time_point::max();
  Clock::time_point turnedAt_ = Clock::now();
  bool wasRedirected_ = false;
  std::optional<net::Connector> connector_;
  net::FrameSocket line_;
  bool welcomed_ = false;
  std::vector<net::Frame> held_;
  std::optional<int> bootstrapRootsRank_;
  std::string passedOnTo_;
  std::optional<MissingRanks> missing_;
  std::string lastTry_;
  int tries_ = 0;
};

}  // namespace tutti
