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

void SharedCollectives::begin(std::span<const Call> batch) {
  batch_ = batch;
  batchStart_ = number_;
  offers_ = context_.layout.oneProcess();
}

Progress SharedCollectives::advance(Duration stalled) {
  switch (phase_) {
    case Phase::Posting:
      return post(stalled);
    case Phase::Contending:
      return contend();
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
  if (postedEnd_ <= number_ || (phase_ != Phase::Contending && phase_ != Phase::Lingering)) return;
  std::atomic<Offer>& offer = postOf(context_.rank).offer;
  Offer offered = Offer::Open;
  offer.compare_exchange_strong(offered, Offer::None);
  while (offer == Offer::Claimed && !isServed()) yieldOrNap();
  try {
    const DeviceScope scope(context_.device());
    if (offer == Offer::Claimed) joinServer();
  } catch (const Error&) {  // A broken context runs nothing.
  }
}

SharedCollectives::Staging SharedCollectives::staging() const {
  const Shape& shape = call().shape;
  if (staged_ == 0) return {shape.bytes, 0, 1};
  const Extent widest = extentOf(shape, shape.peer, context_.ranks());
  const std::size_t chunk = roundDown(kStagingBytes / (widest.inputBlocks + widest.outputBlocks), kFalseSharingBytes);
  return {chunk, widest.inputBlocks * chunk, divideUp(shape.bytes, chunk)};
}

std::size_t SharedCollectives::bytesThisRound() const {
  const std::size_t chunk = staging().chunkBytes;
  return std::min(chunk, call().shape.bytes - round_ * chunk);
}

Progress SharedCollectives::post(Duration stalled) {
  const std::uint64_t limit = std::min(batchEnd(), servedCount() + kPostDepth);
  if (limit <= number_ || holdsBack(stalled)) return Progress::Blocked;
  servedThreads_ = false;
  round_ = 0;
  ending_ = nullptr;
  waiting_ = staged_ = 0;
  publishedFactors_ = postedAlone_ = false;
  if (!othersHaveCome()) {
    offers_ ? offer(limit) : commit(limit);
    board_.reached[context_.rank] = postedEnd_;
    if (!othersHaveCome()) return startLingering();
  }
  phase_ = Phase::Contending;
  return contend();
}

bool SharedCollectives::othersHaveCome() const {
  for (int rank = 0; rank < context_.ranks(); ++rank) {
    if (rank != context_.rank && board_.reached[rank] <= number_) return false;
  }
  return true;
}

// False if the call has to be a series by itself, since its rank's stream has work to do for it.
bool SharedCollectives::fillPost(std::uint64_t number) {
  const Call& call = callAt(number);
  const Extent extent = extentOf(call.shape, context_.rank, context_.ranks());
  const auto input = gpu_.exporter.exportBuffer(call.input, extent.inputBlocks * call.shape.bytes);
  const auto output = gpu_.exporter.exportBuffer(call.output, extent.outputBlocks * call.shape.bytes);
  Post& post = postOf(context_.rank, number);
  post.shape = call.shape;
  post.input = input.value_or(ExportedBuffer{});
  post.output = output.value_or(ExportedBuffer{});
  post.factor = call.factor;
  post.capture = context_.capture;
  post.staged = !input || !output;
  post.offer.store(Offer::None, std::memory_order_relaxed);
  return !post.staged && (call.factor.address == nullptr || context_.layout.oneProcess());
}

// The thread stays on the host, so it is bound to one call only and can see how many more were served.
void SharedCollectives::offer(std::uint64_t limit) {
  for (filledEnd_ = std::max(filledEnd_, number_); filledEnd_ < limit; ++filledEnd_) fillPost(filledEnd_);
  Post& post = postOf(context_.rank);
  post.end = postedEnd_ = number_ + 1;
  post.offeredEnd = limit;
  // Recorded later on a blocking stream, the event could come behind the wait of a thread that has given in meanwhile.
  const bool lends = context_.capture == 0 && !context_.streamBlocks;
  post.lent = lends ? std::optional(context_.stream) : std::nullopt;
  post.offer = Offer::Open;
  if (!lends) driver().record(context_.stream, context_.processResources->events(context_.rank).ready, false);
}

void SharedCollectives::commit(std::uint64_t limit) {
  postedEnd_ = number_ + 1;
  if (fillPost(number_)) {
    while (postedEnd_ < limit && fillPost(postedEnd_)) ++postedEnd_;
  } else if (call().factor.address != nullptr) {
    context_.publishFactor(call());
  }
  for (std::uint64_t number = number_; number < postedEnd_; ++number) postOf(context_.rank, number).end = postedEnd_;
  if (postOf(context_.rank).staged) {
    staged_ = bitOf(context_.rank);
    copyChunks(true);
  }
  sayReady();
  // Alone in its process, a rank has nobody to let ahead of its wait, and saves a call to the driver.
  if (context_.hasSiblings) context_.flush();
  waiting_ = bitOf(context_.rank);
}

void SharedCollectives::sayReady() {
  postedAlone_ = isAlone();
  postedAlone_ ? context_.postAlone() : context_.write(flagOf(context_.rank), Flag::kReady);
}

// Several ranks can each find that all the others have come.
Progress SharedCollectives::contend() {
  if (servedCount() < number_) return Progress::Blocked;  // The server before, whose series goes on, is still at it.
  std::uint64_t taken = board_.taken->count;
  if (taken > number_ || !board_.taken->count.compare_exchange_strong(taken, number_ + 1)) return startLingering();
  phase_ = Phase::Serving;
  gatherPosts();
  return serve();
}

void SharedCollectives::pass(std::uint64_t count) {
  board_.passed[context_.rank].count.store(count, std::memory_order_release);
  if (phase_ != Phase::Serving && (!context_.hasSiblings || context_.layout.oneProcess())) return;
  for (Doorbell& bell : context_.doorbells) bell.notify();
}

Progress SharedCollectives::startLingering() {
  pass(postedEnd_);
  expectSiblings();
  phase_ = Phase::Lingering;
  return Progress::Moved;
}

// Only their next step is awaited, so that a sibling which makes the series' calls one by one has its time for each.
void SharedCollectives::expectSiblings() {
  const auto isSibling = [&](int rank) { return context_.layout.sameProcess(rank, context_.rank); };
  expectedEnd_ = postedEnd_;
  for (int rank = 0; postedEnd_ > number_ + 1 && rank < context_.ranks(); ++rank) {
    if (isSibling(rank))
      expectedEnd_ = std::min(expectedEnd_, std::max<std::uint64_t>(board_.passed[rank].count, number_) + 1);
  }
  expected_.clear();
  for (int rank = 0; rank < context_.ranks(); ++rank) {
    if (isSibling(rank)) expected_.push_back(gpu_.hostWait.expect(rank, board_.passed[rank].count, expectedEnd_));
  }
}

Progress SharedCollectives::linger(Duration stalled) {
  Post& post = postOf(context_.rank);
  if (post.offer != Offer::Claimed) {
    if (!gpu_.hostWait.waitIsOver(expected_, stalled)) return Progress::Blocked;
    if (expectedEnd_ < postedEnd_ && std::ranges::all_of(expected_, &HostWaitPolicy::Expectation::met)) {
      expectSiblings();
      return Progress::Moved;
    }
    Offer offered = Offer::Open;
    if (post.offer.compare_exchange_strong(offered, Offer::None)) {
      sayReady();
      offers_ = false;  // With its stream already waiting, the rest of the group has nothing to gain by events.
    }
    if (offered != Offer::Claimed) {
      phase_ = Phase::Following;
      return follow();
    }
  }
  if (!isServed()) return Progress::Blocked;
  gpu_.hostWait.wasMet();
  joinServer();
  return finish(servedCount());
}

const Event& SharedCollectives::servedEvent(int server) const {
  return context_.processResources->events(server).leader(context_.capture != 0);
}

void SharedCollectives::joinServer() {
  ending_ = &servedEvent(board_.served->server);
  if (!postOf(context_.rank).lent) driver().await(context_.stream, *ending_, false);
}

Progress SharedCollectives::follow() {
  if (postedAlone_) return finish(postedEnd_);
  context_.await(flagOf(context_.rank), Flag::kDone);
  if (staged_ != 0) copyChunks(false);
  if (++round_ == staging().rounds) return finish(postedEnd_);
  copyChunks(true);
  context_.write(flagOf(context_.rank), Flag::kReady);
  context_.flush();
  return Progress::Moved;
}

void SharedCollectives::copyChunks(bool inward) {
  const Staging plan = staging();
  const Extent extent = extentOf(call().shape, context_.rank, context_.ranks());
  std::byte* area = gpu_.arenas->of(context_.rank) + kStagingBytes + (inward ? 0 : plan.outputOffset);
  copies_.clear();
  for (int block = 0; block < (inward ? extent.inputBlocks : extent.outputBlocks); ++block) {
    const std::size_t offset = block * call().shape.bytes + round_ * plan.chunkBytes;
    std::byte* slot = area + block * plan.chunkBytes;
    copies_.push_back(inward ? Copy{call().input + offset, slot, bytesThisRound()}
                             : Copy{slot, call().output + offset, bytesThisRound()});
  }
  context_.launchCopies(copies_);
}

// Finds how far to serve, and how each rank's stream is to be joined.
void SharedCollectives::gatherPosts() {
  checkPosts(number_);
  servingEnd_ = waiting_ != 0 ? postedEnd_ : batchEnd();
  staged_ = finishing_ = 0;  // The server's kernel reaches its own buffers, whatever their kind.
  for (int rank = 0; rank < context_.ranks(); ++rank) {
    if (rank == context_.rank) continue;
    Post& post = postOf(rank);
    if (post.staged) staged_ |= bitOf(rank);
    // An event joins streams only outside graphs, or within one.
    Offer offered = Offer::Open;
    const bool claims = post.capture == context_.capture && post.offer.compare_exchange_strong(offered, Offer::Claimed);
    (claims ? claimed_ : waiting_) |= bitOf(rank);
    if (claims) awaitOffer(rank);
    servingEnd_ = std::min(servingEnd_, claims ? post.offeredEnd : post.end);
  }
  // Each call would then need a kernel to spoil a claimed rank's output anyway.
  if (waiting_ != 0 && claimed_ != 0) servingEnd_ = number_ + 1;
  for (std::uint64_t number = number_ + 1; number < servingEnd_; ++number) checkPosts(number);
  forEachRank(waiting_, [&](int rank) { finishing_ |= postOf(rank).end == servingEnd_ ? bitOf(rank) : 0; });
  describeWork(number_);
}

void SharedCollectives::awaitOffer(int rank) const {
  const Event& ready = context_.processResources->events(rank).ready;
  if (const std::optional<Stream> lent = postOf(rank).lent) driver().record(*lent, ready, false);
  driver().await(context_.stream, ready, false);
}

void SharedCollectives::answerOffers() {
  ending_ = &servedEvent(context_.rank);
  driver().record(context_.stream, *ending_, false);
  forEachRank(claimed_, [&](int rank) {
    if (const std::optional<Stream> lent = postOf(rank).lent) driver().await(*lent, *ending_, false);
  });
  servedThreads_ = true;
}

void SharedCollectives::checkPosts(std::uint64_t number) const {
  const Call& call = callAt(number);
  for (int rank = 0; rank < context_.ranks(); ++rank) {
    if (rank == context_.rank) continue;
    const Post& post = postOf(rank, number);
    if (post.shape != call.shape) throw mismatch(call.number, context_.rank, call.shape, rank, post.shape);
    gpu_.checkCaptureAgrees(rank, post.capture != 0);
  }
}

void SharedCollectives::describeWork(std::uint64_t number) {
  const Call& call = callAt(number);
  work_.shape = call.shape;
  work_.ranks = context_.ranks();
  work_.buffers[context_.rank] = {call.input, call.output, call.shape.bytes, call.factor};
  for (int rank = 0; rank < context_.ranks(); ++rank) {
    if (rank != context_.rank) work_.buffers[rank] = buffersOf(rank, postOf(rank, number));
  }
}

CopyReduceWork::Buffers SharedCollectives::buffersOf(int rank, const Post& post) {
  Factor factor = post.factor;
  if (factor.address != nullptr && !context_.layout.oneProcess()) {
    factor.address = context_.publishedFactor(rank);
    publishedFactors_ = true;
  }
  if (!post.staged) {
    return {gpu_.importer.addressOf(rank, post.input), gpu_.importer.addressOf(rank, post.output), post.shape.bytes,
            factor};
  }
  std::byte* area = gpu_.arenas->of(rank) + kStagingBytes;
  return {area, area + staging().outputOffset, staging().chunkBytes, factor};
}

Progress SharedCollectives::serve() {
  const bool isLast = round_ + 1 == staging().rounds;
  // A rank can post and then turn out to be the last.
  if (round_ == 0 && postedAlone_) context_.serveAfterAll();
  forEachRank(round_ == 0 ? waiting_ : staged_, [&](int rank) {
    isAlone() ? context_.awaitPostAlone(flagOf(rank)) : context_.await(flagOf(rank), Flag::kReady);
  });
  if (waiting_ != 0) context_.beginPeerAccess();
  servingEnd_ == number_ + 1 ? launchRound(isLast) : launchSeries();
  if (round_++ == 0) {
    if (claimed_ != 0) answerOffers();
    board_.served->server = context_.rank;
    board_.served->count.store(servingEnd_, std::memory_order_release);
    pass(servingEnd_);
  }
  if (!isLast) return Progress::Moved;
  if (postedEnd_ <= servingEnd_) return finish(servingEnd_);
  // This rank's series goes on, and those who begin one here may have come and gone before it was posted.
  number_ = servingEnd_;
  round_ = 0;
  waiting_ = bitOf(context_.rank);
  staged_ = claimed_ = 0;
  if (!othersHaveCome()) return startLingering();
  phase_ = Phase::Contending;
  return Progress::Moved;
}

void SharedCollectives::launchRound(bool isLast) {
  for (int rank = 0; round_ != 0 && rank < context_.ranks(); ++rank) {
    if ((staged_ & bitOf(rank)) == 0) work_.buffers[rank].skip(staging().chunkBytes);
  }
  work_.shape.bytes = bytesThisRound();
  context_.launchServe(work_, waiting_ != 0, isLast ? finishing_ : staged_, publishedFactors_);
  // Ranks that wait for an event have no gate.
  forEachRank(waiting_ != 0 ? claimed_ : 0, [&](int rank) {
    const Call theirs{call().shape, work_.buffers[rank].input, work_.buffers[rank].output};
    const CompletionWork spoiling{
        work_.completion.failed, nullptr, 0, 0, 0, 0, nullptr, poisonRangesOf(theirs, rank, context_.ranks())};
    context_.launch(Kernel::Completion, {1}, &spoiling);
  });
}

void SharedCollectives::launchSeries() {
  fusion_.begin(waiting_ != 0);
  for (std::uint64_t number = number_; number < servingEnd_; ++number) {
    describeWork(number);
    fusion_.add(work_);
  }
  fusion_.end(finishing_);
}

Progress SharedCollectives::finish(std::uint64_t end) {
  number_ = end;
  phase_ = Phase::Posting;
  claimed_ = 0;
  if (number_ == batchEnd()) return Progress::Done;
  context_.flush();
  return Progress::Moved;
}

}  // namespace tutti::gpu
