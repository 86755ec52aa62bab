#include "gpu/failure/poisoner.h"

#include <algorithm>
#include <cstdlib>
#include <map>

#include "base/log.h"
#include "base/settings/settings.h"
#include "base/timeouts.h"
#include "gpu/failure/filler.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

constexpr Duration kWaitBeforeReport = 3s;
constexpr Duration kLongestSleep = 10ms;

std::uint32_t stateOf(const Flag& position) { return position.state & ~Flag::kSeen; }

// Does nothing if the stream has left `state` meanwhile.
void openGate(Flag& position, std::uint32_t state, std::uint32_t verdict) {
  const std::uint32_t opened = (state & ~(Flag::kReady | Flag::kAtGate)) | Flag::kDone | verdict;
  for (std::uint32_t now = position.state; (now & ~Flag::kSeen) == state;) {
    if (position.state.compare_exchange_weak(now, opened)) return;
  }
}

}  // namespace

// It owns all that it uses, since it may outlive the communicator.
class Poisoner::Gates {
 public:
  explicit Gates(const RankContext& context)
      : worldRank_(context.worldRank),
        poisonsInStream_(context.poisonsInStream),
        timeout_(Settings().duration("TUTTI_POISON_TIMEOUT")),
        flags_(context.flags),
        own_(context.ownFlags()),
        inFlightTracker_(context.inFlightTracker),
        file_(context.member.file),
        resources_{context.processResources,     context.rank, context.device(), &own_.fill,
                   context.onDevice(&own_.fill), flags_.ones} {
    for (int rank = 0; rank < context.ranks(); ++rank)
      inProcess_[rank] = context.layout.sameProcess(rank, resources_.rank);
  }

  // Ends once it has been asked to stop and no stream can come to a gate any more.
  void run(const std::stop_token& stop) {
    for (Waiter waiter(bell_, true); !stop.stop_requested() || !inFlightTracker_->isEmpty();) {
      try {
        if (!inFlightTracker_->allPassed()) noteDeadPeers();
        reportIfKernelWaits();
        if (!filler_) filler_.emplace(resources_);
        if (filler_->contextIsBroken()) break;
        if (passGates()) waiter.reset();
        filler_->watchContext(!inFlightTracker_->allPassed());
        filler_->standBy(inFlightTracker_->hasQueuedOutputs() && waiter.waited() < timeouts::kPoisonStandBy);
      } catch (const std::exception&) {  // Out of memory, say. The gates stay closed until the next round.
      }
      waiter.pause(std::clamp<Duration>(waiter.waited() / 16, 100us, kLongestSleep));
    }
    noteEnded(resources_.rank);  // No call is left, or else the context is broken and its kernels will never finish.
    filler_.reset();
  }

  void wake() { bell_.notify(); }

 private:
  // Gives whether any stream was let through.
  bool passGates() {
    if (own_.transportHasBuffers && !awaitDriver([&] { return !own_.transportHasBuffers; })) return false;
    bool moved = false;
    for (Flag* position : own_.positions()) {
      const std::uint32_t state = stateOf(*position);
      if ((state & Flag::kAtGate) == 0) continue;
      filler_->standBy(inFlightTracker_->hasQueuedOutputs());
      awaitPeersKernels();
      // A kernel that began before the failure may have finished the call.
      if (stateOf(*position) != state) return true;
      for (const std::span<std::byte> output : inFlightTracker_->outputsAt(state)) {
        filler_->request(output);
        if (!awaitDriver([&] { return filler_->idle(); })) return false;
      }
      openGate(*position, state, poisonsInStream_ ? Flag::kReady | Flag::kPoison : Flag::kPassed);
      moved = true;
    }
    return moved;
  }

  std::atomic_ref<std::uint64_t> endedRanks() const { return std::atomic_ref(*flags_.endedRanks); }
  bool hasEnded(int rank) const { return (endedRanks() >> rank & 1) != 0; }
  void noteEnded(int rank) const { endedRanks() |= std::uint64_t{1} << rank; }

  void noteDeadPeers() {
    for (int peer = 0; peer < std::ssize(flags_.ranks); ++peer) {
      if (inProcess_[peer] || hasEnded(peer)) continue;
      if (file_->lockedByAnother(peer)) continue;
      const Clock::time_point firstSeenDead = seenDead_.try_emplace(peer, Clock::now()).first->second;
      if (Clock::now() - firstSeenDead > timeouts::kDeadProcessKernels) noteEnded(peer);
    }
  }

  // After a failure only a window kernel goes on waiting, for a peer's kernel that has started and so should end soon.
  void reportIfKernelWaits() {
    const std::uint32_t state = stateOf(own_.position);
    if (std::exchange(lastState_, state) != state || (state & Flag::kReady) == 0)
      reportAt_ = Clock::now() + kWaitBeforeReport;
    if ((state & Flag::kAtGate) != 0 || Clock::now() < reportAt_) return;
    reportAt_ = Clock::time_point::max();
    log::alert(
        text("rank {}: its stream is still in a failed call, and may be waiting for a peer's kernel that uses its "
             "windows; if a peer's GPU hangs, kill that rank's process",
             worldRank_));
  }

