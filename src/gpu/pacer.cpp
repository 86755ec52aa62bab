#include "gpu/pacer.h"

#include <algorithm>

#include "base/expired.h"

namespace tutti::gpu {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t kRoundsPerTurn = 8;
constexpr std::uint32_t kTicketMask = ~std::uint32_t{0} >> Flag::kNoteShift;

// A stream cannot wake a thread, so the thread looks again after a small fraction of the time that it has waited.
Duration pollingNap(const Waiter& waiter) { return std::clamp<Duration>(waiter.waited() / 64, 50us, 1ms); }

// The end of the copies that one round takes from a chain.
std::size_t turnEnd(const std::vector<ServedCopy>& chain, std::size_t first, std::size_t most) {
  std::size_t end = first + 1;
  while (end < chain.size() && end - first < most && !chain[end - 1].closes) ++end;
  return end;
}

}  // namespace

// One run of a plan, from when the stream has reached it.
class Pacer::Performance {
 public:
  Performance(Pacer& pacer, const Plan& plan)
      : pacer_(pacer),
        plan_(plan),
        signals_(pacer.station_.ownSignals()),
        calls_(plan.job.calls),
        done_(plan.job.chains.size()),
        taken_(plan.job.chains.size()) {
    for (Call& call : calls_) {
      if (call.factor.address != nullptr) call.factor.bits = pacer.station_.signals.factors[pacer.station_.rank];
    }
    pacer_.agenda_.load(calls_);
  }

  // Call whenever the stream is idle.
  Progress stepByHand() {
    completeTaken();
    if (finished()) return Progress::Done;
    signals_.order.counts = {};
    if (!takeWhatIsReady()) return Progress::Blocked;
    pacer_.station_.launchOrdered(pacer_.blocks_);
    return Progress::Moved;
  }

  void run(const std::stop_token& stop) {
    for (std::size_t round = 0; round < plan_.rounds; ++round) {
      signals_.order.counts = {};
      if (!finished() && !waitUntil(stop, [&] { return takeWhatIsReady(); })) return;
      signals_.gate.setDone();
      if (!waitUntil(stop, [&] { return signals_.gate.isReady(); })) return;
      completeTaken();
    }
    signals_.gate.setDone();
  }

 private:
  template <class Condition>
  bool waitUntil(const std::stop_token& stop, Condition condition) {
    const Station& station = pacer_.station_;
    for (Waiter waiter(station.doorbells[station.rank], station.layout.crowded());; waiter.pause(pollingNap(waiter))) {
      if (stop.stop_requested() || station.health.failed()) return false;
      if (condition()) return true;
    }
  }

  bool finished() const {
    for (std::size_t chain = 0; chain < done_.size(); ++chain) {
      if (done_[chain] < plan_.job.chains[chain].size()) return false;
    }
    return pacer_.agenda_.runs().empty();
  }

  bool takeWhatIsReady() {
    for (Run& run : pacer_.agenda_.runs()) {
      if (!pacer_.links_.ready(run)) continue;
      running_.push_back(&run);
      run.forEachStep([&](const Step& step) {
        const Shape& shape = run.call->shape;
        addMove(pacer_.links_.open(run, step), step.bytes, shape.type, step.reduces ? shape.op : ReduceOp::Copy);
      });
    }
    for (std::size_t index = 0; index < done_.size(); ++index) {
      const std::vector<ServedCopy>& chain = plan_.job.chains[index];
      const std::size_t first = done_[index];
      if (first == chain.size() || (chain[first].opens && !chain[first].flag->isReady())) continue;
      taken_[index] = turnEnd(chain, first, plan_.copiesPerTurn);
      for (std::size_t at = first; at < taken_[index]; ++at) {
        const Copy& copy = chain[at].copy;
        addMove({&copy.from, &copy.to, nullptr, 1, 1}, copy.bytes, DataType::Uint8, ReduceOp::Copy);
      }
    }
    return !running_.empty() || taken_ != done_;
  }

