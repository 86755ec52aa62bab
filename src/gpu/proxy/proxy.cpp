#include "gpu/proxy/proxy.h"

#include <algorithm>

#include "base/expired.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kRoundsPerTurn = 8;
constexpr std::uint32_t kOpIdMask = ~std::uint32_t{0} >> Flag::kTagShift;

// A stream cannot wake a thread, so the thread looks again after a small fraction of the time that it has waited.
Duration pollingNap(const Waiter& waiter) { return std::clamp<Duration>(waiter.waited() / 64, 50us, 1ms); }

}  // namespace

void addMove(WorkDescriptor& descriptor, const Move& move, std::size_t bytes, DataType type, ReduceOp op) {
  if (bytes == 0 || move.destinationCount == 0) return;
  descriptor.moves.at(descriptor.counts.moves++) = {bytes,
                                                    descriptor.counts.addresses,
                                                    static_cast<std::uint8_t>(move.sourceCount),
                                                    static_cast<std::uint8_t>(move.destinationCount),
                                                    type,
                                                    op};
  for (const std::byte* source : std::span(move.sources, move.sourceCount)) {
    descriptor.addresses.at(descriptor.counts.addresses++) = const_cast<std::byte*>(source);
  }
  for (std::byte* destination : std::span(move.destinations, move.destinationCount)) {
    descriptor.addresses.at(descriptor.counts.addresses++) = destination;
  }
  if (op != ReduceOp::PreMulSum) return;
  descriptor.counts.factors = move.sourceCount;
  std::copy_n(move.factors, move.sourceCount, descriptor.factors.begin());
}

Proxy::Proxy(RankContext& context)
    : context_(context), thread_(startThread("tutti-proxy", [this](const std::stop_token& stop) { run(stop); })) {}

Proxy::~Proxy() {
  thread_.request_stop();
  context_.doorbells[context_.rank].notify();
}

void Proxy::prepare(const ProxyOp& op) {
  blocks_ = context_.blocksFor(op.largestBytes, 1);
  for (const Call& call : op.calls) {
    if (call.factor.address != nullptr) context_.publishFactor(call);
  }
}

std::vector<Call> Proxy::callsNow(const ProxyOp& op) const {
  std::vector<Call> calls = op.calls;
  for (Call& call : calls) {
    if (call.factor.address != nullptr) call.factor.bits = context_.flags.factors[context_.rank];
  }
  return calls;
}

void Proxy::begin(ProxyOp op) {
  const auto kept = std::make_shared<ProxyOp>(std::move(op));
  roundsLeft_ = kept->rounds;
  if (context_.capture != 0) driver().keepWithGraph(context_.stream, kept);
  {
    const std::lock_guard lock(mutex_);
    dropExpired(pending_, pendingKept_, [](const PendingOp& old) { return old.op.expired(); });
    const PendingOp entry{context_.capture == 0 ? kept : nullptr, kept};
    do {
      opId_ = (opId_ + 1) & kOpIdMask;
    } while (!pending_.emplace(opId_, entry).second);
  }
  context_.doorbells[context_.rank].notify();
  prepare(*kept);
  holdAtGate();
}

void Proxy::beginByHand(ProxyOp op) {
  state_.reset();
  kernelRuns_ = false;
  byHand_ = std::move(op);
  prepare(byHand_);
  driver().record(context_.stream, context_.processResources->events(context_.rank).ready, false);
}

Progress Proxy::advanceByHand(Duration stalled) {
  const Event& reached = context_.processResources->events(context_.rank).ready;
  const bool moved = state_ && state_->advanceOnHost(stalled);
  const Progress waiting = moved ? Progress::Moved : Progress::Blocked;
  if ((!state_ || kernelRuns_) && !driver().finished(reached)) return waiting;
  // A kernel does nothing once the communicator has failed.
  context_.health.check();
  if (!state_) {
    byHand_.calls = callsNow(byHand_);
    state_ = byHand_.start(byHand_.calls);
  }
  const bool completes = std::exchange(kernelRuns_, false);
  if (completes) state_->completeTaken();
  if (state_->finished()) {
    endByHand();
    return Progress::Done;
  }
  context_.ownFlags().descriptor.counts = {};
  kernelRuns_ = state_->takeWhatIsReady();
  if (!kernelRuns_) return completes ? Progress::Moved : waiting;
  context_.launchDescribed(blocks_);
  driver().record(context_.stream, reached, false);
  return Progress::Moved;
}

// An op may keep the program's buffers registered.
void Proxy::endByHand() noexcept {
  state_.reset();
  byHand_ = {};
}

void Proxy::holdAtGate() {
  Flag& gate = context_.ownFlags().gate;
  context_.write(gate, opId_ << Flag::kTagShift | Flag::kReady);
  context_.await(gate, Flag::kDone);
}

bool Proxy::enqueueSome() {
  for (std::size_t turn = 0; turn < kRoundsPerTurn && roundsLeft_ > 0; ++turn, --roundsLeft_) {
    context_.launchDescribed(blocks_);
    holdAtGate();
  }
  context_.flush();
  return roundsLeft_ == 0;
}

std::shared_ptr<const ProxyOp> Proxy::takeOp(std::uint32_t id) {
  const std::lock_guard lock(mutex_);
  PendingOp& found = pending_.at(id);
  std::shared_ptr<const ProxyOp> op = found.op.lock();
  if (!op) fail(Status::InternalError, "a graph ran after it was destroyed");
  if (found.owned) pending_.erase(id);
  return op;
}

bool Proxy::expectsWork() {
  const std::lock_guard lock(mutex_);
  while (!pending_.empty() && pending_.begin()->second.op.expired()) pending_.erase(pending_.begin());
  return !pending_.empty();
}

void Proxy::runOp(const ProxyOp& op, const std::stop_token& stop) {
  RankFlags& flags = context_.ownFlags();
  const std::vector<Call> calls = callsNow(op);
  const std::unique_ptr<ProxyOpState> state = op.start(calls);
  const auto waitUntil = [&](auto condition) {
    for (Waiter waiter(context_.doorbells, context_.rank, context_.crowding);;) {
      if (stop.stop_requested() || context_.health.failed()) return false;
      if (condition()) return true;
      state->advanceOnHost(waiter.waited()) ? waiter.reset() : waiter.pause(pollingNap(waiter));
    }
  };
  for (std::size_t round = 0; round < op.rounds; ++round) {
    flags.descriptor.counts = {};
    if (!state->finished() && !waitUntil([&] { return state->takeWhatIsReady(); })) return;
    flags.gate.setDone();
    if (!waitUntil([&] { return flags.gate.isReady(); })) return;
    state->completeTaken();
  }
  if (waitUntil([&] { return state->finished(); })) flags.gate.setDone();
}

void Proxy::run(const std::stop_token& stop) {
  const Flag& gate = context_.ownFlags().gate;
  Waiter waiter(context_.doorbells, context_.rank, context_.crowding);
  try {
    while (!stop.stop_requested() && !context_.health.failed()) {
      if (gate.isReady()) {
        runOp(*takeOp(gate.state >> Flag::kTagShift), stop);
        waiter.reset();
      } else if (expectsWork()) {
        waiter.pause(pollingNap(waiter));
      } else {
        waiter.pause();
        if (expectsWork()) waiter.reset();
      }
    }
  } catch (...) {
    context_.helperFault.report(currentError());
  }
}

}  // namespace tutti::gpu
