#include "gpu/failure/poisoner.h"

#include <algorithm>
#include <cstdlib>

#include "base/log.h"
#include "base/settings/settings.h"
#include "gpu/failure/filler.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPatienceAtTheEnd = 600ms;
// The driver stops the kernels of a process that has died, and gives no notice of when it has.
constexpr Duration kTimeToStopKernels = 250ms;
// A kernel of the program's that needs the whole GPU cannot start while the filler's stands by.
constexpr Duration kLongestStandBy = 10s;
constexpr Duration kWaitBeforeReport = 3s;
constexpr Duration kLongestNap = 10ms;

std::uint32_t stateOf(const Flag& position) { return position.state & ~Flag::kSeen; }

// Unless the stream has left `state` meanwhile.
void openGate(Flag& position, std::uint32_t state, std::uint32_t verdict) {
  const std::uint32_t opened = (state & ~(Flag::kReady | Flag::kAtGate)) | Flag::kDone | verdict;
  for (std::uint32_t now = position.state; (now & ~Flag::kSeen) == state;) {
    if (position.state.compare_exchange_weak(now, opened)) return;
  }
}

}  // namespace

// It owns all that it uses, since it may outlive the communicator.
class Spoiler::Gates {
 public:
  explicit Gates(const Station& station)
      : worldRank_(station.worldRank),
        poisonsInStream_(station.poisonsInStream),
        timeout_(Settings().duration("TUTTI_POISON_TIMEOUT")),
        signals_(station.signals),
        own_(station.ownSignals()),
        journal_(station.journal),
        file_(station.file),
        place_{station.site, station.rank, station.device(), &own_.fill, station.onDevice(&own_.fill), signals_.ones} {
    for (int rank = 0; rank < station.ranks(); ++rank) inProcess_[rank] = station.layout.sameProcess(rank, place_.rank);
  }

  // Ends once it has been asked to stop and no stream can come to a gate any more.
  void run(const std::stop_token& stop) {
    for (Waiter waiter(bell_, true); !stop.stop_requested() || !journal_->isEmpty();) {
      try {
        if (!filler_) filler_.emplace(place_);
        if (filler_->contextIsBroken()) break;
        if (passGates()) waiter.reset();
        filler_->watchContext(!journal_->allPassed());
        filler_->standBy(journal_->hasQueuedOutputs() && waiter.waited() < kLongestStandBy);
      } catch (const std::exception&) {  // Out of memory, say. The gates stay closed until the next round.
      }
      waiter.pause(std::clamp<Duration>(waiter.waited() / 16, 100us, kLongestNap));
    }
    own_.position.state &= ~Flag::kServing;  // Peers must not wait for the kernels of a broken context.
    filler_.reset();
  }

  void wake() { bell_.ring(); }

 private:
  // Gives whether any stream was let through.
  bool passGates() {
    if (own_.wireHasBuffers && !awaitDriver([&] { return !own_.wireHasBuffers; })) return false;
    bool moved = false;
    for (Flag* position : own_.positions()) {
      const std::uint32_t state = stateOf(*position);
      if ((state & Flag::kAtGate) == 0) continue;
      filler_->standBy(journal_->hasQueuedOutputs());
      awaitPeersKernels();
      // A kernel that began before the failure may have finished the call.
      if (stateOf(*position) != state) return true;
      for (const std::span<std::byte> output : journal_->outputsAt(state)) {
        filler_->ask(output);
        if (!awaitDriver([&] { return filler_->idle(); })) return false;
      }
      openGate(*position, state, poisonsInStream_ ? Flag::kReady | Flag::kPoison : Flag::kPassed);
      moved = true;
    }
    return moved;
  }

  // A serving stream says so before its kernels look for a failure. So a peer that is not serving now will never touch
  // this rank's buffers again, and one that is serving may do so until its stream moves on, however slow it is.
  void awaitPeersKernels() {
    for (; peersChecked_ < std::ssize(signals_.ranks); ++peersChecked_) {
      const int peer = peersChecked_;
      const Flag& position = signals_.ranks[peer].position;
      const std::uint32_t state = stateOf(position);
      if (peer == place_.rank || (state & Flag::kServing) == 0) continue;
      Clock::time_point lastAlive = Clock::now();
      bool reported = false;
      for (Waiter waiter(bell_, true); stateOf(position) == state; waiter.pause(1ms)) {
        if (inProcess_[peer] || file_->markedByAnother(peer)) lastAlive = Clock::now();
        if (Clock::now() - lastAlive > kTimeToStopKernels) break;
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

  // Exit handlers would block in the driver too.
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
  Signals signals_;
  RankSignals& own_;
  std::shared_ptr<Journal> journal_;
  const SharedMemory* file_;  // The site keeps it open.
  Filler::Place place_;
  std::bitset<kMaxGpuRanks> inProcess_;
  int peersChecked_ = 0;
  Doorbell bell_{};
  std::optional<Filler> filler_;
};

Spoiler::Spoiler(Station& station) : station_(station), gates_(std::make_shared<Gates>(station)) {}

Spoiler::~Spoiler() {
  if (!station_.health.failed()) {
    // The streams have drained, so only a graph that is replayed after its communicator's end could come to a gate.
    for (Flag* position : station_.ownSignals().positions()) position->overrides |= Flag::kAbandoned;
  }
  try {
    if (station_.health.failed() && !station_.journal->isEmpty()) start();
  } catch (const std::exception&) {  // With no thread the gates stay closed.
  }
  if (!thread_.joinable()) return;
  thread_.request_stop();
  gates_->wake();
  if (!station_.journal->isEmpty()) thread_.detach();
}

void Spoiler::start() {
  const std::lock_guard lock(mutex_);
  if (thread_.joinable()) return;
  closeGates();
  releaseWaits();
  thread_ = startThread("tutti-spoiler", [gates = gates_](const std::stop_token& stop) { gates->run(stop); });
}

void Spoiler::awaitStreams() const noexcept {
  Doorbell unused{};
  for (Waiter waiter(unused, true); !station_.journal->allPassed() && waiter.waited() < kPatienceAtTheEnd;)
    waiter.pause(100us);
}

// Freeing one rank's waits can free its peers' too, so every rank's gate closes first. Nothing shows whether a stream
// that stands at its gate just then has got through. But no wait has been released yet, so its results are right, and
// the gate can be opened for it. Any stream that comes to a gate later is sure to stop there.
void Spoiler::closeGates() const {
  const std::atomic_ref failed(*station_.signals.failed);
  for (RankSignals& theirs : station_.signals.ranks) {
    theirs.position.overrides &= ~Flag::kHealthy;
    const std::uint32_t state = stateOf(theirs.position);
    if ((state & Flag::kAtGate) != 0 && failed == 0) openGate(theirs.position, state, Flag::kPassed);
  }
  failed = 1;
}

// Peers' waits are released too, since a rank may have to wait for the stream of a peer whose process is stopped.
void Spoiler::releaseWaits() const {
  RankSignals& own = station_.ownSignals();
  own.sawFailure = true;
  own.releaseGateIfFailed();
  for (int rank = 0; rank < station_.ranks(); ++rank) {
    RankSignals& theirs = station_.signals.ranks[rank];
    if (rank != station_.rank) theirs.gate.release();
    theirs.collective.release();
    theirs.arrivals.lift();
    own.inbox.pending[rank] |= Arrivals::kLifted;
    for (auto& flags : theirs.transfers) {
      for (Flag& flag : flags) flag.release();
    }
  }
}

}  // namespace tutti::gpu
