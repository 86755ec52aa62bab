#include "monitor/ras_agent.h"

#include <algorithm>

#include "base/timeouts.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRoundInterval = 20ms;
constexpr Duration kUpkeepInterval = 50ms;
constexpr Duration kLinkCheckInterval = 1500ms;
constexpr std::size_t kMostBacklogBytes = kMiB;

}  // namespace

RasAgent::RasAgent(const RankControl& control, const net::Secret& secret)
    : control_(control),
      connectionManager_(Settings(), secret, control.rank(), control.directory, control.doorbells[control.rank()],
                         [&control](int rank) { return control.peerInfos[rank].hostLabel(); }) {}

RasAgent::~RasAgent() { announce(); }

void RasAgent::start(StallPolicy policy) {
  gossip_.emplace(control_, policy);
  const int ranks = control_.rankCount();
  for (int distance = 1; distance <= ranks / 2; distance *= 2) {
    const int ahead = (control_.rank() + distance) % ranks;
    missing_.insert({{ahead, true}, {(control_.rank() + ranks - distance) % ranks, false}});
    connectedTo_.insert(ahead);
    connectionManager_.connect(ahead, net::Use::Control);
  }
  missingCount_ = missing_.size();
  for (int rank = 0; rank < ranks; ++rank) {
    if (!control_.isRemote(rank)) localRanks_.push_back(rank);
  }
  registration_.emplace("tutti-ras", static_cast<net::Task&>(*this));
}

