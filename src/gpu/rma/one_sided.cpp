#include "gpu/rma/one_sided.h"

#include "gpu/stream/host_wait_policy.h"

namespace tutti::gpu {
namespace {

void raiseCount(void* count) { ++*static_cast<std::atomic<std::uint64_t>*>(count); }

void takeSignals(void* address) {
  Inbox& inbox = *static_cast<Inbox*>(address);
  const std::uint32_t sender = inbox.awaited.state.exchange(0) - 1;
  inbox.pending[sender % kMaxGpuRanks] -= inbox.wanted.state;
  ++inbox.waitsPassed;
}

}  // namespace

bool OneSided::tryEnqueue(const Call& call, Duration stalled) {
  const bool waits = call.shape.collective == Collective::WaitSignal;
  if (waits && !mayWait(call.shape.peer, call.shape.bytes, stalled)) return false;
  // The rest of the group has a journal entry and a gate of its own.
  station_.endGroup();
  const bool chained = station_.capture != 0 && station_.ranksInContext() > 1;
  if (chained) station_.site->followChain(station_.stream, station_.capture, Patience::thisThread());
  waits ? wait(call) : put(call);
  if (chained) station_.site->extendChain(station_.rank, station_.stream, station_.capture, Patience::thisThread());
  return true;
}

// A stream that waits for a rank of its own process can hold that rank up (see Patience), so the signals are given
// a little time to be issued first.
bool OneSided::mayWait(int peer, std::uint64_t signals, Duration stalled) {
  if (peer == station_.rank || !station_.layout.sameProcess(peer, station_.rank)) return true;
  if (station_.capture != 0) return stalled > Duration::zero();
  if (station_.ownSignals().inbox.issued[peer] >= expected_[peer] + signals) {
    patience_ = kLongestPatience;
  } else if (station_.signals.ranks[peer].thread == Patience::thisThread()) {
    if (stalled == Duration::zero()) return false;
  } else {
    if (stalled < patience_) return false;
    patience_ = std::max<Duration>(patience_ / 8, std::chrono::milliseconds(1));
  }
  expected_[peer] += signals;
  return true;
}

void OneSided::put(const Call& call) {
  const Copy copy{call.input, call.output, call.input != call.output ? call.shape.bytes : 0};
  station_.launchCopies({&copy, 1});
  Inbox& inbox = station_.signals.ranks[call.shape.peer].inbox;
  driver().callOnStream(station_.stream, raiseCount, &inbox.pending[station_.rank]);
  // Nobody knows how often a graph will run.
  station_.capture != 0 ? inbox.issued[station_.rank] |= Arrivals::kLifted : ++inbox.issued[station_.rank];
  station_.doorbells[call.shape.peer].ring();
}

void OneSided::wait(const Call& call) {
  Inbox& inbox = station_.ownSignals().inbox;
  station_.say(inbox.wanted, call.shape.bytes);
  station_.say(inbox.awaited, call.shape.peer + 1);
  station_.awaitCount(inbox.pending[call.shape.peer], call.shape.bytes);
  station_.endGroup();
  driver().callOnStream(station_.stream, takeSignals, &inbox);
}

void OneSided::amend(StreamPosition& position) {
  Inbox& inbox = station_.ownSignals().inbox;
  const std::uint64_t passed = inbox.waitsPassed;
  const bool moved = std::exchange(waitsSeen_, passed) != passed;
  const int sender = static_cast<int>(inbox.awaited.state) - 1;
  // A kernel that has waited long says so, and takes that back itself: it may not get to run between two looks.
  if (const std::uint32_t awaited = inbox.kernelAwaits; awaited != 0 && position.waitsIn == 0) {
    position.waitsIn = kInKernel;
    position.moved = false;
    position.signaller =
        awaited <= static_cast<std::uint32_t>(station_.worldRanks) ? static_cast<int>(awaited) - 1 : -1;
  } else if (sender >= 0 && inbox.pending[sender] < inbox.wanted.state) {
    position.waitsIn = kInSignal;
    position.moved = moved;
    position.signaller = sender;
  }
}

KernelWords OneSided::kernelWords() const {
  return {station_.site, station_.failedWord(), station_.onDevice(&station_.ownSignals().inbox.kernelAwaits)};
}

}  // namespace tutti::gpu
