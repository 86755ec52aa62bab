#include "cluster/engine.h"

#include <algorithm>
#include <set>

#include "base/log.h"

namespace tutti::cluster {
namespace {

// Below this, enrolling a buffer is not worth it.
constexpr std::size_t kLeastDirectBytes = 256 * kKiB;

}  // namespace

Rings carveRings(Carver& carver, const Layout& layout, int rank) {
  const std::span<const int> hosts = layout.hostOfRank();
  return {carver, static_cast<int>(std::count(hosts.begin(), hosts.end(), hosts[rank]))};
}

Engine::Engine(const Membership& member, const Rings& rings, Liaison liaison)
    : ringBytes_(rings.bytesPerRank()),
      depot_(member, rings, std::move(liaison)),
      order_(member.layout.ranks()),
      dependencies_(member.rank, member.layout.ranks()) {}

std::size_t Engine::stagingBytes() const { return 2 * (depot_.cuts.mostLegs + 1) * depot_.cuts.passBytes; }

void Engine::stageThrough(std::span<std::byte> memory) {
  windows_ = memory;
  windowsEnrolment_ = depot_.routes.enrol(memory);
}

std::size_t Engine::windowBytes(std::span<const Call> calls) const {
  if (windows_.empty() || calls.size() == 1) return windows_.size();
  std::set<std::pair<int, Collective>> chains;
  for (const Call& call : calls) chains.emplace(call.shape.peer, call.shape.collective);
  return roundDown(windows_.size() / chains.size(), kFalseSharingBytes);
}

// Only transfers qualify, since the CPU folds or hands on what a collective carries.
Engine::Enrolments Engine::enrolBuffers(std::span<const Call> calls, bool ofReceivesToo) const {
  Enrolments enrolments(calls.size());
  for (std::size_t index = 0; index < calls.size(); ++index) {
    const Shape& shape = calls[index].shape;
    if (!shape.isTransfer() || shape.bytes < kLeastDirectBytes) continue;
    const bool sends = shape.collective == Collective::Send;
    const std::size_t lastMessageBytes = (shape.bytes - 1) % depot_.cuts.transferMessageBytes + 1;
    if ((!sends && !ofReceivesToo) || lastMessageBytes < kLeastUncopiedBytes) continue;
    const std::span buffer(sends ? calls[index].input : calls[index].output, shape.bytes);
    enrolments[index] = depot_.routes.enrolGpuBuffer(buffer, shape.peer);
    if (!enrolments[index] || !log::enabled(log::Topic::P2p)) continue;
    log::info(log::Topic::P2p,
              text("rank {} {} {} bytes with no staging", depot_.rank, sends ? "sends" : "receives", shape.bytes));
  }
  return enrolments;
}

std::size_t Engine::countStagings(std::span<const Call> calls, const Enrolments& enrolments) const {
  const std::size_t share = windowBytes(calls);
  std::size_t count = 0;
  for (std::size_t index = 0; index < calls.size(); ++index)
    count += enrolments[index] ? 0 : Passes(calls[index].shape, depot_, share).stagingCount();
  return count;
}

void Engine::load(std::span<const Call> calls, std::span<const std::shared_ptr<void>> enrolments) {
  calls_ = calls;
  enrolments_ = enrolments;
  order_.link(calls);
  dependencies_.find(calls);
  const std::size_t share = windowBytes(calls);
  if (chains_.size() < order_.heads().size()) chains_.resize(order_.heads().size());
  for (const int head : order_.heads()) {
    Chain& chain = chains_[underWay_.size()];
    chain.windows = windows_.subspan(underWay_.size() * share, share);
    underWay_.push_back(&chain);
    start(chain, calls[head]);
  }
}

void Engine::start(Chain& chain, const Call& call) {
  chain.call = &call;
  chain.started = dependencies_.mayStart(indexOf(call));
  if (!chain.started || call.shape.isOneSided()) return;
  if (!hostCalls_.empty()) fetchFactor(hostCalls_[indexOf(call)]);
  const bool isEnrolled = !enrolments_.empty() && enrolments_[indexOf(call)];
  chain.journey.start(call, depot_, isEnrolled ? std::span<std::byte>() : chain.windows);
}

Progress Engine::advance(Chain& chain) {
  if (!chain.started) start(chain, *chain.call);
  if (!chain.started) return Progress::Blocked;
  if (chain.call->shape.isOneSided()) return oneSided_->advance(*chain.call);
  const bool moved = chain.journey.advance();
  return chain.journey.done() ? Progress::Done : moved ? Progress::Moved : Progress::Blocked;
}

bool Engine::advance() {
  const bool posted = advanceJourneys();
  if (!depot_.routes.advance()) return posted;
  advanceJourneys();
  return true;
}

bool Engine::advanceApart(Journey& journey) {
  bool moved = journey.advance();
  moved |= depot_.routes.advance();
  moved |= journey.advance();
  if (journey.done()) noteDone(journey.call().shape);
  return moved;
}

void Engine::noteDone(const Shape& shape) const {
  if (shape.isTransfer() && !depot_.layout.sameHost(shape.peer, depot_.rank))
    depot_.routes.liaison().noteTransferDone(shape);
}

bool Engine::advanceJourneys() {
  bool moved = false;
  std::erase_if(underWay_, [&](Chain* chain) {
    while (true) {
      const Progress progress = advance(*chain);
      moved |= progress != Progress::Blocked;
      if (progress != Progress::Done) return false;
      noteDone(chain->call->shape);
      dependencies_.noteDone(indexOf(*chain->call));
      const int next = order_.after(indexOf(*chain->call));
      if (next == Chains::kEnd) return true;
      start(*chain, calls_[next]);
    }
  });
  return moved;
}

std::optional<Staging> Engine::takeStaging() {
  for (std::size_t tried = 0; tried < underWay_.size(); ++tried) {
    staging_ = &underWay_[++turn_ % underWay_.size()]->journey;
    if (const std::optional<Staging> staging = staging_->nextStaging()) return staging;
  }
  return std::nullopt;
}

void Engine::abandon() noexcept {
  depot_.routes.abandon();
  underWay_.clear();
}

}  // namespace tutti::cluster
