#include "gpu/proxy/proxy.h"

#include <algorithm>

#include "base/expired.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kRoundsPerTurn = 8;
constexpr std::uint32_t kTicketMask = ~std::uint32_t{0} >> Flag::kNoteShift;

// A stream cannot wake a thread, so the thread looks again after a small fraction of the time that it has waited.
Duration pollingNap(const Waiter& waiter) { return std::clamp<Duration>(waiter.waited() / 64, 50us, 1ms); }

}  // namespace

void addMove(Order& order, const Move& move, std::size_t bytes, DataType type, ReduceOp op) {
  if (bytes == 0 || move.destinationCount == 0) return;
  order.moves.at(order.counts.moves++) = {bytes,
                                          order.counts.addresses,
                                          static_cast<std::uint8_t>(move.sourceCount),
                                          static_cast<std::uint8_t>(move.destinationCount),
                                          type,
                                          op};
  for (const std::byte* source : std::span(move.sources, move.sourceCount)) {
    order.addresses.at(order.counts.addresses++) = const_cast<std::byte*>(source);
  }
  for (std::byte* destination : std::span(move.destinations, move.destinationCount)) {
    order.addresses.at(order.counts.addresses++) = destination;
  }
  if (op != ReduceOp::PreMulSum) return;
  order.counts.factors = move.sourceCount;
  std::copy_n(move.factors, move.sourceCount, order.factors.begin());
}

Gatekeeper::Gatekeeper(Station& station)
    : station_(station),
      thread_(startThread("tutti-pacer", [this](const std::stop_token& stop) { serveGate(stop); })) {}

Gatekeeper::~Gatekeeper() {
  thread_.request_stop();
  station_.doorbells[station_.rank].ring();
}

void Gatekeeper::prepare(const Script& script) {
  blocks_ = station_.blocksFor(script.largestBytes, 1);
  for (const Call& call : script.calls) {
    if (call.factor.address != nullptr) station_.publishFactor(call);
  }
}

std::vector<Call> Gatekeeper::callsNow(const Script& script) const {
  std::vector<Call> calls = script.calls;
  for (Call& call : calls) {
    if (call.factor.address != nullptr) call.factor.bits = station_.signals.factors[station_.rank];
  }
  return calls;
}

void Gatekeeper::begin(Script script) {
  const auto kept = std::make_shared<Script>(std::move(script));
  roundsLeft_ = kept->rounds;
  if (station_.capture != 0) driver().keepWithGraph(station_.stream, kept);
  {
    const std::lock_guard lock(mutex_);
    dropExpired(tickets_, ticketsKept_, [](const Ticket& old) { return old.script.expired(); });
    const Ticket ticket{station_.capture == 0 ? kept : nullptr, kept};
    do {
      ticket_ = (ticket_ + 1) & kTicketMask;
    } while (!tickets_.emplace(ticket_, ticket).second);
  }
  station_.doorbells[station_.rank].ring();
  prepare(*kept);
  holdAtGate();
}

void Gatekeeper::beginByHand(Script script) {
  act_.reset();
  kernelRuns_ = false;
  byHand_ = std::move(script);
  prepare(byHand_);
  driver().record(station_.stream, station_.site->events(station_.rank).ready, false);
}

Progress Gatekeeper::advanceByHand(Duration stalled) {
  const Event& reached = station_.site->events(station_.rank).ready;
  const bool moved = act_ && act_->advanceOnHost(stalled);
  const Progress waiting = moved ? Progress::Moved : Progress::Blocked;
  if ((!act_ || kernelRuns_) && !driver().finished(reached)) return waiting;
  // A kernel does nothing once the communicator has failed.
  station_.health.check();
  if (!act_) {
    byHand_.calls = callsNow(byHand_);
    act_ = byHand_.start(byHand_.calls);
  }
  const bool completes = std::exchange(kernelRuns_, false);
  if (completes) act_->completeTaken();
  if (act_->finished()) {
    endByHand();
    return Progress::Done;
  }
  station_.ownSignals().order.counts = {};
  kernelRuns_ = act_->takeWhatIsReady();
  if (!kernelRuns_) return completes ? Progress::Moved : waiting;
  station_.launchOrdered(blocks_);
  driver().record(station_.stream, reached, false);
  return Progress::Moved;
}

// A script may keep the program's buffers registered.
void Gatekeeper::endByHand() noexcept {
  act_.reset();
  byHand_ = {};
}

void Gatekeeper::holdAtGate() {
  Flag& gate = station_.ownSignals().gate;
  station_.say(gate, ticket_ << Flag::kNoteShift | Flag::kReady);
  station_.await(gate, Flag::kDone);
}

bool Gatekeeper::enqueueSome() {
  for (std::size_t turn = 0; turn < kRoundsPerTurn && roundsLeft_ > 0; ++turn, --roundsLeft_) {
    station_.launchOrdered(blocks_);
    holdAtGate();
  }
  station_.flush();
  return roundsLeft_ == 0;
}

std::shared_ptr<const Script> Gatekeeper::redeem(std::uint32_t ticket) {
  const std::lock_guard lock(mutex_);
  Ticket& found = tickets_.at(ticket);
  std::shared_ptr<const Script> script = found.script.lock();
  if (!script) fail(Status::InternalError, "a graph ran after it was destroyed");
  if (found.eager) tickets_.erase(ticket);
  return script;
}

bool Gatekeeper::expectsWork() {
  const std::lock_guard lock(mutex_);
  while (!tickets_.empty() && tickets_.begin()->second.script.expired()) tickets_.erase(tickets_.begin());
  return !tickets_.empty();
}

void Gatekeeper::perform(const Script& script, const std::stop_token& stop) {
  RankSignals& signals = station_.ownSignals();
  const std::vector<Call> calls = callsNow(script);
  const std::unique_ptr<Act> act = script.start(calls);
  const auto waitUntil = [&](auto condition) {
    for (Waiter waiter(station_.doorbells, station_.rank, station_.crowding);;) {
      if (stop.stop_requested() || station_.health.failed()) return false;
      if (condition()) return true;
      act->advanceOnHost(waiter.waited()) ? waiter.reset() : waiter.pause(pollingNap(waiter));
    }
  };
  for (std::size_t round = 0; round < script.rounds; ++round) {
    signals.order.counts = {};
    if (!act->finished() && !waitUntil([&] { return act->takeWhatIsReady(); })) return;
    signals.gate.setDone();
    if (!waitUntil([&] { return signals.gate.isReady(); })) return;
    act->completeTaken();
  }
  if (waitUntil([&] { return act->finished(); })) signals.gate.setDone();
}

void Gatekeeper::serveGate(const std::stop_token& stop) {
  const Flag& gate = station_.ownSignals().gate;
  Waiter waiter(station_.doorbells, station_.rank, station_.crowding);
  try {
    while (!stop.stop_requested() && !station_.health.failed()) {
      if (gate.isReady()) {
        perform(*redeem(gate.state >> Flag::kNoteShift), stop);
        waiter.reset();
      } else if (expectsWork()) {
        waiter.pause(pollingNap(waiter));
      } else {
        waiter.pause();
        if (expectsWork()) waiter.reset();
      }
    }
  } catch (...) {
    station_.helperFault.report(currentError());
  }
}

}  // namespace tutti::gpu
