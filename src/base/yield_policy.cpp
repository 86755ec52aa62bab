#include "base/yield_policy.h"

namespace tutti {
namespace {

// The records only steer a choice between yielding and sleeping, both correct, so a stale or lost update does no harm.
constexpr std::memory_order kRelaxed = std::memory_order_relaxed;
constexpr int kBackoffGrowth = 8;

}  // namespace

void YieldPolicy::note(Moment now, bool isOffCore) const {
  own_.corePlusOne.store(now.core + 1, kRelaxed);
  own_.isOffCore.store(isOffCore, kRelaxed);
  own_.changedAt.store(now.time, kRelaxed);
}

bool YieldPolicy::isPeerOn(int core, const YieldRecord& record) const {
  return &record != &own_ && record.corePlusOne.load(kRelaxed) == core + 1;
}

// A peer had the core if it has only just left it, or if it never did and so was preempted.
bool YieldPolicy::peerHadCore(Moment end, Clock::time_point previousWait) const {
  return std::any_of(doorbells_.begin(), doorbells_.end(), [&](Doorbell& bell) {
    const YieldRecord& peer = bell.yieldRecord();
    if (!isPeerOn(end.core, peer)) return false;
    return peer.changedAt.load(kRelaxed) >
           (peer.isOffCore.load(kRelaxed) ? end.time - kSlowYield : previousWait - kLongestAbsence);
  });
}

void YieldPolicy::judgeYield(Moment start, Moment end, Clock::time_point previousWait) const {
  const int harmlessYields = own_.harmlessYields.load(kRelaxed);
  if (end.time - start.time < kSlowYield || start.core != end.core || peerHadCore(end, previousWait)) {
    own_.harmlessYields.store(std::min(harmlessYields + 1, kYieldsWorthASlice), kRelaxed);
    return;
  }
  const Duration backoff = harmlessYields < kYieldsWorthASlice ? own_.nextBackoff.load(kRelaxed) : Duration::zero();
  const auto backOff = [&](YieldRecord& record) {
    record.noYieldsUntil.store(end.time + backoff, kRelaxed);
    record.nextBackoff.store(std::clamp(kBackoffGrowth * backoff, kFirstBackoff, kLongestBackoff), kRelaxed);
    record.harmlessYields.store(0, kRelaxed);
  };
  backOff(own_);
  // Otherwise each rank on this core would pay time slices to learn the same.
  for (Doorbell& bell : doorbells_) {
    if (isPeerOn(end.core, bell.yieldRecord())) backOff(bell.yieldRecord());
  }
}

}  // namespace tutti
