#include "link/dependencies.h"

#include <algorithm>

namespace tutti {
namespace {

// Neighbouring calls of one kind form a batch.
enum class BatchKind { Transfers, UnevenTransfers, LocalCopies, Others };

BatchKind batchKindOf(const Call& call) {
  if (call.shape.isTransfer()) return call.shape.uneven ? BatchKind::UnevenTransfers : BatchKind::Transfers;
  return isLocalCopy(call.shape) ? BatchKind::LocalCopies : BatchKind::Others;
}

bool endsBatch(const Call& call, const Call& next) { return batchKindOf(call) != batchKindOf(next); }

}  // namespace

bool Dependencies::find(std::span<const Call> calls) {
  awaited_.clear();
  if (std::adjacent_find(calls.begin(), calls.end(), endsBatch) == calls.end()) return false;
  batches_.clear();
  entries_.clear();
  unfinished_.assign(calls.size(), 1);
  Batch batch{};
  for (const Call& call : calls) {
    if (batch.end > 0 && endsBatch(calls[batch.end - 1], call)) {
      batches_.push_back(batch);
      batch = {batch.end, batch.end, {}};
    }
    if (batch.end == batch.first) unfinished_.push_back(0);
    findAwaited(calls, call);
    entries_.push_back({awaited_.size(), static_cast<int>(batches_.size())});
    batch.hull.enclose(footprintOf(call, rank_, ranks_));
    ++batch.end;
    ++unfinished_.back();
  }
  return !awaited_.empty();
}

void Dependencies::findAwaited(std::span<const Call> calls, const Call& call) {
  const Footprint footprint = footprintOf(call, rank_, ranks_);
  for (std::size_t index = 0; index < batches_.size(); ++index) {
    const Batch& batch = batches_[index];
    const Call& first = calls[batch.first];
    const bool inOneChain = !first.shape.isTransfer() && batchKindOf(first) == batchKindOf(call);
    if (inOneChain || !footprint.clashesWith(batch.hull)) continue;
    // An all-to-all has two transfers for every rank, and is one call to the program, so it is awaited whole.
    if (batchKindOf(first) == BatchKind::UnevenTransfers) {
      awaited_.push_back(static_cast<int>(calls.size() + index));
      continue;
    }
    for (int earlier = batch.end; earlier-- > batch.first;) {
      if (!footprint.clashesWith(footprintOf(calls[earlier], rank_, ranks_))) continue;
      awaited_.push_back(earlier);
      // The other calls of such a batch are before this one in its chain.
      if (!first.shape.isTransfer()) break;
    }
  }
}

bool Dependencies::areAwaitedDone(int call) const {
  const std::size_t start = call == 0 ? 0 : entries_[call - 1].awaitedEnd;
  return std::all_of(awaited_.begin() + start, awaited_.begin() + entries_[call].awaitedEnd,
                     [&](int position) { return unfinished_[position] == 0; });
}

void Dependencies::noteDone(int call) {
  if (awaited_.empty()) return;
  --unfinished_[call];
  --unfinished_[entries_.size() + entries_[call].batch];
}

}  // namespace tutti
