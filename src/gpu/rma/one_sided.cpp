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
  // The rest of the group has a in-flight tracker entry and a gate of its own.
  context_.endGroup();
  const bool chained = context_.capture != 0 && context_.ranksInContext() > 1;
  if (chained) context_.processResources->followChain(context_.stream, context_.capture, HostWaitPolicy::thisThread());
  waits ? wait(call) : put(call);
  if (chained)
    context_.processResources->extendChain(context_.rank, context_.stream, context_.capture,
                                           HostWaitPolicy::thisThread());
  return true;
}

// A stream that waits for a rank of its own process can hold that rank up (see HostWaitPolicy), so the signals are
// given a little time to be issued first.
bool OneSided::mayWait(int peer, std::uint64_t signals, Duration stalled) {
  if (peer == context_.rank || !context_.layout.sameProcess(peer, context_.rank)) return true;
  if (context_.capture != 0) return stalled > Duration::zero();
  if (context_.ownFlags().inbox.issued[peer] >= expected_[peer] + signals) {
    hostWait_ = kLongestPatience;
  } else if (context_.signals.ranks[peer].thread == HostWaitPolicy::thisThread()) {
    if (stalled == Duration::zero()) return false;
  } else {
    if (stalled < hostWait_) return false;
    hostWait_ = std::max<Duration>(hostWait_ / 8, std::chrono::milliseconds(1));
  }
  expected_[peer] += signals;
  return true;
}

void OneSided::put(const Call& call) {
  const Copy copy{call.input, call.output, call.input != call.output ? call.shape.bytes : 0};
  context_.launchCopies({&copy, 1});
  Inbox& inbox = context_.signals.ranks[call.shape.peer].inbox;
  driver().launchHostFunction(context_.stream, raiseCount, &inbox.pending[context_.rank]);
  // Nobody knows how often a graph will run.
  context_.capture != 0 ? inbox.issued[context_.rank] |= Arrivals::kLifted : ++inbox.issued[context_.rank];
  context_.doorbells[call.shape.peer].notify();
}

void OneSided::wait(const Call& call) {
  Inbox& inbox = context_.ownFlags().inbox;
  context_.say(inbox.wanted, call.shape.bytes);
  context_.say(inbox.awaited, call.shape.peer + 1);
  context_.awaitCount(inbox.pending[call.shape.peer], call.shape.bytes);
  context_.endGroup();
  driver().launchHostFunction(context_.stream, takeSignals, &inbox);
}

void OneSided::amend(StreamPosition& position) {
  Inbox& inbox = context_.ownFlags().inbox;
  const std::uint64_t passed = inbox.waitsPassed;
  const bool moved = std::exchange(waitsSeen_, passed) != passed;
  const int sender = static_cast<int>(inbox.awaited.state) - 1;
  // A kernel that has waited long says so, and takes that back itself: it may not get to run between two looks.
  if (const std::uint32_t awaited = inbox.kernelAwaits; awaited != 0 && position.waitsIn == 0) {
    position.waitsIn = kInKernel;
    position.moved = false;
    position.signaller =
        awaited <= static_cast<std::uint32_t>(context_.worldRanks) ? static_cast<int>(awaited) - 1 : -1;
  } else if (sender >= 0 && inbox.pending[sender] < inbox.wanted.state) {
    position.waitsIn = kInSignal;
    position.moved = moved;
    position.signaller = sender;
  }
}

DevCommFlags OneSided::devCommFlags() const {
  return {context_.processResources, context_.failedWord(), context_.onDevice(&context_.ownFlags().inbox.kernelAwaits)};
}

}  // namespace tutti::gpu
