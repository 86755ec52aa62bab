#include "gpu/shared/collectives.h"

#include <thread>

namespace tutti::gpu {
namespace {

constexpr std::uint32_t bitOf(int rank) { return 1U << rank; }

template <class Visit>
void forEachRank(std::uint32_t ranks, Visit visit) {
  for (; ranks != 0; ranks &= ranks - 1) visit(std::countr_zero(ranks));
}

}  // namespace

void SharedCollectives::begin(const Call& call) {
  call_ = &call;
  round_ = 0;
  waiting_ = staged_ = 0;
  publishedFactors_ = postedAlone_ = false;
}

Progress SharedCollectives::advance(Duration stalled) {
  switch (phase_) {
    case Phase::Posting:
      return post();
    case Phase::Lingering:
      return linger(stalled);
    case Phase::Following:
      return follow();
    default:
      return serve();
  }
}

// A server that finds no offer waits for a flag, and so learns of the failure before it touches the buffers. One that
// has claimed it is about to launch, and the stream must not drain before that kernel ends.
void SharedCollectives::abandon() noexcept {
  forEachRank(std::exchange(claimed_, 0), [&](int rank) { postOf(rank).offer = Offer::None; });
  if (phase_ != Phase::Lingering) return;
  std::atomic<Offer>& offer = postOf(station_.rank).offer;
  Offer offered = Offer::Open;
  offer.compare_exchange_strong(offered, Offer::None);
  while (offer == Offer::Claimed && !isServed()) std::this_thread::yield();
  try {
    const DeviceScope scope(station_.device());
    if (offer == Offer::Claimed) joinServer();
  } catch (const Error&) {  // A broken context runs nothing.
  }
}

SharedCollectives::Staging SharedCollectives::staging() const {
  const Shape& shape = call_->shape;
  if (staged_ == 0) return {shape.bytes, 0, 1};
  const Extent widest = extentOf(shape, shape.peer, station_.ranks());
  const std::size_t chunk = roundDown(kStagingBytes / (widest.inputBlocks + widest.outputBlocks), kFalseSharingBytes);
  return {chunk, widest.inputBlocks * chunk, divideUp(shape.bytes, chunk)};
}

std::size_t SharedCollectives::bytesThisRound() const {
  const std::size_t chunk = staging().chunkBytes;
  return std::min(chunk, call_->shape.bytes - round_ * chunk);
}

Progress SharedCollectives::post() {
  if (number_ - board_.served->count.load(std::memory_order_acquire) >= kPostDepth) return Progress::Blocked;
  std::atomic<int>& arrivals = board_.arrivals[number_ % kPostDepth];
  const int others = station_.ranks() - 1;
  if (arrivals != others) {
    fillPost();
    if (arrivals++ != others) {
      pass();
      expected_.clear();
      for (int rank = 0; rank < station_.ranks(); ++rank) {
        if (!station_.layout.sameProcess(rank, station_.rank)) continue;
        expected_.push_back(gpu_.patience.expect(rank, board_.passed[rank].count, number_ + 1));
      }
      phase_ = Phase::Lingering;
      return Progress::Moved;
    }
  }
  arrivals = 0;
  gatherPosts();
  phase_ = Phase::Serving;
  return serve();
}

void SharedCollectives::fillPost() {
  const Call& call = *call_;
  const Extent extent = extentOf(call.shape, station_.rank, station_.ranks());
  const auto input = gpu_.exporter.expose(call.input, extent.inputBlocks * call.shape.bytes);
  const auto output = gpu_.exporter.expose(call.output, extent.outputBlocks * call.shape.bytes);
  Post& post = postOf(station_.rank);
  post.shape = call.shape;
  post.input = input.value_or(Exposure{});
  post.output = output.value_or(Exposure{});
  post.factor = call.factor;
  post.capture = station_.capture;
  post.staged = !input || !output;
  post.offer = station_.layout.oneProcess() ? Offer::Open : Offer::None;
  if (post.offer == Offer::Open)
    return driver().record(station_.stream, station_.site->events(station_.rank).ready, false);

  if (call.factor.address != nullptr) station_.publishFactor(call);
  if (post.staged) {
    staged_ = bitOf(station_.rank);
    copyChunks(true);
  }
  sayReady();
  // Alone in its process, a rank has nobody to let ahead of its wait, and saves a call to the driver.
  if (station_.hasSiblings) station_.flush();
  waiting_ = bitOf(station_.rank);
}

void SharedCollectives::sayReady() {
  postedAlone_ = isAlone();
  postedAlone_ ? station_.postAlone() : station_.say(flagOf(station_.rank), Flag::kReady);
}

void SharedCollectives::pass() {
  board_.passed[station_.rank].count.store(number_ + 1, std::memory_order_release);
  if (phase_ == Phase::Posting && (!station_.hasSiblings || station_.layout.oneProcess())) return;
  for (Doorbell& bell : station_.doorbells) bell.ring();
}

Progress SharedCollectives::linger(Duration stalled) {
  Post& post = postOf(station_.rank);
  if (post.offer != Offer::Claimed) {
    if (!gpu_.patience.waitIsOver(expected_, stalled)) return Progress::Blocked;
    Offer offered = Offer::Open;
    if (post.offer.compare_exchange_strong(offered, Offer::None)) sayReady();
    if (offered != Offer::Claimed) {
      phase_ = Phase::Following;
      return follow();
    }
  }
  if (!isServed()) return Progress::Blocked;
  gpu_.patience.wasMet();
  joinServer();
  return finish();
}

void SharedCollectives::joinServer() const {
  driver().await(station_.stream, station_.site->events(board_.served->server).served, false);
}

Progress SharedCollectives::follow() {
  if (postedAlone_) return finish();
  station_.await(flagOf(station_.rank), Flag::kDone);
  if (staged_ != 0) copyChunks(false);
  if (++round_ == staging().rounds) return finish();
  copyChunks(true);
  station_.say(flagOf(station_.rank), Flag::kReady);
  station_.flush();
  return Progress::Moved;
}

void SharedCollectives::copyChunks(bool inward) {
  const Staging plan = staging();
  const Extent extent = extentOf(call_->shape, station_.rank, station_.ranks());
  std::byte* area = gpu_.arenas->of(station_.rank) + kStagingBytes + (inward ? 0 : plan.outputOffset);
  copies_.clear();
  for (int block = 0; block < (inward ? extent.inputBlocks : extent.outputBlocks); ++block) {
    const std::size_t offset = block * call_->shape.bytes + round_ * plan.chunkBytes;
    std::byte* slot = area + block * plan.chunkBytes;
    copies_.push_back(inward ? Copy{call_->input + offset, slot, bytesThisRound()}
                             : Copy{slot, call_->output + offset, bytesThisRound()});
  }
  station_.launchCopies(copies_);
}

void SharedCollectives::gatherPosts() {
  const Call& call = *call_;
  staged_ = 0;  // The server's kernel reaches its own buffers, whatever their kind.
  for (int rank = 0; rank < station_.ranks(); ++rank) {
    if (rank == station_.rank) continue;
    const Post& post = postOf(rank);
    if (post.shape != call.shape) throw mismatch(call.number, station_.rank, call.shape, rank, post.shape);
    gpu_.checkCaptureAgrees(rank, post.capture != 0);
    if (post.staged) staged_ |= bitOf(rank);
  }
  work_.buffers[station_.rank] = {call.input, call.output, call.shape.bytes, call.factor};
  for (int rank = 0; rank < station_.ranks(); ++rank) {
    if (rank == station_.rank) continue;
    Post& post = postOf(rank);
    work_.buffers[rank] = buffersOf(rank, post);
    // An event joins streams only outside graphs, or within one.
    Offer offered = Offer::Open;
    if (post.capture == station_.capture && post.offer.compare_exchange_strong(offered, Offer::Claimed)) {
      driver().await(station_.stream, station_.site->events(rank).ready, false);
      claimed_ |= bitOf(rank);
    } else {
      waiting_ |= bitOf(rank);
    }
  }
  work_.shape = call.shape;
  work_.ranks = station_.ranks();
}

ServeWork::Buffers SharedCollectives::buffersOf(int rank, const Post& post) {
  Factor factor = post.factor;
  if (factor.address != nullptr && !station_.layout.oneProcess()) {
    factor.address = station_.publishedFactor(rank);
    publishedFactors_ = true;
  }
  if (!post.staged) {
    return {gpu_.importer.reach(rank, post.input), gpu_.importer.reach(rank, post.output), post.shape.bytes, factor};
  }
  std::byte* area = gpu_.arenas->of(rank) + kStagingBytes;
  return {area, area + staging().outputOffset, staging().chunkBytes, factor};
}

Progress SharedCollectives::serve() {
  const Staging plan = staging();
  const bool isLast = round_ + 1 == plan.rounds;
  // A rank can post and then turn out to be the last.
  if (round_ == 0 && postedAlone_) station_.serveAfterAll();
  forEachRank(round_ == 0 ? waiting_ : staged_, [&](int rank) {
    isAlone() ? station_.awaitPostAlone(flagOf(rank)) : station_.await(flagOf(rank), Flag::kReady);
  });
  work_.shape.bytes = bytesThisRound();
  station_.launchServe(work_, waiting_ != 0, isLast ? waiting_ : staged_, publishedFactors_);
  // Ranks that wait for an event have no gate.
  forEachRank(waiting_ != 0 ? claimed_ : 0, [&](int rank) {
    const Call theirs{call_->shape, work_.buffers[rank].input, work_.buffers[rank].output};
    const AnswerWork spoiling{
        work_.answer.failed, nullptr, 0, 0, 0, nullptr, spoilageOf(theirs, rank, station_.ranks())};
    station_.launch(Kernel::Answer, {1}, &spoiling);
  });
  if (round_++ == 0) {
    if (claimed_ != 0) driver().record(station_.stream, station_.site->events(station_.rank).served, false);
    board_.served->server = station_.rank;
    board_.served->count.store(number_ + 1, std::memory_order_release);
    pass();
  }
  if (isLast) return finish();
  for (int rank = 0; rank < station_.ranks(); ++rank) {
    if ((staged_ & bitOf(rank)) == 0) work_.buffers[rank].skip(plan.chunkBytes);
  }
  return Progress::Moved;
}

Progress SharedCollectives::finish() {
  ++number_;
  phase_ = Phase::Posting;
  claimed_ = 0;
  return Progress::Done;
}

}  // namespace tutti::gpu
