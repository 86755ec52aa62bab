#include "monitor/watchdog.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "base/log.h"
#include "base/shared_by_key.h"
#include "monitor/deadlock.h"
#include "monitor/disagreement.h"
#include "monitor/waits.h"
#include "state/rank_locations.h"

namespace tutti {

// For a stream to take what a peer gave it just before leaving.
constexpr Duration kTimeToNotice = std::chrono::milliseconds(300);
constexpr Duration kWaitBeforeDeadlockCheck = std::chrono::milliseconds(100);
// A thread that waits in a call polls at least once in each nap, so one that has not for several naps is stuck.
constexpr Duration kLongestWithoutPoll = 8 * Waiter::kLongestNap;
// Checking on the peers takes system calls, and a job can have hundreds of communicators that it is not using. So once
// a rank has made no call for a while, its peers are checked more rarely.
constexpr Duration kIdleAfter = std::chrono::seconds(1);
constexpr Duration kIdleCheckInterval = std::chrono::milliseconds(200);

class Watch {
 public:
  Watch() : thread_(startThread("tutti-watch", [this](const std::stop_token& stop) { run(stop); })) {}

  void add(Watched& rank) {
    const std::lock_guard lock(mutex_);
    ranks_.push_back(&rank);
  }

  void remove(Watched& rank) {
    const std::lock_guard lock(mutex_);
    std::erase(ranks_, &rank);
  }

