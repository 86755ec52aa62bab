// Speaks for the ranks of one host while the hosts meet. Most jobs have only one host, and must not depend on it.
#pragma once

#include <memory>

#include "bootstrap/init_args.h"
#include "bootstrap/root.h"

namespace tutti {

class HostLeader {
 public:
  HostLeader(std::uint64_t host, int rank, int ranks) : host_(host), rank_(rank), ranks_(ranks) {}

  // `route` is as the rank has it. Not every rank need know of a bootstrap root.
  void noteRoute(std::vector<JobId> route, int rank);
  void noteArrival(const JoinedRank& joined) { unreported_.push_back(joined); }
  // An id's maker that is none of the ranks has to be told that it can stop listening.
  void noteAllHere(bool makerIsHere) noexcept;
  void noteFailure(const Error& error) noexcept;

  void watch(net::Poller& poller) const;
  Duration longestWait() const;
  // Gives every rank's place once all have come. Fails if another host has, or if none can be reached.
  std::optional<std::vector<PeerInfo>> advance();
  // Only the bootstrap root knows who is missing, so this gives nothing until it has answered. If it cannot, the ranks
  // that have not been seen here are taken for missing.
  std::optional<std::vector<int>> whoIsLate(const std::function<bool(int)>& isSeenHere);
  // Why no other host has been heard of, if something is wrong.
  std::string trouble() const;

  // Completes the directory, once this host's ranks have listed themselves in it.
  void exchangeConnectHandles(const RankControl& control, const InitArgs& initArgs, const Interruption& interruption);

 private:
  bool mayBeAlone() const;
  std::optional<JobId> dynamicRelay();

  std::uint64_t host_;
  int rank_;
  int ranks_;
  Clock::time_point callAt_ = Clock::time_point::max();
  std::vector<JobId> route_;
  std::vector<JoinedRank> unreported_;
  bool hasRankZero_ = false;
  std::unique_ptr<BootstrapRoot> dynamicRelay_;
  std::optional<BootstrapClient> bootstrapClient_;
  std::optional<Clock::time_point> answerDue_;
  std::string doubt_;  // About the last list of who is late.
  bool toldOfFailure_ = false;
  std::string trouble_;
};

}  // namespace tutti