  void addMove(const Move& move, std::size_t bytes, DataType type, ReduceOp op) {
    if (bytes == 0 || move.destinationCount == 0) return;
    Order& order = signals_.order;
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

  void completeTaken() {
    for (Run* run : running_) {
      run->forEachStep([&](const Step& step) { pacer_.links_.close(*run, step); });
      run->pipeline.next();
    }
    running_.clear();
    pacer_.agenda_.renew();
    for (std::size_t index = 0; index < done_.size(); ++index) {
      if (taken_[index] == done_[index]) continue;
      done_[index] = taken_[index];
      const ServedCopy& last = plan_.job.chains[index][done_[index] - 1];
      if (last.closes) last.flag->setDone();
    }
  }

  Pacer& pacer_;
  const Plan& plan_;
  RankSignals& signals_;
  std::vector<Call> calls_;
  std::vector<Run*> running_;
  std::vector<std::size_t> done_;
  std::vector<std::size_t> taken_;
};

Pacer::Pacer(Station& station, const LinkControl& control, const Fabric& fabric)
    : station_(station),
      fabric_(fabric),
      links_(station, control, fabric, false),
      agenda_(station.rank, fabric),
      attached_(fabric.ranks),
      thread_(startThread("tutti-pacer", [this](const std::stop_token& stop) { serveGate(stop); })) {}

Pacer::~Pacer() {
  thread_.request_stop();
  station_.doorbells[station_.rank].ring();
}

void Pacer::attach(int rank, std::byte* arena) {
  if (!attached_[rank]) links_.attach(rank, arena);
  attached_[rank] = true;
}

// In the worst case each round has only one thing to do.
Pacer::Plan Pacer::planFor(PacedJob job) const {
  const std::size_t movesForChains = Order::kMostMoves - 2 * fabric_.ranks;
  Plan plan{.job = std::move(job), .rounds = 0, .copiesPerTurn = 0, .largestBytes = 0};
  plan.copiesPerTurn = movesForChains / std::max<std::size_t>(1, plan.job.chains.size());
  for (const Call& call : plan.job.calls) {
    const Schedule schedule = scheduleFor(call.shape, station_.rank, fabric_);
    plan.rounds += schedule.stageCount * schedule.passes;
    plan.largestBytes = std::max(plan.largestBytes, schedule.chunkBytes);
  }
  for (const std::vector<ServedCopy>& chain : plan.job.chains) {
    for (std::size_t at = 0; at < chain.size(); at = turnEnd(chain, at, plan.copiesPerTurn)) ++plan.rounds;
    for (const ServedCopy& served : chain) plan.largestBytes = std::max(plan.largestBytes, served.copy.bytes);
  }
  return plan;
}

void Pacer::begin(PacedJob job) {
  const auto plan = std::make_shared<Plan>(planFor(std::move(job)));
  roundsLeft_ = plan->rounds;
  blocks_ = station_.blocksFor(plan->largestBytes, 1);
  if (station_.capture != 0) driver().keepWithGraph(station_.stream, plan);
  {
    const std::lock_guard lock(mutex_);
    dropExpired(tickets_, ticketsKept_, [](const Ticket& old) { return old.plan.expired(); });
    const Ticket ticket{station_.capture == 0 ? plan : nullptr, plan};
    do {
      ticket_ = (ticket_ + 1) & kTicketMask;
    } while (!tickets_.emplace(ticket_, ticket).second);
  }
  station_.doorbells[station_.rank].ring();
  for (const Call& call : plan->job.calls) {
    if (call.factor.address != nullptr) station_.publishFactor(call);
  }
  holdAtGate();
}

void Pacer::beginByHand(PacedJob job) {
  performance_.reset();
  byHand_ = planFor(std::move(job));
  blocks_ = station_.blocksFor(byHand_.largestBytes, 1);
  for (const Call& call : byHand_.job.calls) {
    if (call.factor.address != nullptr) station_.publishFactor(call);
  }
  driver().record(station_.stream, station_.site->events(station_.rank).ready, false);
}

Progress Pacer::advanceByHand() {
  const Event& reached = station_.site->events(station_.rank).ready;
  if (!driver().finished(reached)) return Progress::Blocked;
  // A kernel does nothing once the communicator has failed.
  station_.health.check();
  if (!performance_) performance_ = std::make_unique<Performance>(*this, byHand_);
  const Progress progress = performance_->stepByHand();
  if (progress == Progress::Moved) driver().record(station_.stream, reached, false);
  return progress;
}

void Pacer::holdAtGate() {
  Flag& gate = station_.ownSignals().gate;
  station_.say(gate, ticket_ << Flag::kNoteShift | Flag::kReady);
  station_.await(gate, Flag::kDone);
}

bool Pacer::enqueueSome() {
  for (std::size_t turn = 0; turn < kRoundsPerTurn && roundsLeft_ > 0; ++turn, --roundsLeft_) {
    station_.launchOrdered(blocks_);
    holdAtGate();
  }
  station_.flush();
  return roundsLeft_ == 0;
}

std::shared_ptr<const Pacer::Plan> Pacer::redeem(std::uint32_t ticket) {
  const std::lock_guard lock(mutex_);
  Ticket& found = tickets_.at(ticket);
  std::shared_ptr<const Plan> plan = found.plan.lock();
  if (!plan) fail(Status::InternalError, "a graph ran after it was destroyed");
  if (found.eager) tickets_.erase(ticket);
  return plan;
}

bool Pacer::expectsWork() {
  const std::lock_guard lock(mutex_);
  while (!tickets_.empty() && tickets_.begin()->second.plan.expired()) tickets_.erase(tickets_.begin());
  return !tickets_.empty();
}

void Pacer::serveGate(const std::stop_token& stop) {
  const Flag& gate = station_.ownSignals().gate;
  Waiter waiter(station_.doorbells[station_.rank], station_.layout.crowded());
  try {
    while (!stop.stop_requested() && !station_.health.failed()) {
      if (gate.isReady()) {
        Performance(*this, *redeem(gate.state >> Flag::kNoteShift)).run(stop);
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
