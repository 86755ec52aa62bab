#include "monitor/ras_agent.h"

#include <algorithm>

namespace tutti {
namespace {

using namespace std::chrono_literals;

constexpr Duration kRoundInterval = 20ms;
constexpr Duration kChoreInterval = 50ms;
constexpr Duration kLinkCheckInterval = 1500ms;
// The ranks on a process's own host can tell a quiet exit from a death, so they get time to. They look more rarely
// once the communicator has been idle for a second.
constexpr Duration kGraceForHostMates = 100ms;
constexpr Duration kGraceForIdleHostMates = 500ms;
constexpr Duration kIdleAfterCollective = 500ms;
constexpr Duration kGraceForNews = 500ms;

constexpr Duration kTimeToAnnounce = 500ms;
constexpr std::size_t kMostBacklogBytes = kMiB;

}  // namespace

Courier::Courier(const Commons& commons, const net::Secret& secret)
    : commons_(commons),
      switchboard_(Settings(), secret, commons.rank(), commons.directory, commons.doorbells[commons.rank()],
                   [&commons](int rank) { return commons.places[rank].hostLabel(); }) {}

Courier::~Courier() { announce(); }

void Courier::start(StallPolicy policy) {
  news_.emplace(commons_, policy);
  const int ranks = commons_.rankCount();
  for (int distance = 1; distance <= ranks / 2; distance *= 2) {
    const int ahead = (commons_.rank() + distance) % ranks;
    missing_.insert({{ahead, true}, {(commons_.rank() + ranks - distance) % ranks, false}});
    called_.insert(ahead);
    switchboard_.call(ahead, net::Use::Control);
  }
  missingCount_ = missing_.size();
  for (int rank = 0; rank < ranks; ++rank) {
    if (!commons_.isRemote(rank)) hostMates_.push_back(rank);
  }
  registration_.emplace("tutti-courier", static_cast<net::Task&>(*this));
}

std::vector<int> Courier::missingNeighbours() const {
  const std::lock_guard lock(mutex_);
  std::vector<int> ranks;
  for (const auto& [rank, calls] : missing_) ranks.push_back(rank);
  ranks.erase(std::unique(ranks.begin(), ranks.end()), ranks.end());
  return ranks;
}

void Courier::announce() noexcept {
  if (!registration_) return;
  std::unique_lock lock(mutex_);
  const Presence presence = commons_.own().presence;
  if (isGone(presence) && std::exchange(saidGoodbye_, true)) return;
  // Unless they hear it, the others will take a rank that leaves in good order for dead.
  const bool mustArrive = presence == Presence::Left && !commons_.health->failed();
  const std::uint64_t ticket = ++announcementsAsked_;
  switchboard_.wake();
  announced_.wait_for(lock, mustArrive ? switchboard_.timeout().longestRecovery() : kTimeToAnnounce,
                      [&] { return announcementsMade_ >= ticket; });
}

Duration Courier::watch(net::Poller& poller) {
  if (stage_ == Stage::Gone || isPaused_) return kRoundInterval;
  if (stage_ == Stage::Running) switchboard_.watch(poller);
  for (const Neighbour& neighbour : neighbours_) neighbour.line.watch(poller);
  return kRoundInterval;
}

void Courier::advance(const net::Poller& poller) {
  isPaused_ = false;
  try {
    if (stage_ == Stage::Running) {
      listen(poller);
      speak();
    }
    if (stage_ == Stage::Leaving) hangUp();
  } catch (const std::exception&) {
    isPaused_ = true;
    // A call or some news may have been dropped, so even a passing shortage is a failure.
    const Error error = currentError();
    commons_.report({error.status(), text("rank {}: {}", commons_.rank(), error.what())});
  }
}

bool Courier::isBusy(Clock::time_point now) {
  if (stage_ != Stage::Running) return stage_ == Stage::Leaving;
  const bool hasLostLink = checkLinks(now);
  const std::uint64_t before = std::exchange(lastActivity_, activity());
  return hasLostLink || before != lastActivity_ || commons_.own().waitingSince.load() != Clock::time_point() ||
         switchboard_.isDialing() || !suspicions_.empty() || !isRingSettled_ || isPaused_;
}

// It grows with every change in this host's memory that other hosts may have to hear of.
std::uint64_t Courier::activity() const {
  const RankRecord& own = commons_.own();
  std::uint64_t sum = own.collectives + own.transfers + own.exchanges + (commons_.health->failed() ? 1 : 0);
  for (const int mate : hostMates_) {
    const RankRecord& record = commons_.ranks[mate];
    sum += static_cast<std::uint64_t>(record.presence.load()) + (record.missed ? 1 : 0);
  }
  return sum;
}

// Returns whether one has been given up.
bool Courier::checkLinks(Clock::time_point now) {
  if (now < nextLinkCheck_) return false;
  nextLinkCheck_ = now + std::min(kLinkCheckInterval, switchboard_.timeout().reportAfter() / 10);
  bool anyEnded = false;
  for (Neighbour& neighbour : neighbours_) {
    neighbour.line.socket().checkSilence();
    anyEnded |= neighbour.line.socket().ended();
  }
  return anyEnded;
}

void Courier::listen(const net::Poller& poller) {
  const std::uint64_t collectives = commons_.own().collectives;
  if (std::exchange(lastCollectives_, collectives) != collectives) collectiveSeenAt_ = Clock::now();
  for (net::Connected& connected : switchboard_.advance(poller)) welcome(std::move(connected));
  neighbours_.remove_if([&](Neighbour& neighbour) {
    const net::Socket& socket = neighbour.line.socket();
    return (socket.ended() || poller.mayBeReady(socket.descriptor())) && !hear(neighbour);
  });
  pronounceDue();
  if (Clock::now() < nextChores_) return;
  nextChores_ = Clock::now() + kChoreInterval;
  tellCalls();
  mendRing();
}

void Courier::speak() {
  std::unique_lock lock(mutex_);
  const std::uint64_t asked = announcementsAsked_;
  lock.unlock();
  const bool goes = isGone(commons_.own().presence);
  if (goes) tellCalls();
  for (const net::Frame& frame : news_->gather()) tellAll(frame);
  for (Neighbour& neighbour : neighbours_) neighbour.line.flush();
  if (goes) {
    stage_ = Stage::Leaving;
    return;
  }
  lock.lock();
  announcementsMade_ = asked;
  announced_.notify_all();
}

void Courier::welcome(net::Connected connected) {
  using Failure = net::Dial::Failure;
  const int peer = connected.peer;
  std::unique_lock lock(mutex_);
  const bool isFirstCall = missing_.contains({peer, connected.dialed});
  if (!connected.failure) missing_.erase({peer, connected.dialed});
  missingCount_ = missing_.size();
  lock.unlock();
  commons_.doorbells[commons_.rank()].ring();
  if (!connected.failure) {
    Neighbour& neighbour = neighbours_.emplace_back(Neighbour{peer, net::Line(std::move(connected.socket))});
    for (const net::Frame& frame : news_->catchUp()) neighbour.line.queue(frame);
    return;
  }
  const bool closed = net::Dial::isRefusal(*connected.failure);
  if (!isFirstCall && connected.failure != Failure::NoResources) {
    return suspect(peer, closed ? Presence::Left : Presence::Lost, kGraceForNews);
  }
  // A firewall's refusal looks like that of a process that has ended, so the error says what was tried.
  const Error error(closed ? Status::RemoteError : Status::SystemError,
                    text("rank {} cannot reach rank {} on {}: {}", commons_.rank(), peer,
                         commons_.places[peer].hostLabel(), connected.account));
  if (closed && commons_.isRemote(peer)) news_->pronounce(peer, Presence::Died);
  commons_.report(error);
}

bool Courier::hear(Neighbour& neighbour) {
  while (const std::optional<net::Frame> frame = neighbour.line.receive()) {
    if (news_->hear(neighbour.rank, *frame)) tellAll(*frame, &neighbour);
  }
  if (!neighbour.line.ended()) return true;
  if (neighbour.line.socket().isCutOff()) {
    suspect(neighbour.rank, Presence::Lost, {});
    return false;
  }
  const auto isHostMate = [&](const Place& place) { return place.host == commons_.places[neighbour.rank].host; };
  const bool isAlone = isGone(commons_.ranks[neighbour.rank].presence) ||
                       std::count_if(commons_.places.begin(), commons_.places.end(), isHostMate) == 1;
  const bool isIdle = Clock::now() - collectiveSeenAt_ > kIdleAfterCollective;
  suspect(neighbour.rank, Presence::Died, isAlone ? Duration() : isIdle ? kGraceForIdleHostMates : kGraceForHostMates);
  return false;
}

void Courier::suspect(int rank, Presence verdict, Duration grace) {
  if (commons_.isRemote(rank)) suspicions_.emplace(rank, Suspicion{Clock::now() + grace, verdict});
}

void Courier::pronounceDue() {
  std::erase_if(suspicions_, [&](const auto& entry) {
    const auto& [rank, suspicion] = entry;
    if (isGone(commons_.ranks[rank].presence)) return true;
    if (Clock::now() < suspicion.due) return false;
    news_->pronounce(rank, suspicion.verdict, suspicion.verdict == Presence::Left);
    if (suspicion.verdict == Presence::Left) return true;
    for (int mate = 0; mate < commons_.rankCount() && suspicion.verdict == Presence::Lost; ++mate) {
      if (commons_.places[mate].host == commons_.places[rank].host) news_->pronounce(mate, Presence::Lost);
    }
    const std::string teller = suspicion.verdict == Presence::Lost ? text(" from rank {}", commons_.rank()) : "";
    commons_.report({Status::RemoteError, commons_.absenceOf(rank).what() + teller});
    return true;
  });
}

// However many ranks go, those that stay remain a ring. At the end of a job they all go, so it does not hurry.
void Courier::mendRing() {
  int successor = commons_.rank();
  do {
    successor = (successor + 1) % commons_.rankCount();
  } while (successor != commons_.rank() && isGone(commons_.ranks[successor].presence));
  isRingSettled_ = std::exchange(lastSuccessor_, successor) == successor;
  if (isRingSettled_ && successor != commons_.rank() && called_.insert(successor).second) {
    switchboard_.call(successor, net::Use::Control);
  }
}

void Courier::tellAll(const net::Frame& frame, const Neighbour* except) {
  for (Neighbour& neighbour : neighbours_) {
    if (&neighbour != except) neighbour.line.queue(frame);
  }
}

void Courier::tellCalls() {
  const int ranks = commons_.rankCount();
  std::set<int> listeners = {(commons_.rank() + 1) % ranks, (commons_.rank() + ranks - 1) % ranks};
  std::erase_if(listeners, [&](int rank) { return !commons_.isRemote(rank); });
  const std::optional<net::Frame> calls = listeners.empty() ? std::nullopt : news_->recentCalls();
  for (Neighbour& neighbour : neighbours_) {
    if (calls && listeners.erase(neighbour.rank) != 0 && neighbour.line.backlog() < kMostBacklogBytes) {
      neighbour.line.queue(*calls);
    }
  }
}

// A socket that is closed with unread data, or gets more, throws away what it has not delivered.
void Courier::hangUp() {
  checkLinks(Clock::now());
  neighbours_.remove_if([&](Neighbour& neighbour) {
    net::Line& line = neighbour.line;
    line.flush();
    while (line.receive()) {
    }
    const bool delivered = line.backlog() == 0 && line.socket().hasDeliveredAll();
    if (line.backlog() == 0) line.socket().endWriting();
    return delivered || line.ended();
  });
  if (!neighbours_.empty()) return;
  stage_ = Stage::Gone;
  const std::lock_guard lock(mutex_);
  announcementsMade_ = UINT64_MAX;
  announced_.notify_all();
}

}  // namespace tutti
