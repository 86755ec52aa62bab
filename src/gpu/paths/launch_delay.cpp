#include "gpu/paths/launch_delay.h"

#include <algorithm>

#include "base/log.h"
#include "base/timeouts.h"
#include "gpu/lifetime/deferred_freer.h"

namespace tutti::gpu {
namespace {

// A peer this little behind is not worth the microseconds that a stream wait adds.
constexpr Duration kGrace = std::chrono::microseconds(10);
constexpr std::size_t kSmallSendBytes = 256 * kKiB;
constexpr int kRoundsBeforeRelease = timeouts::kLaunchDelay / DeferredFreer::kPeriod;
constexpr int kRoundsWithoutWaits = timeouts::kWithoutLaunchDelay / DeferredFreer::kPeriod;

}  // namespace

LaunchDelay::LaunchDelay(StreamWriter& writer) : writer_(writer), hostWait_(writer) {
  DeferredFreer::get().addPeriodicTask(this, [this] { reviewWaits(); });
}

LaunchDelay::~LaunchDelay() { DeferredFreer::get().removePeriodicTask(this); }

void LaunchDelay::count(std::span<const Call> batch, OwnCounts& counts) {
  onThisGpu_.clear();
  elsewhere_.clear();
  CallCounts& own = context_.ownFlags().*counts.published;
  // A replay makes no call, so only uncaptured calls count. Nothing releases a sibling's wait on the CPU later, so it
  // is released for good now.
  if (writer_.capture() != 0) {
    context_.ownFlags().hasCaptured = true;
    if (context_.sharesContext) own.release();
    return;
  }

  if (batch[0].shape.isCollective()) {
    const std::uint64_t least = counts.collectives + std::min(batch.size(), counts.mostAwaitedOfABatch);
    raiseTo(own.collectives, counts.collectives += batch.size());
    for (int peer = 0; peer < context_.ranks(); ++peer)
      expect(peer, (context_.flags.ranks[peer].*counts.published).collectives, least);
    return;
  }
  for (const Call& call : batch) {
    const int peer = call.shape.peer;
    const int sends = call.shape.collective == Collective::Send ? 1 : 0;
    const std::uint64_t count = ++counts.transfers[peer][sends];
    raiseTo(own.transfers[peer][sends], count);
    expect(peer, (context_.flags.ranks[peer].*counts.published).transfers[context_.rank][1 - sends], count);
  }
}

void LaunchDelay::didLaunch(std::span<const Call> batch) {
  if (context_.sharesContext) count(batch, launched_);
}

bool LaunchDelay::mayGoOn(Duration stalled) {
  if (!onThisGpu_.empty() && !hostWait_.waitIsOver(onThisGpu_, stalled)) return false;
  onThisGpu_.clear();
  return true;
}

void LaunchDelay::announce(std::size_t collectives) {
  if (writer_.capture() == 0) raiseTo(context_.ownFlags().made.collectives, made_.collectives + collectives);
}

std::size_t LaunchDelay::mostTogether() const {
  std::uint64_t madeByAll = UINT64_MAX;
  for (int peer = 0; context_.sharesContext && writer_.capture() == 0 && peer < context_.ranks(); ++peer) {
    if (context_.sharesContextWith(peer))
      madeByAll = std::min<std::uint64_t>(madeByAll, context_.flags.ranks[peer].made.collectives);
  }
  return madeByAll - std::min(madeByAll, made_.collectives);
}

void LaunchDelay::arrive(std::span<const Call> batch) {
  count(batch, made_);
  // Among several transfers, one could be what a late peer is waiting for. And a small send need not wait at all.
  const Shape& first = batch[0].shape;
  const bool isSmallSend = first.collective == Collective::Send && first.bytes <= kSmallSendBytes;
  if (first.isTransfer() && (batch.size() > 1 || isSmallSend)) elsewhere_.clear();
}

void LaunchDelay::expect(int peer, std::atomic<std::uint64_t>& count, std::uint64_t least) {
  if (peer == context_.rank) return;
  if (context_.sharesContextWith(peer)) {
    onThisGpu_.push_back(hostWait_.expect(peer, count, least));
    context_.notify(peer);
  } else {
    elsewhere_.push_back({peer, &count, least});
  }
}

bool LaunchDelay::mayLaunch(Duration stalled) {
  if (!mayGoOn(stalled)) return false;
  if (!hasSeveralQueues_) return true;
  std::erase_if(elsewhere_, std::mem_fn(&Wait::met));
  if (elsewhere_.empty() || roundsWithoutWaits_ > 0) return true;
  if (stalled < kGrace) return false;
  for (const Wait& wait : elsewhere_) writer_.awaitCount(*wait.count, wait.least);
  const std::lock_guard lock(mutex_);
  onStreams_.insert(onStreams_.end(), elsewhere_.begin(), elsewhere_.end());
  return true;
}

// An overdue wait may never end in two cases. The peer may be matching the call with a replay, which it does not count.
// Or it may first need a call of another communicator, which is behind the wait in this rank's hardware queue.
void LaunchDelay::reviewWaits() {
  if (roundsWithoutWaits_ > 0) --roundsWithoutWaits_;
  bool overdue = false;
  bool peerMayReplay = false;
  std::unique_lock lock(mutex_);
  std::erase_if(onStreams_, std::mem_fn(&Wait::met));
  for (Wait& wait : onStreams_) {
    if (++wait.rounds <= kRoundsBeforeRelease) continue;
    overdue = true;
    peerMayReplay |= context_.flags.ranks[wait.peer].hasCaptured;
  }
  lock.unlock();
  if (!overdue || !(peerMayReplay || DeferredFreer::get().hasWorkBeside(*context_.processResources))) return;
  roundsWithoutWaits_ = kRoundsWithoutWaits;
  if (!std::exchange(loggedRelease_, true)) {
    log::info(log::Topic::Init, text("rank {}: a peer is late, and may depend on this rank's stream; for {} s its "
                                     "kernels spin instead of waiting to launch",
                                     context_.worldRank, Seconds(timeouts::kWithoutLaunchDelay).count()));
  }
  lock.lock();
  for (const Wait& wait : onStreams_) raiseTo(*wait.count, wait.least);
}

}  // namespace tutti::gpu