std::vector<int> RasAgent::missingNeighbours() const {
  const std::lock_guard lock(mutex_);
  std::vector<int> ranks;
  for (const auto& [rank, calls] : missing_) ranks.push_back(rank);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

void RasAgent::announce(const std::atomic<bool>& cancelled) noexcept {
  if (!registration_) return;
  std::unique_lock lock(mutex_);
  const Presence presence = control_.own().presence;
  if (isGone(presence) && std::exchange(announcedLeaving_, true)) return;
  // Unless they receive it, the others will take a rank that leaves in good order for dead.
  const bool mustArrive = presence == Presence::Left && !control_.health->failed();
  const std::uint64_t number = ++announcementsAsked_;
  connectionManager_.wake();
  const auto deadline =
      Clock::now() + (mustArrive ? connectionManager_.timeout().longestRecovery() : timeouts::kAnnounceFailure);
  while (announcementsMade_ < number && !cancelled && Clock::now() < deadline)
    announced_.wait_for(lock, kRoundInterval);
}

Duration RasAgent::watch(net::Poller& poller) {
  if (stage_ == Stage::Gone || isPaused_) return kRoundInterval;
  if (stage_ == Stage::Running) connectionManager_.watch(poller);
  for (const Neighbour& neighbour : neighbours_) neighbour.link.watch(poller);
  return kRoundInterval;
}

void RasAgent::advance(const net::Poller& poller) {
  isPaused_ = false;
  try {
    if (stage_ == Stage::Running) {
      receiveAll(poller);
      sendAll();
    }
    if (stage_ == Stage::Leaving) disconnect();
  } catch (const std::exception&) {
    isPaused_ = true;
    // A connection or a report may have been dropped, so even a passing shortage is a failure.
    const Error error = currentError();
    control_.report({error.status(), text("rank {}: {}", control_.rank(), error.what())});
  }
}

bool RasAgent::isBusy(Clock::time_point now) {
  if (stage_ != Stage::Running) return stage_ == Stage::Leaving;
  const bool hasLostLink = checkLinks(now);
  const std::uint64_t before = std::exchange(lastActivity_, activity());
  return hasLostLink || before != lastActivity_ || control_.own().waitingSince.load() != Clock::time_point() ||
         connectionManager_.isConnecting() || !suspects_.empty() || !isSuccessorSettled_ || isPaused_ ||
         control_.own().wantsStatus || control_.own().finished != deliveredFinalCounts_;
}

// It grows with every change in this host's memory that other hosts may have to learn of.
std::uint64_t RasAgent::activity() const {
  const RankRecord& own = control_.own();
  std::uint64_t sum = own.collectives + own.transfers + own.exchanges + (control_.health->failed() ? 1 : 0);
  for (const int local : localRanks_) {
    const RankRecord& record = control_.ranks[local];
    sum += static_cast<std::uint64_t>(record.presence.load()) + (record.missed ? 1 : 0);
  }
  return sum;
}

// Returns whether one has been given up.
bool RasAgent::checkLinks(Clock::time_point now) {
  if (now < nextLinkCheck_) return false;
  nextLinkCheck_ = now + std::min(kLinkCheckInterval, connectionManager_.timeout().reportAfter() / 10);
  bool anyEnded = false;
  for (Neighbour& neighbour : neighbours_) {
    net::Socket& socket = neighbour.link.socket();
    socket.checkSilence();
    anyEnded |= socket.ended();
    if (socket.isSilent()) neighbour.silentAt = now;
  }
  return anyEnded;
}

void RasAgent::receiveAll(const net::Poller& poller) {
  const std::uint64_t collectives = control_.own().collectives;
  if (std::exchange(lastCollectives_, collectives) != collectives) collectiveSeenAt_ = Clock::now();
  for (net::Connected& connected : connectionManager_.advance(poller)) addNeighbour(std::move(connected));
  neighbours_.remove_if([&](Neighbour& neighbour) {
    const net::Socket& socket = neighbour.link.socket();
    return (socket.ended() || poller.mayBeReady(socket.descriptor())) && !receive(neighbour);
  });
  declareOverdueGone();
  if (Clock::now() < nextUpkeep_) return;
  nextUpkeep_ = Clock::now() + kUpkeepInterval;
  sendRecentCalls();
  connectToSuccessor();
}

void RasAgent::sendAll() {
  std::unique_lock lock(mutex_);
  const std::uint64_t asked = announcementsAsked_;
  lock.unlock();
  const bool goes = isGone(control_.own().presence);
  const bool finished = control_.own().finished;
  if (goes) sendRecentCalls();
  for (const net::Frame& frame : gossip_->takeOutgoing()) sendToAll(frame);
  for (Neighbour& neighbour : neighbours_) neighbour.link.flush();
  const auto hasAll = [](const Neighbour& neighbour) {
    return neighbour.link.backlog() == 0 && neighbour.link.socket().hasDeliveredAll();
  };
  if (finished && std::ranges::all_of(neighbours_, hasAll)) deliveredFinalCounts_ = true;
  if (goes) {
    stage_ = Stage::Leaving;
    return;
  }
  lock.lock();
  announcementsMade_ = asked;
  announced_.notify_all();
}

void RasAgent::addNeighbour(net::Connected connected) {
  using Failure = net::Connector::Failure;
  const int peer = connected.peer;
  std::unique_lock lock(mutex_);
  const bool isFirstConnection = missing_.contains({peer, connected.isOutgoing});
  if (!connected.failure) missing_.erase({peer, connected.isOutgoing});
  missingCount_ = missing_.size();
  lock.unlock();
  control_.doorbells[control_.rank()].notify();
  if (!connected.failure) {
    Neighbour& neighbour = neighbours_.emplace_back(Neighbour{peer, net::FrameSocket(std::move(connected.socket))});
    for (const net::Frame& frame : gossip_->catchUp()) neighbour.link.queue(frame);
    return;
  }
  const bool closed = net::Connector::isRefusal(*connected.failure);
  if (!isFirstConnection && connected.failure != Failure::NoResources) {
    return suspect(peer, closed ? Presence::Left : Presence::Lost, timeouts::kVerdictOfGossip);
  }
  // A firewall's refusal looks like that of a process that has ended, so the error says what was tried.
  const Error error(closed ? Status::RemoteError : Status::SystemError,
                    text("rank {} cannot reach rank {} on {}: {}", control_.rank(), peer,
                         control_.peerInfos[peer].hostLabel(), connected.details));
  if (closed && control_.isRemote(peer)) gossip_->declareGone(peer, Presence::Died);
  control_.report(error);
}

bool RasAgent::receive(Neighbour& neighbour) {
  while (const std::optional<net::Frame> frame = neighbour.link.receive()) {
    if (gossip_->receive(neighbour.rank, *frame)) sendToAll(*frame, &neighbour);
  }
  if (!neighbour.link.ended()) return true;
  // The other end may have given the link up first. Then the closing that gets through as the link heals is no death.
  const bool wasSilent = Clock::now() - neighbour.silentAt < 2 * kLinkCheckInterval;
  if (neighbour.link.socket().isCutOff() || (wasSilent && !isGone(control_.ranks[neighbour.rank].presence))) {
    suspect(neighbour.rank, Presence::Lost, {});
    return false;
  }
  const auto isOnItsHost = [&](const PeerInfo& peerInfo) {
    return peerInfo.host == control_.peerInfos[neighbour.rank].host;
  };
  const bool isAlone = isGone(control_.ranks[neighbour.rank].presence) ||
                       std::count_if(control_.peerInfos.begin(), control_.peerInfos.end(), isOnItsHost) == 1;
  const bool isIdle = Clock::now() - collectiveSeenAt_ > timeouts::kIdleAfter / 2;
  const Duration grace = isIdle ? timeouts::kVerdictOfPeersIdleHost : timeouts::kVerdictOfPeersHost;
  suspect(neighbour.rank, Presence::Died, isAlone ? Duration() : grace);
  return false;
}

void RasAgent::suspect(int rank, Presence verdict, Duration grace) {
  if (control_.isRemote(rank)) suspects_.emplace(rank, Suspect{Clock::now() + grace, verdict});
}

void RasAgent::declareOverdueGone() {
  std::erase_if(suspects_, [&](const auto& entry) {
    const auto& [rank, suspected] = entry;
    if (isGone(control_.ranks[rank].presence)) return true;
    if (Clock::now() < suspected.due) return false;
    gossip_->declareGone(rank, suspected.verdict, suspected.verdict == Presence::Left);
    if (suspected.verdict == Presence::Left) return true;
    for (int local = 0; local < control_.rankCount() && suspected.verdict == Presence::Lost; ++local) {
      if (control_.peerInfos[local].host == control_.peerInfos[rank].host) gossip_->declareGone(local, Presence::Lost);
    }
    const std::string reporter = suspected.verdict == Presence::Lost ? text(" from rank {}", control_.rank()) : "";
    control_.report({Status::RemoteError, control_.absenceOf(rank).what() + reporter});
    return true;
  });
}

// Connects to the next rank that is still there, so that the survivors stay connected however many ranks go. At the end
// of a job they all go, so this waits a while first.
void RasAgent::connectToSuccessor() {
  int successor = control_.rank();
  do {
    successor = (successor + 1) % control_.rankCount();
  } while (successor != control_.rank() && isGone(control_.ranks[successor].presence));
  isSuccessorSettled_ = std::exchange(lastSuccessor_, successor) == successor;
  if (isSuccessorSettled_ && successor != control_.rank() && connectedTo_.insert(successor).second) {
    connectionManager_.connect(successor, net::Use::Control);
  }
}

void RasAgent::sendToAll(const net::Frame& frame, const Neighbour* except) {
  for (Neighbour& neighbour : neighbours_) {
    if (&neighbour != except) neighbour.link.queue(frame);
  }
}

void RasAgent::sendRecentCalls() {
  const int ranks = control_.rankCount();
  std::set<int> comparers = {(control_.rank() + 1) % ranks, (control_.rank() + ranks - 1) % ranks};
  std::erase_if(comparers, [&](int rank) { return !control_.isRemote(rank); });
  const std::optional<net::Frame> calls = comparers.empty() ? std::nullopt : gossip_->recentCalls();
  for (Neighbour& neighbour : neighbours_) {
    if (calls && comparers.erase(neighbour.rank) != 0 && neighbour.link.backlog() < kMostBacklogBytes) {
      neighbour.link.queue(*calls);
    }
  }
}

// A socket that is closed with unread data, or gets more, throws away what it has not delivered.
void RasAgent::disconnect() {
  checkLinks(Clock::now());
  neighbours_.remove_if([&](Neighbour& neighbour) {
    net::FrameSocket& link = neighbour.link;
    link.flush();
    while (link.receive()) {
    }
    const bool delivered = link.backlog() == 0 && link.socket().hasDeliveredAll();
    if (link.backlog() == 0) link.socket().endWriting();
    return delivered || link.ended();
  });
  if (!neighbours_.empty()) return;
  stage_ = Stage::Gone;
  const std::lock_guard lock(mutex_);
  announcementsMade_ = UINT64_MAX;
  announced_.notify_all();
}

}  // namespace tutti