 private:
  static constexpr Duration kInterval = std::chrono::milliseconds(20);

  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) {
      const Clock::time_point now = Clock::now();
      for (Watched* rank : ranks_) rank->look(now);
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<Watched*> ranks_;
  std::jthread thread_;
};

Watched::Watched(const Commons& commons, const Liveness& liveness, StallPolicy policy, WatchHooks hooks)
    : commons_(commons),
      liveness_(liveness),
      policy_(policy),
      hooks_(std::move(hooks)),
      compared_(commons.rankCount()),
      watch_(sharedByKey<Watch>(processToken(), [] { return std::make_shared<Watch>(); })) {
  commons_.own().heartbeat = Clock::now();
  watch_->add(*this);
}

Watched::~Watched() { watch_->remove(*this); }

void Watched::look(Clock::time_point now) noexcept {
  try {
    const bool checksPeers = now - activeAt_ < kIdleAfter || now - peersCheckedAt_ >= kIdleCheckInterval;
    // Each rank minds its successor, and one more in turn in case that rank's own minder is stopped.
    const int successor = checksPeers ? nextAlive(commons_.rank()) : commons_.rank();
    if (checksPeers) {
      peersCheckedAt_ = now;
      roaming_ = nextAlive(roaming_);
      liveness_.check(successor);
      liveness_.check(roaming_);
    }
    noteProgress(now);
    if (checksPeers && !commons_.health->failed()) {
      for (int peer = 0; peer < commons_.rankCount(); ++peer) {
        if (peer != successor && commons_.ranks[peer].presence == Presence::Present) continue;
        if (const auto found = findDisagreement(commons_, peer, compared_[peer])) throw Error(*found);
      }
      for (int peer = 0; peer < commons_.rankCount(); ++peer) checkNotNeeded(peer);
      checkStall(now);
    }
  } catch (const Error& error) {
    commons_.report(traceBack(commons_, error));
  } catch (const std::exception&) {  // Out of memory, say. The next look may do better.
  }
  try {
    if (commons_.health->failed()) hooks_.onFailure();
  } catch (const std::exception&) {
  }
}

int Watched::nextAlive(int after) const {
  for (int distance = 1; distance <= commons_.rankCount(); ++distance) {
    const int rank = (after + distance) % commons_.rankCount();
    if (commons_.isRemote(rank)) continue;
    const Presence presence = commons_.ranks[rank].presence;
    if (presence != Presence::Joining && !isGone(presence)) return rank;
  }
  return commons_.rank();
}

void Watched::checkNotNeeded(int peer) const {
  const RankRecord& theirs = commons_.ranks[peer];
  const Presence presence = theirs.presence;
  if (presence == Presence::Joining || presence == Presence::Present) return;
  const bool withdrawn = commons_.own().presence != Presence::Present;
  const bool isBehind = commons_.own().collectives > theirs.collectives;
  // What a rank on another host sent before it left may still be on its way, so only the executor can tell.
  const bool awaited = commons_.isRemote(peer) ? isBehind && !theirs.leftUnannounced
                                               : isBehind || commons_.owesTransfer(peer, commons_.rank());
  if (presence >= Presence::Died || (awaited && !withdrawn) || (theirs.inCall & ~kInExchange) != 0)
    throw commons_.absenceOf(peer);
}

void Watched::noteProgress(Clock::time_point now) {
  RankRecord& own = commons_.own();
  // Time for which this process was stopped is not time that it waited for others.
  const bool wasStopped = isStopped(own, now);
  own.heartbeat = now;
  const StreamPosition stream = hooks_.inspect();
  own.collectivesReached = stream.collectivesReached;
  own.streamPeers = stream.peers;
  own.streamTransfer = stream.firstTransfer;
  own.signaller = stream.signaller;
  own.streamWaitsIn = stream.waitsIn;
  const CallKinds inCall = own.inCall;
  const std::uint64_t progress = own.collectives + own.transfers + own.exchanges + own.moves;
  const bool moved = std::exchange(progressAtLastLook_, progress) != progress;
  if (moved || inCall != 0 || stream.waitsIn != 0) activeAt_ = now;
  const std::uint64_t polls = own.polls;
  const bool shouldPoll = (inCall & ~kInExchange) != 0 && stream.waitsIn == 0 && !wasStopped && !moved;
  if (std::exchange(pollsAtLastLook_, polls) != polls || !shouldPoll) polledAt_ = now;
  own.stuck.store(now - polledAt_ > kLongestWithoutPoll, std::memory_order_relaxed);
  if (wasStopped || (stream.waitsIn != 0 ? stream.moved : inCall == 0 || moved)) {
    own.waitingSince = Clock::time_point();
    waitedAtDeadlockCheck_ = {};
    stallReported_ = false;
  } else if (own.waitingSince.load() == Clock::time_point()) {
    own.waitingSince = now;
  }
}

// The last rank to enter a circle finds it at once, so the checks can grow rare.
void Watched::checkDeadlock(Seconds waited) {
  if (waited < kWaitBeforeDeadlockCheck + 2 * waitedAtDeadlockCheck_) return;
  waitedAtDeadlockCheck_ = waited;
  if (const std::optional<Error> found = findDeadlock(commons_, commons_.rank())) throw Error(*found);
}

void Watched::checkStall(Clock::time_point now) {
  const std::optional<WaitView> wait = waitOf(commons_, commons_.rank(), now);
  if (!wait) goneSince_ = Clock::time_point::max();
  if (!wait) return;
  // The counts of calls say nothing of replayed graphs, nor of a stream that its process abandoned.
  const auto gone = std::find_if(wait->awaited.begin(), wait->awaited.end(), [&](int peer) {
    return !commons_.isRemote(peer) && isGone(commons_.ranks[peer].presence);
  });
  goneSince_ = gone == wait->awaited.end() ? Clock::time_point::max() : std::min(goneSince_, now);
  if (goneSince_ < now - kTimeToNotice && wait->waited > kTimeToNotice) throw commons_.absenceOf(*gone);
  checkDeadlock(wait->waited);
  if (policy_.timeout != Duration::zero() && wait->waited >= policy_.timeout) {
    throw Error(Status::RemoteError, describeStall(*wait, now) + " (TUTTI_TIMEOUT)");
  }
  if (policy_.report != Duration::zero() && wait->waited >= policy_.report && !std::exchange(stallReported_, true)) {
    log::alert(withRankLocations(describeStall(*wait, now), commons_.places));
  }
}

std::string Watched::describeStall(const WaitView& wait, Clock::time_point now) const {
  std::string account = describeWait(commons_.rank(), commons_.rankCount(), wait);
  for (const int peer : wait.awaited) {
    if (isStopped(commons_.ranks[peer], now)) {
      account += text("; the process of rank {} is stopped{}", peer, commons_.isRemote(peer) ? " or out of reach" : "");
    } else if (isStuck(commons_.ranks[peer])) {
      account += text("; the thread of rank {} is stuck inside its call", peer);
    }
  }
  const Survey survey = takeSurvey(0);
  for (std::size_t index = 0; index < survey.communicators.size(); ++index) {
    if (survey.communicators[index].name != commons_.preamble->name) continue;
    if (survey.communicators[index].ranks.size() != commons_.ranks.size()) continue;
    const char* lead = "; these waits form a circle:";
    for (const RankIndex waiter : findCircle(survey, {index, commons_.rank()})) {
      const CommunicatorView& its = survey.communicators[waiter.communicator];
      const Place& place = its.ranks[waiter.rank].place;
      account += text("{} in communicator {:#x}, {}", std::exchange(lead, ";"), its.name, describeWait(survey, waiter));
      if (place.inSubgroup && place.pid != 0) account += text(" (process {} on {})", place.pid, place.hostLabel());
    }
  }
  return account;
}

}  // namespace tutti
