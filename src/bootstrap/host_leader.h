// A host's end of the bootstrap protocol (see client.h). The local root owns it.
//
// Nobody knows whether a job spans hosts until all ranks have joined. Most do not, and those must work with no network.
// So while the job may have only this host, a failure to reach the bootstrap root is only noted.
#pragma once

#include <memory>

#include "bootstrap/init_args.h"
#include "bootstrap/root.h"

namespace tutti {

class HostLeader {
 public:
  HostLeader(std::uint64_t host, int rank, int ranks) : host_(host), rank_(rank), ranks_(ranks) {}

  // For each rank that joins. Not every rank need have an id with a root in it, and the first such route is used.
  void noteRoute(std::vector<JobId> route, int rank);
  void noteJoined(const JoinedRank& joined) { unreported_.push_back(joined); }
  // All ranks are on this host. If the id's maker is none of them, it must be told that it can stop listening.
  void noteSingleHost(bool makerIsHere) noexcept;
  void noteFailure(const Error& error) noexcept;

  void watch(net::Poller& poller) const;
  Duration longestWait() const;
  // Gives the peer table once all ranks have joined. Fails if another host has failed, or if the root is needed and
  // cannot be reached.
  std::optional<std::vector<PeerInfo>> advance();
  // Only the bootstrap root knows who is missing, so this gives nothing until it has replied. If it does not, the ranks
  // that have not been seen here are taken for missing.
  std::optional<std::vector<int>> missingRanks(const std::function<bool(int)>& isSeenHere);
  // What is wrong with the connection to the root, if anything. It is added to stall reports and timeouts.
  std::string problem() const;

  // The second all-gather. This host's ranks must have written their own entries of the directory.
  void exchangeConnectHandles(const RankControl& control, const InitArgs& initArgs, const Interruption& interruption);

 private:
  bool mayBeOnlyHost() const;
  std::optional<JobId> startRelay();

  std::uint64_t host_;
  int rank_;
  int ranks_;
  Clock::time_point connectAt_ = Clock::time_point::max();
  std::vector<JobId> route_;
  std::vector<JoinedRank> unreported_;
  bool hasRankZero_ = false;
  std::unique_ptr<BootstrapRoot> relay_;
  std::optional<BootstrapClient> client_;
  std::optional<Clock::time_point> replyDue_;
  std::string caveat_;  // Why the last result of missingRanks() may be wrong.
  bool failureSent_ = false;
  std::string problem_;
};

}  // namespace tutti
