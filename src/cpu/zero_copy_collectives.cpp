#include "cpu/zero_copy_collectives.h"

#include <algorithm>

#include "base/log.h"

namespace tutti::cpu {
namespace {

// Small enough for a reduced chunk to be in the cache still when it is fetched, and for a turn to be short.
constexpr std::size_t kChunkBytes = 256 * kKiB;
// An ordinary store first fetches the bytes that it overwrites. A non-temporal one does not, but peers must then read
// from memory. With just one peer, that is the cheaper of the two from this size on.
constexpr std::size_t kLeastUncachedPairBytes = 16 * kMiB;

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
  if (shape.bytes < kLeastZeroCopyBytes || !shape.isCollective()) return false;
  // Only the root of a reduce has an output, so it would do all the work. With many ranks that have a core each,
  // sharing the work through the links beats saving the copies.
  return !shape.is<To::Root>() || shape.is<Data::Copied>() || ranks_ <= 3 || reader_.member.layout.crowded();
}

std::optional<Progress> ZeroCopyCollectives::advance(const Call& call) {
  if (call.number != number_) offer(call);
  if (phase_ == Phase::AwaitingOffers && !readOffers(call)) return Progress::Blocked;
  if (phase_ == Phase::Over) return std::nullopt;
  if (phase_ == Phase::Reading) {
    const Progress progress = readPeers(call);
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
  const bool toOtherProcess = !reader_.member.layout.oneProcess();
  const std::span inputBytes(call.input, extentOf(shape, rank_, ranks_).inputBlocks * shape.bytes);
  const std::span outputBytes(call.output, readsInTwoShots(shape) ? shape.bytes : 0);
  const auto input = reader_.ipcCache.exportBuffer(inputBytes, toOtherProcess);
  const auto output = input ? reader_.ipcCache.exportBuffer(outputBytes, toOtherProcess) : std::nullopt;
  if (!input || !output || (shape.overwritesSources() && call.input == call.output)) {
    return announce(kDeclined);
  }
  Notice& notice = notices_[rank_];
  notice.reducedBytes.store(0, std::memory_order_relaxed);
  notice.shape = shape;
  notice.factor = call.factor.bits;
  notice.input = inputBytes.empty() ? share::ExportedBuffer{} : *input;
  notice.output = outputBytes.empty() ? share::ExportedBuffer{} : *output;
  phase_ = Phase::AwaitingOffers;
  announce(kOffered);
}

// A peer that is past this call went through the links, since it could not have left a zero-copy call before this rank.
bool ZeroCopyCollectives::readOffers(const Call& call) {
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

bool ZeroCopyCollectives::readChunk(const Call& call, const PeerRead& read, ByteRange chunk) {
  const Shape& shape = call.shape;
  const int first = read.sources.first;
  for (int peer = first; peer < read.sources.end; ++peer)
    sources_[peer] = (read.ofResult ? outputs_ : inputs_)[peer] + read.blockOffset + chunk.start;
  std::byte* to = call.output + read.outputOffset + chunk.start;
  if (read.ofResult || shape.is<Data::Copied>())
    return reader_.copy(sources_[first], to, chunk.bytes, reader_.bypassesCache(shape));
  const bool nonTemporal =
      readsInTwoShots(shape) ? ranks_ == 2 && shape.bytes >= kLeastUncachedPairBytes : reader_.bypassesCache(shape);
  return reader_.read(simd::combinerFor(shape.type, shape.op),
                      {&sources_[first], &to, &factors_[first], chunk.bytes, read.sources.count(), 1, nonTemporal});
}

// Takes one chunk of each read that is ready.
Progress ZeroCopyCollectives::readPeers(const Call& call) {
  bool moved = false;
  bool complete = true;
  for (int index = 0, count = peerReadCount(call.shape, rank_, ranks_); index < count; ++index) {
    const PeerRead read = peerReadOf(call.shape, rank_, ranks_, index, kFalseSharingBytes);
    std::size_t& done = doneBytes_[index];
    if (done == read.range.bytes) continue;
    const std::size_t ready =
        read.ofResult ? notices_[read.sources.first].reducedBytes.load(std::memory_order_acquire) : read.range.bytes;
    const std::size_t bytes = std::min(kChunkBytes, ready - done);
    if (bytes != 0 && !readChunk(call, read, {read.range.start + done, bytes})) return Progress::Blocked;
    done += bytes;
    if (index == 0 && readsInTwoShots(call.shape)) {
      notices_[rank_].reducedBytes.store(done, std::memory_order_release);
      notifyAll();
    }
    moved |= bytes != 0;
    complete &= done == read.range.bytes;
  }
  return complete ? Progress::Done : moved ? Progress::Moved : Progress::Blocked;
}

bool ZeroCopyCollectives::allFinished() {
  while (seen_ < ranks_ && notices_[seen_].state.load(std::memory_order_acquire) >= stateFor(kFinished)) ++seen_;
  return seen_ == ranks_;
}

}  // namespace tutti::cpu
