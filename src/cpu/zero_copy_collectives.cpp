#include "cpu/zero_copy_collectives.h"

#include <algorithm>

#include "base/log.h"

namespace tutti::cpu {
namespace {

// Small enough for a reduced chunk to be in the cache still when it is fetched, and for a turn to be short.
constexpr std::size_t kDirectChunkBytes = 256 * kKiB;
// From here on, fetching a part's old bytes in order to overwrite them costs more than one peer's reading it from
// memory.
constexpr std::size_t kLeastStreamedPairBytes = 16 * kMiB;

}  // namespace

ZeroCopyCollectives::ZeroCopyCollectives(ZeroCopyReader& reader, std::span<Notice> notices)
    : reader_(reader),
      notices_(notices),
      rank_(reader.member.rank),
      ranks_(reader.ranks()),
      inputs_(ranks_),
      outputs_(ranks_),
      sources_(ranks_),
      factors_(ranks_),
      doneBytes_(ranks_) {}

bool ZeroCopyCollectives::suits(const Shape& shape) const {
  if (shape.bytes < kLeastDirectBytes || !shape.isCollective()) return false;
  // Only a reduce's root has anywhere to write, and with many cores sharing the work beats saving the copies.
  return shape.collective != Collective::Reduce || ranks_ <= 3 || reader_.member.layout.crowded();
}

std::optional<Progress> ZeroCopyCollectives::advance(const Call& call) {
  if (call.number != number_) offer(call);
  if (phase_ == Phase::Gathering && !gather(call)) return Progress::Blocked;
  if (phase_ == Phase::Over) return std::nullopt;
  if (phase_ == Phase::Reading) {
    const Progress progress = call.shape.collective == Collective::AllReduce ? readParts(call) : readBlocks(call);
    if (progress != Progress::Done) return progress;
    announce(kFinished);
    phase_ = Phase::Leaving;
    if (!allFinished()) return Progress::Moved;
  }
  if (!allFinished()) return Progress::Blocked;
  phase_ = Phase::Over;
  return Progress::Done;
}

void ZeroCopyCollectives::abandon() {
  if (phase_ != Phase::Over) reader_.withdraw();
  phase_ = Phase::Over;
}

void ZeroCopyCollectives::announce(Stage stage) {
  notices_[rank_].state.store(stateFor(stage), std::memory_order_release);
  seen_ = 0;
  notifyAll();
}

void ZeroCopyCollectives::notifyAll() const {
  for (int peer = 0; peer < ranks_; ++peer) {
    if (peer != rank_) reader_.member.doorbells[peer].notify();
  }
}

void ZeroCopyCollectives::offer(const Call& call) {
  number_ = call.number;
  const Shape& shape = call.shape;
  const bool far = !reader_.member.layout.oneProcess();
  const std::span inputBytes(call.input, extentOf(shape, rank_, ranks_).inputBlocks * shape.bytes);
  const std::span outputBytes(call.output, shape.collective == Collective::AllReduce ? shape.bytes : 0);
  const auto input = reader_.ipcCache.exportBuffer(inputBytes, far);
  const auto output = input ? reader_.ipcCache.exportBuffer(outputBytes, far) : std::nullopt;
  if (!input || !output || (shape.collective == Collective::AllToAll && call.input == call.output)) {
    return announce(kDeclined);
  }
  Notice& notice = notices_[rank_];
  notice.reducedBytes.store(0, std::memory_order_relaxed);
  notice.shape = shape;
  notice.factor = call.factor.bits;
  notice.input = inputBytes.empty() ? share::ExportedBuffer{} : *input;
  notice.output = outputBytes.empty() ? share::ExportedBuffer{} : *output;
  phase_ = Phase::Gathering;
  announce(kOffered);
}

// A peer that is past this call went through the links, since it could not have left a direct call without us.
bool ZeroCopyCollectives::gather(const Call& call) {
  for (; seen_ < ranks_; ++seen_) {
    const std::uint64_t state = notices_[seen_].state.load(std::memory_order_acquire);
    if (state < stateFor(kDeclined)) return false;
    if (state == stateFor(kDeclined) || state > stateFor(kFinished)) {
      phase_ = Phase::Over;
      return true;
    }
  }
  findBuffers(call);
  std::fill(doneBytes_.begin(), doneBytes_.end(), 0);
  blocksDone_ = 0;
  phase_ = Phase::Reading;
  if (log::enabled(log::Topic::Coll)) {
    log::info(log::Topic::Coll,
              text("collective {}, {}, is zero-copy on rank {}", number_, describe(call.shape), rank_));
  }
  return true;
}

void ZeroCopyCollectives::findBuffers(const Call& call) {
  const bool reads = extentOf(call.shape, rank_, ranks_).outputBlocks != 0;
  for (int peer = 0; peer < ranks_; ++peer) {
    const Notice& notice = notices_[peer];
    if (notice.shape != call.shape) throw mismatch(number_, rank_, call.shape, peer, notice.shape);
    if (!reads) continue;
    inputs_[peer] = reader_.addressOf(peer, notice.input);
    outputs_[peer] = reader_.addressOf(peer, notice.output);
    factors_[peer] = notice.factor;
  }
}

bool ZeroCopyCollectives::reduce(const Call& call, std::size_t inputOffset, std::size_t outputOffset, std::size_t bytes,
                                 bool stream) {
  for (int peer = 0; peer < ranks_; ++peer) sources_[peer] = inputs_[peer] + inputOffset;
  std::byte* to = call.output + outputOffset;
  return reader_.read(simd::combinerFor(call.shape.type, call.shape.op),
                      {sources_.data(), &to, factors_.data(), bytes, ranks_, 1, stream});
}

// Ranks start at different peers, so that none is crowded.
Progress ZeroCopyCollectives::readBlocks(const Call& call) {
  const Shape& shape = call.shape;
  const int blocks = extentOf(shape, rank_, ranks_).outputBlocks;
  if (blocks == 0) return Progress::Done;
  const int source = blocks == 1 ? shape.peer : (rank_ + blocksDone_) % ranks_;
  std::size_t& done = doneBytes_[source];
  const std::size_t from = (extentOf(shape, source, ranks_).inputBlocks == 1 ? 0 : rank_ * shape.bytes) + done;
  const std::size_t to = (blocks == 1 ? 0 : source * shape.bytes) + done;
  const std::size_t bytes = std::min(kDirectChunkBytes, shape.bytes - done);
  const bool stream = reader_.streams(shape);
  const bool wasRead = shape.op != ReduceOp::Copy
                           ? reduce(call, from, to, bytes, stream)
                           : reader_.copy(inputs_[source] + from, call.output + to, bytes, stream);
  if (!wasRead) return Progress::Blocked;
  if ((done += bytes) == shape.bytes) ++blocksDone_;
  return blocksDone_ == blocks ? Progress::Done : Progress::Moved;
}

// In place too: a chunk of a peer's part is overwritten only once that peer has reduced it.
Progress ZeroCopyCollectives::readParts(const Call& call) {
  const std::size_t total = call.shape.bytes;
  const std::size_t partBytes = roundUp(divideUp(total, ranks_), kFalseSharingBytes);
  bool moved = false;
  bool complete = true;
  for (int distance = 0; distance < ranks_; ++distance) {
    const int owner = (rank_ + distance) % ranks_;
    const std::size_t start = std::min(owner * partBytes, total);
    const std::size_t length = std::min(partBytes, total - start);
    std::size_t& done = doneBytes_[owner];
    if (done == length) continue;
    std::atomic<std::uint64_t>& reduced = notices_[owner].reducedBytes;
    const std::size_t ready = owner == rank_ ? length : reduced.load(std::memory_order_acquire);
    const std::size_t bytes = std::min(kDirectChunkBytes, ready - done);
    const std::size_t at = start + done;
    if (owner == rank_) {
      if (!reduce(call, at, at, bytes, ranks_ == 2 && total >= kLeastStreamedPairBytes)) return Progress::Blocked;
      reduced.store(done + bytes, std::memory_order_release);
      notifyAll();
    } else if (bytes != 0 &&
               !reader_.copy(outputs_[owner] + at, call.output + at, bytes, reader_.streams(call.shape))) {
      return Progress::Blocked;
    }
    moved |= bytes != 0;
    complete &= (done += bytes) == length;
  }
  return complete ? Progress::Done : moved ? Progress::Moved : Progress::Blocked;
}

bool ZeroCopyCollectives::allFinished() {
  while (seen_ < ranks_ && notices_[seen_].state.load(std::memory_order_acquire) >= stateFor(kFinished)) ++seen_;
  return seen_ == ranks_;
}

}  // namespace tutti::cpu
