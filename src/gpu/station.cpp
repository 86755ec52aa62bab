#include "gpu/station.h"

#include <algorithm>

namespace tutti::gpu {
namespace {

// Up to this many blocks, reading host memory costs less than another launch.
constexpr int kMostBlocksWithoutMirror = 2;
// Many short blocks end together, where a few long ones would leave the device half idle at the end.
constexpr std::size_t kWaves = 32;

}  // namespace

Station::Station(const Membership& member, const Signals& allSignals)
    : Membership(member),
      signals(allSignals),
      journal(ownSignals(), rank, ranks()),
      site(Site::of(member.memory, ranks(), device())),
      signalsOnDevice_(site->pin(signals.pages)),
      mirror_(reinterpret_cast<Mirror*>(site->hold(driver().allocate(sizeof(Mirror), 0)))) {
  site->createEvents(rank);
  ownSignals().position.released = ownSignals().replayPosition.released = Flag::kOpenWhileHealthy;
}

void Station::add(FlagAction::Kind kind, const void* word, std::uint64_t value) {
  actions_.push_back({kind, const_cast<std::byte*>(onDevice(static_cast<const std::byte*>(word))), value});
}

// Only a group that waits on its stream goes into the journal.
const Journal::Entry& Station::entry(bool gated) {
  if (entry_) return *entry_;
  entry_ = journal.add(calls, capture != 0, gated);
  gated_ = gated;
  if (entry_->keep) driver().keepWithGraph(stream, entry_->keep);
  if (gated) add(FlagAction::Write, entry_->position, entry_->note | Flag::kReady);
  return *entry_;
}

void Station::say(Flag& flag, std::uint32_t state) {
  entry(true);
  add(FlagAction::Write, &flag, state);
}

void Station::await(Flag& flag, std::uint32_t state) {
  entry(true);
  add(FlagAction::Await, &flag, state);
}

void Station::awaitCount(const std::atomic<std::uint64_t>& count, std::uint64_t least) {
  if (actions_.empty()) add(FlagAction::Write, entry(false).position, entry(false).note | Flag::kReady);
  add(FlagAction::AwaitCount, &count, least);
}

void Station::enrol(ResidentLinks& links, bool isLastKernel) {
  const Journal::Entry& group = entry(false);
  links.position = reinterpret_cast<std::uint32_t*>(onDevice(group.position));
  links.stateInside = group.note | Flag::kReady;
  links.stateAfter = group.note | (isLastKernel ? Flag::kPassed : 0);
}

void Station::endGroup() {
  if (entry_ && gated_) {
    add(FlagAction::Await, entry_->position, Flag::kDone);
    add(FlagAction::Write, entry_->position, entry_->note | Flag::kPassed);
  }
  entry_.reset();
  flush();
}

void Station::flush() {
  if (actions_.empty()) return;
  applying_.clear();
  applying_.swap(actions_);  // So that a failure does not leave them for the next group.
  driver().apply(stream, applying_);
}

void Station::launch(Kernel kernel, Grid grid, const void* work) {
  flush();
  driver().launch(stream, kernel, grid, work);
}

int Station::blocksFor(std::size_t bytes, int rows) const {
  const std::size_t most = kWaves * kBlocksPerMultiprocessor * layout[rank].multiprocessors / rows;
  return static_cast<int>(std::max<std::size_t>(1, std::min(most, divideUp(bytes, kBlockThreads * kVectorBytes))));
}

FailedWord Station::failedWordFor(Grid grid, bool withFactors, const Order* order) {
  if (grid.blocks * grid.rows <= kMostBlocksWithoutMirror && !withFactors) return failedWord();
  const FetchWork work{mirror_, failedWord(), withFactors ? onDevice(signals.factors.data()) : nullptr, order};
  launch(Kernel::Fetch, {1}, &work);
  return &mirror_->failed;
}

void Station::launchServe(ServeWork& work, bool afterWait, bool publishedFactors) {
  if (work.shape.bytes == 0) return;
  const int rows = crossingCount(work.shape, work.ranks);
  const Grid grid{blocksFor(work.shape.bytes, rows), rows};
  work.failed = afterWait ? failedWordFor(grid, publishedFactors) : nullptr;
  launch(Kernel::Serve, grid, &work);
}

void Station::launchOrdered(int blocks) {
  OrderedWork work{onDevice(&ownSignals().order), nullptr};
  work.failed = failedWordFor({blocks}, false, work.order);
  if (work.failed != failedWord()) work.order = &mirror_->order;
  launch(Kernel::Ordered, {blocks}, &work);
}

void Station::launchCopies(std::span<const Copy> copies) {
  CopyWork work{};
  while (!copies.empty()) {
    int rows = 0;
    std::size_t largest = 0;
    for (; !copies.empty() && rows < std::ssize(work.copies); copies = copies.subspan(1)) {
      if (copies[0].bytes == 0) continue;
      work.copies[rows++] = copies[0];
      largest = std::max(largest, copies[0].bytes);
    }
    if (rows == 0) return;
    const Grid grid{blocksFor(largest, rows), rows};
    work.failed = failedWordFor(grid);
    launch(Kernel::Copy, grid, &work);
  }
}

void Station::publishFactor(const Call& call) {
  flush();
  driver().copy(stream, &signals.factors[rank], call.factor.address, elementBytes(call.shape.type));
}

}  // namespace tutti::gpu
