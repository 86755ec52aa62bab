#include "control/watch.h"

#include <algorithm>
#include <condition_variable>
#include <mutex>

#include "base/shared_by_key.h"

namespace tutti {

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
  static constexpr Duration kInterval = std::chrono::milliseconds(50);

  void run(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (!wake_.wait_for(lock, stop, kInterval, [&] { return stop.stop_requested(); })) {
      for (Watched* rank : ranks_) rank->look();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any wake_;
  std::vector<Watched*> ranks_;
  std::jthread thread_;
};

Watched::Watched(const Commons& commons, std::function<void()> afterLook)
    : commons_(commons),
      afterLook_(std::move(afterLook)),
      watch_(sharedByKey<Watch>(processToken(), [] { return std::make_shared<Watch>(); })) {
  watch_->add(*this);
}

Watched::~Watched() { watch_->remove(*this); }

void Watched::look() {
  try {
    if (!commons_.health().failed()) {
      // Each rank minds its successor, and one more in turn in case that rank's own minder is stopped.
      const int successor = nextPresent(commons_.rank());
      roaming_ = nextPresent(roaming_);
      checkAlive(successor);
      checkAlive(roaming_);
      for (int peer = 0; peer < commons_.ranks(); ++peer) checkNotNeeded(peer);
      compareCalls(successor);
    }
  } catch (...) {
    commons_.report(currentError());
  }
  afterLook_();
}

int Watched::nextPresent(int after) const {
  for (int distance = 1; distance <= commons_.ranks(); ++distance) {
    const int rank = (after + distance) % commons_.ranks();
    if (commons_.record(rank).presence == Presence::Present) return rank;
  }
  return commons_.rank();
}

void Watched::checkAlive(int peer) const {
  const std::span<Place> places = commons_.places();
  if (places[peer].process == places[commons_.rank()].process || commons_.memory().markedByAnother(peer)) return;
  Presence present = Presence::Present;
  commons_.record(peer).presence.compare_exchange_strong(present, Presence::Died);
}

void Watched::checkNotNeeded(int peer) const {
  const RankRecord& theirs = commons_.record(peer);
  const Presence presence = theirs.presence;
  if (presence == Presence::Joining || presence == Presence::Present) return;
  const int rank = commons_.rank();
  const TransferCounts& toThem = commons_.transfers(rank, peer);
  const TransferCounts& toUs = commons_.transfers(peer, rank);
  const bool awaited = commons_.record(rank).collectives > theirs.collectives || toThem.sends > toUs.receives ||
                       toThem.receives > toUs.sends || commons_.exchanges(rank) > commons_.exchanges(peer);
  if (!awaited && !theirs.busy) return;
  const char* fate = presence == Presence::Died ? "died" : presence == Presence::Aborted ? "aborted" : "left";
  fail(Status::RemoteError, "rank {} (process {}) {} while the others still needed it", peer,
       commons_.places()[peer].pid, fate);
}

void Watched::compareCalls(int peer) {
  const RankRecord& ours = commons_.record(commons_.rank());
  const RankRecord& theirs = commons_.record(peer);
  const auto oldestKept = [&] {
    const std::uint64_t newest = std::max(ours.collectives.load(), theirs.collectives.load()) + 1;
    return newest - std::min(newest, RankRecord::kRecentCalls);
  };
  const std::uint64_t common = std::min(ours.collectives.load(), theirs.collectives.load());
  for (compared_ = std::max(compared_, oldestKept()); compared_ < common; ++compared_) {
    const Shape ourCall = ours.recentCall(compared_);
    const Shape theirCall = theirs.recentCall(compared_);
    if (ourCall == theirCall || compared_ < oldestKept()) continue;
    fail(Status::InvalidUsage, "collective {}: {}", compared_ + 1,
         describeMismatch(commons_.rank(), ourCall, peer, theirCall));
  }
}

}  // namespace tutti
