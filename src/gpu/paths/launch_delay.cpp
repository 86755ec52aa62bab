#include "gpu/paths/launch_delay.h"

#include <algorithm>

#include "gpu/lifetime/deferred_freer.h"

namespace tutti::gpu {
namespace {

// A peer this little behind is not worth the microseconds that a stream wait adds.
constexpr Duration kGrace = std::chrono::microseconds(10);
constexpr std::size_t kBufferedBytes = 256 * kKiB;
constexpr int kRoundsBeforeLifting = std::chrono::milliseconds(250) / DeferredFreer::kPeriod;
// A program that needs its waits lifted then loses under a hundredth of its time to them.
constexpr int kRoundsWithoutWaits = 120 * kRoundsBeforeLifting;

void raiseTo(std::atomic<std::uint64_t>& count, std::uint64_t least) {
  for (std::uint64_t now = count.load(std::memory_order_relaxed); now < least;) {
    if (count.compare_exchange_weak(now, least)) return;
  }
}

}  // namespace

LaunchDelay::LaunchDelay(RankContext& context) : context_(context), hostWait_(context) {
  DeferredFreer::get().addPeriodicTask(this, [this] { reviewWaits(); });
}

LaunchDelay::~LaunchDelay() { DeferredFreer::get().removePeriodicTask(this); }

void LaunchDelay::count(std::span<const Call> batch, Tally& tally) {
  onThisGpu_.clear();
  elsewhere_.clear();
  Arrivals& own = context_.ownFlags().*tally.shown;
  // A replay makes no call on the host, so only eager calls count. Nobody would lift a thread's wait on the host.
  if (context_.capture != 0) {
    context_.ownFlags().hasCaptured = true;
    if (sharesContext_) own.lift();
    return;
  }

  if (batch[0].shape.isCollective()) {
    const std::uint64_t least = tally.collectives + std::min(batch.size(), tally.mostAwaitedOfABatch);
    raiseTo(own.collectives, tally.collectives += batch.size());
    for (int peer = 0; peer < context_.ranks(); ++peer)
      expect(peer, (context_.signals.ranks[peer].*tally.shown).collectives, least);
    return;
  }
  for (const Call& call : batch) {
    const int peer = call.shape.peer;
    const int sends = call.shape.collective == Collective::Send ? 1 : 0;
    const std::uint64_t count = ++tally.transfers[peer][sends];
    raiseTo(own.transfers[peer][sends], count);
    expect(peer, (context_.signals.ranks[peer].*tally.shown).transfers[context_.rank][1 - sends], count);
  }
}

void LaunchDelay::launched(std::span<const Call> batch) {
  if (sharesContext_) count(batch, launches_);
}

bool LaunchDelay::mayGoOn(Duration stalled) {
  if (!onThisGpu_.empty() && !hostWait_.waitIsOver(onThisGpu_, stalled)) return false;
  onThisGpu_.clear();
  return true;
}

void LaunchDelay::announce(std::size_t collectives) {
  if (context_.capture == 0) raiseTo(context_.ownFlags().arrivals.collectives, arrivals_.collectives + collectives);
}

std::size_t LaunchDelay::mostTogether() const {
  std::uint64_t madeByAll = UINT64_MAX;
  for (int peer = 0; sharesContext_ && context_.capture == 0 && peer < context_.ranks(); ++peer) {
    if (context_.sharesContextWith(peer))
      madeByAll = std::min<std::uint64_t>(madeByAll, context_.signals.ranks[peer].arrivals.collectives);
  }
  return madeByAll - std::min(madeByAll, arrivals_.collectives);
}

void LaunchDelay::arrive(std::span<const Call> batch) {
  count(batch, arrivals_);
  // Among several transfers, one could be what a late peer is waiting for. And a small send need not wait at all.
  const Shape& first = batch[0].shape;
  const bool isSmallSend = first.collective == Collective::Send && first.bytes <= kBufferedBytes;
  if (first.isTransfer() && (batch.size() > 1 || isSmallSend)) elsewhere_.clear();
}

void LaunchDelay::expect(int peer, std::atomic<std::uint64_t>& count, std::uint64_t least) {
  if (peer == context_.rank) return;
  if (context_.sharesContextWith(peer)) {
    onThisGpu_.push_back(hostWait_.expect(peer, count, least));
    context_.doorbells[peer].notify();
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
  for (const Wait& wait : elsewhere_) context_.awaitCount(*wait.count, wait.least);
  const std::lock_guard lock(mutex_);
  onStreams_.insert(onStreams_.end(), elsewhere_.begin(), elsewhere_.end());
  return true;
}

// The peer may be matching the call with a replay, which it does not count. Or it may need a call of another
// communicator that is behind the wait in its hardware queue.
void LaunchDelay::reviewWaits() {
  if (roundsWithoutWaits_ > 0) --roundsWithoutWaits_;
  bool overdue = false;
  bool peerMayReplay = false;
  std::unique_lock lock(mutex_);
  std::erase_if(onStreams_, std::mem_fn(&Wait::met));
  for (Wait& wait : onStreams_) {
    if (++wait.rounds <= kRoundsBeforeLifting) continue;
    overdue = true;
    peerMayReplay |= context_.signals.ranks[wait.peer].hasCaptured;
  }
  lock.unlock();
  if (!overdue || !(peerMayReplay || DeferredFreer::get().hasWorkBeside(*context_.processResources))) return;
  roundsWithoutWaits_ = kRoundsWithoutWaits;
  lock.lock();
  for (const Wait& wait : onStreams_) raiseTo(*wait.count, wait.least);
}

}  // namespace tutti::gpu