  // A stream sets AccessesPeers before its kernels read the failed word. So a peer without that bit will never touch
  // this rank's buffers again, and a peer with it may do so until its stream moves on, however slow it is.
  void awaitPeersKernels() {
    for (; peersChecked_ < std::ssize(flags_.ranks); ++peersChecked_) {
      const int peer = peersChecked_;
      const Flag& position = flags_.ranks[peer].position;
      const std::uint32_t state = stateOf(position);
      if (peer == resources_.rank || (state & Flag::kAccessesPeers) == 0) continue;
      bool reported = false;
      for (Waiter waiter(bell_, true); stateOf(position) == state && !hasEnded(peer); waiter.pause(1ms)) {
        noteDeadPeers();
        if (waiter.waited() < kWaitBeforeReport || std::exchange(reported, true)) continue;
        log::alert(
            text("rank {}: its stream waits for a kernel of rank {}, which may still write to the output of a "
                 "failed call; if that rank's process is stopped, continue or kill it",
                 worldRank_, peer));
      }
    }
  }

  // Gives false if the context breaks meanwhile.
  template <class Condition>
  bool awaitDriver(Condition condition) {
    filler_->watchContext(true);
    Duration waited{};
    for (Waiter waiter(bell_, true); !condition();) {
      if (filler_->contextIsBroken()) return false;
      const Clock::time_point before = Clock::now();
      waiter.pause(200us);
      // Time for which this process was stopped is not time that the driver took.
      const Duration earlier = std::exchange(waited, waited + std::min<Duration>(Clock::now() - before, 100ms));
      if (timeout_ != Duration::zero() && waited > timeout_) endProcess();
      if (earlier < kWaitBeforeReport && waited >= kWaitBeforeReport) {
        log::alert(text("rank {}: its stream waits until the GPU's driver can poison the outputs of the failed calls",
                        worldRank_));
      }
    }
    return true;
  }

  // It skips the exit handlers, which would block in the driver too.
  [[noreturn]] void endProcess() const {
    log::alert(
        text("rank {}: the GPU's driver has not poisoned the outputs of the failed calls within {} s "
             "(TUTTI_POISON_TIMEOUT), most likely because a thread is blocked in cudaFree or cudaMemcpy. The "
             "process ends, since its stream would go on with wrong data",
             worldRank_, Seconds(timeout_).count()));
    std::_Exit(EXIT_FAILURE);
  }

  int worldRank_;
  bool poisonsInStream_;
  Duration timeout_;
  Flags flags_;
  RankFlags& own_;
  std::shared_ptr<InFlightTracker> inFlightTracker_;
  const SharedMemory* file_;  // The ProcessResources keep it open.
  Filler::Resources resources_;
  std::bitset<kMaxGpuRanks> inProcess_;
  std::map<int, Clock::time_point> seenDead_;
  std::uint32_t lastState_ = 0;
  Clock::time_point reportAt_;
  int peersChecked_ = 0;
  Doorbell bell_{};
  std::optional<Filler> filler_;
};

Poisoner::Poisoner(const RankContext& context) : context_(context), gates_(std::make_shared<Gates>(context)) {}

Poisoner::~Poisoner() {
  if (!context_.member.health.failed()) {
    // The streams have drained, so only a graph that is replayed after its communicator's end could come to a gate.
    for (Flag* position : context_.ownFlags().positions()) position->overrides |= Flag::kAbandoned;
  }
  try {
    if (context_.member.health.failed() && !context_.inFlightTracker->isEmpty()) start();
  } catch (const std::exception&) {  // With no thread the gates stay closed.
  }
  if (!thread_.joinable()) return;
  thread_.request_stop();
  gates_->wake();
  if (!context_.inFlightTracker->isEmpty()) thread_.detach();
}

void Poisoner::start() {
  const std::lock_guard lock(mutex_);
  if (thread_.joinable()) return;
  closeGates();
  releaseWaits();
  thread_ = startThread("tutti-poisoner", [gates = gates_](const std::stop_token& stop) { gates->run(stop); });
}

void Poisoner::awaitStreams() const noexcept {
  Doorbell unused{};
  for (Waiter waiter(unused, true);
       !context_.inFlightTracker->allPassed() && waiter.waited() < timeouts::kPoisonedStreams;)
    waiter.pause(100us);
}

// Releasing one rank's waits can let its peers run on too, so every rank's gate closes first. A stream that stands at
// its gate just then may or may not have seen Healthy. But until the failed word is set no wait has been released, so
// its results are right, and the gate is opened for it. Any stream that comes to a gate later is sure to stop there.
void Poisoner::closeGates() const {
  const std::atomic_ref failed(*context_.flags.failed);
  for (RankFlags& theirs : context_.flags.ranks) {
    theirs.position.overrides &= ~Flag::kHealthy;
    const std::uint32_t state = stateOf(theirs.position);
    if ((state & Flag::kAtGate) != 0 && failed == 0) openGate(theirs.position, state, Flag::kPassed);
  }
  failed = 1;
}

// Peers' waits are released too, since a rank may have to wait for the stream of a peer whose process is stopped.
void Poisoner::releaseWaits() const {
  for (SignalCount& count : context_.flags.signalsTo(context_.rank)) count.pending |= CallCounts::kReleased;
  for (int rank = 0; rank < context_.ranks(); ++rank) {
    RankFlags& theirs = context_.flags.ranks[rank];
    theirs.sawFailure = true;
    theirs.releaseProxyIfFailed();
    theirs.collective.release();
    theirs.made.release();
    for (auto& pair : theirs.transfers) {
      for (Flag& flag : pair) flag.release();
    }
  }
}

}  // namespace tutti::gpu
