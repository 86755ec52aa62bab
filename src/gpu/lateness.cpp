#include "gpu/lateness.h"

#include <algorithm>

namespace tutti::gpu {
namespace {

// A peer this little behind is not worth the microseconds that a stream wait adds.
constexpr Duration kGrace = std::chrono::microseconds(10);
constexpr std::size_t kBufferedBytes = 256 * kKiB;

}  // namespace

void Lateness::count(std::span<const Call> batch, Arrivals RankSignals::*counts) {
  onThisGpu_.clear();
  elsewhere_.clear();
  Arrivals& own = station_.ownSignals().*counts;
  // A replay makes no call on the host, so from here on the counts mean nothing.
  if (station_.capture != 0 && own.collectives < Arrivals::kLifted) own.lift();
  if (own.collectives >= Arrivals::kLifted) return;

  if (batch[0].shape.isCollective()) {
    const std::uint64_t count = ++own.collectives;
    for (int peer = 0; peer < station_.ranks(); ++peer)
      expect(peer, (station_.signals.ranks[peer].*counts).collectives, count);
    return;
  }
  for (const Call& call : batch) {
    const bool sends = call.shape.collective == Collective::Send;
    const Arrivals& theirs = station_.signals.ranks[call.shape.peer].*counts;
    expect(call.shape.peer, theirs.transfers[station_.rank][sends ? 0 : 1],
           ++own.transfers[call.shape.peer][sends ? 1 : 0]);
  }
}

void Lateness::launched(std::span<const Call> batch) {
  if (sharesContext_) count(batch, &RankSignals::launches);
}

bool Lateness::mayGoOn(Duration stalled) {
  if (!onThisGpu_.empty() && !patience_.waitIsOver(onThisGpu_, stalled)) return false;
  onThisGpu_.clear();
  return true;
}

void Lateness::arrive(std::span<const Call> batch) {
  count(batch, &RankSignals::arrivals);
  // Among several transfers, one could be what a late peer is waiting for. And a small send need not wait at all.
  const Shape& first = batch[0].shape;
  if (batch.size() > 1 || (first.collective == Collective::Send && first.bytes <= kBufferedBytes)) elsewhere_.clear();
}

void Lateness::expect(int peer, const std::atomic<std::uint64_t>& count, std::uint64_t least) {
  if (peer == station_.rank) return;
  const bool sharesContext = station_.sharesContextWith(peer);
  (sharesContext ? onThisGpu_ : elsewhere_).push_back(patience_.expect(peer, count, least));
  if (sharesContext) station_.doorbells[peer].ring();
}

bool Lateness::mayLaunch(Duration stalled) {
  if (!mayGoOn(stalled)) return false;
  if (!streamMayWait_) return true;
  std::erase_if(elsewhere_, [](const Patience::Expectation& expected) { return expected.met(); });
  if (!elsewhere_.empty() && stalled < kGrace) return false;
  for (const Patience::Expectation& expected : elsewhere_) station_.awaitCount(*expected.counter, expected.target);
  return true;
}

}  // namespace tutti::gpu
