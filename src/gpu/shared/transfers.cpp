#include "gpu/shared/transfers.h"

#include <algorithm>

namespace tutti::gpu {
namespace {

Fabric linkFabric(int ranks) {
  const std::size_t slotBytes = slotBytesWithin(kStagingBytes, ranks - 1, kStagingBytes);
  return {.ranks = ranks,
          .collectiveSlotBytes = 0,
          .transferSlotBytes = slotBytes,
          .multicastSlotBytes = 0,
          .wholeMessageBytes = 0,
          .leastChunkBytes = slotBytes,
          .wantedPasses = 1};
}

}  // namespace

SharedTransfers::SharedTransfers(SharedGpu& gpu, const TransferBoard& board)
    : gpu_(gpu), station_(gpu.station), board_(board), numbers_(station_.ranks()), order_(station_.ranks()) {}

void SharedTransfers::begin(std::span<const Call> batch) {
  batch_ = batch;
  ++batchNumber_;
  phase_ = Phase::Matching;
  chains_.clear();
  linked_.clear();
  firstServed_.reset();
  servesSeveral_ = false;
  exposures_.resize(batch.size());
  order_.link(batch);
  for (const int head : order_.heads()) chains_.push_back(claim(head));
  station_.flush();
}

// Claims a whole chain in one step, so that the roles change at most once within it.
SharedTransfers::Chain SharedTransfers::claim(int head) {
  const int peer = batch_[head].shape.peer;
  const bool sends = batch_[head].shape.collective == Collective::Send;
  TransferLane& lane =
      board_.lanes[sends ? station_.rank * station_.ranks() + peer : peer * station_.ranks() + station_.rank];
  std::int64_t length = 0;
  for (int call = head; call != Chains::kEnd; call = order_.after(call)) ++length;
  const std::int64_t peerAhead = sends ? -lane.sendsAhead.fetch_add(length) : lane.sendsAhead.fetch_sub(length);
  Chain chain{&lane, peer, sends, head, static_cast<std::size_t>(std::clamp<std::int64_t>(peerAhead, 0, length))};

  std::size_t position = 0;
  for (int call = head; call != Chains::kEnd; call = order_.after(call)) {
    if (position++ < chain.toServe) continue;
    exposures_[call] = gpu_.exporter.expose(sends ? batch_[call].input : batch_[call].output, batch_[call].shape.bytes);
    if (!exposures_[call]) continue;
    if (chain.firstExposed == Chains::kEnd) chain.firstExposed = call;
    chain.lastExposed = call;
  }
  if (chain.firstExposed != Chains::kEnd) station_.say(flagOf(station_.rank, peer, sends), Flag::kReady);
  return chain;
}

Progress SharedTransfers::advance(Duration stalled) {
  if (phase_ == Phase::Matching) return match();
  if (phase_ == Phase::Pacing) return pace();
  return linger(stalled);
}

Progress SharedTransfers::match() {
  bool moved = false;
  bool complete = true;
  for (Chain& chain : chains_) {
    const int before = chain.next;
    while (chain.next != Chains::kEnd && matchNext(chain)) chain.next = order_.after(chain.next);
    if (chain.next != before) station_.doorbells[chain.peer].ring();
    moved |= chain.next != before;
    complete &= chain.next == Chains::kEnd;
  }
  if (!complete) return moved ? Progress::Moved : Progress::Blocked;

  // Which of several peers' streams gets there first is known only then, and waiting for the wrong one can deadlock.
  if (servesSeveral_ || !linked_.empty()) {
    startPacing();
    return Progress::Moved;
  }
  serveAtOnce();
  return announceServed();
}

bool SharedTransfers::matchNext(Chain& chain) {
  std::uint64_t& number = numberOf(chain);
  TransferLane::Post& post = chain.lane->posts[number % kPostDepth];
  const std::uint64_t stamp = 2 * (number / kPostDepth) + (chain.toServe > 0 ? 1 : 0);
  if (post.stamp.load(std::memory_order_acquire) != stamp) return false;
  const Call& call = batch_[chain.next];
  if (chain.toServe > 0) {
    take(chain, call, post);
    --chain.toServe;
    chain.servedUpTo = number + 1;
  } else {
    post.bytes = call.shape.bytes;
    post.buffer = exposures_[chain.next].value_or(Exposure{});
    post.batch = batchNumber_;
    post.label = call.shape.zeroCounts;
    post.uneven = call.shape.uneven;
    post.captured = station_.capture != 0;
    post.linked = !exposures_[chain.next];
    post.opens = chain.next == chain.firstExposed;
    post.closes = chain.next == chain.lastExposed;
    if (post.linked) linked_.push_back(call);
  }
  post.stamp.store(stamp + 1, std::memory_order_release);
  ++number;
  return true;
}

void SharedTransfers::take(Chain& chain, const Call& call, const TransferLane::Post& post) {
  const Shape theirs{.bytes = post.bytes,
                     .collective = chain.sends ? Collective::Recv : Collective::Send,
                     .uneven = post.uneven,
                     .zeroCounts = post.label};
  if (theirs.signature() != call.shape.signature()) {
    throw mismatch(call.number, station_.rank, call.shape, chain.peer, theirs);
  }
  gpu_.checkCaptureAgrees(chain.peer, post.captured);
  if (post.linked) return linked_.push_back(call);

  std::byte* buffer = gpu_.importer.reach(chain.peer, post.buffer);
  chain.copies.push_back({chain.sends ? Copy{call.input, buffer, post.bytes} : Copy{buffer, call.output, post.bytes},
                          &flagOf(chain.peer, station_.rank, !chain.sends), post.opens, post.closes});
  const std::pair served(chain.peer, post.batch);
  servesSeveral_ |= firstServed_.value_or(served) != served;
  firstServed_ = served;
}

void SharedTransfers::serveAtOnce() {
  copies_.clear();
  for (const Chain& chain : chains_) {
    for (const ServedCopy& served : chain.copies) {
      if (served.opens) station_.await(*served.flag, Flag::kReady);
      copies_.push_back(served.copy);
    }
  }
  if (!copies_.empty()) station_.beginServing();
  station_.launchCopies(copies_);
  for (const Chain& chain : chains_) {
    if (!chain.copies.empty() && chain.copies.back().closes) station_.say(*chain.copies.back().flag, Flag::kDone);
  }
  if (!copies_.empty()) station_.endServing();
  station_.flush();
}

Progress SharedTransfers::pace() {
  if (!pacer_->enqueueSome()) return Progress::Moved;
  station_.endServing();
  station_.flush();
  return announceServed();
}

void SharedTransfers::startPacing() {
  if (!pacer_) pacer_.emplace(station_, board_.control, linkFabric(station_.ranks()));
  for (const Call& call : linked_) {
    const int receiver = call.shape.collective == Collective::Send ? call.shape.peer : station_.rank;
    pacer_->attach(receiver, gpu_.arenas->of(receiver));
  }
  PacedJob job{linked_, {}};
  for (Chain& chain : chains_) {
    if (!chain.copies.empty()) job.chains.push_back(std::move(chain.copies));
  }
  if (!job.chains.empty()) station_.beginServing();
  pacer_->begin(std::move(job));
  phase_ = Phase::Pacing;
}

Progress SharedTransfers::announceServed() {
  expected_.clear();
  for (const Chain& chain : chains_) {
    if (!station_.layout.sameProcess(chain.peer, station_.rank)) continue;
    if (chain.servedUpTo != 0) {
      chain.lane->servedUpTo[chain.sends ? 1 : 0].store(chain.servedUpTo, std::memory_order_release);
      station_.doorbells[chain.peer].ring();
    }
    if (chain.firstExposed != Chains::kEnd) {
      expected_.push_back(
          gpu_.patience.expect(chain.peer, chain.lane->servedUpTo[chain.sends ? 0 : 1], numberOf(chain)));
    }
  }
  phase_ = Phase::Lingering;
  return Progress::Moved;
}

Progress SharedTransfers::linger(Duration stalled) {
  if (!expected_.empty() && !gpu_.patience.waitIsOver(expected_, stalled)) return Progress::Blocked;
  for (const Chain& chain : chains_) {
    if (chain.firstExposed != Chains::kEnd) station_.await(flagOf(station_.rank, chain.peer, chain.sends), Flag::kDone);
  }
  return Progress::Done;
}

}  // namespace tutti::gpu
