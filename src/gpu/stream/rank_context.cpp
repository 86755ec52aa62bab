#include "gpu/stream/rank_context.h"

#include <algorithm>

#include "gpu/stream/vector_kernel_choice.h"

namespace tutti::gpu {
namespace {

// Many short blocks end together, where a few long ones would leave the device half idle at the end.
constexpr std::size_t kBlocksPerSlot = 32;
// From here on, sweeping a copy repays a launch of its own.
constexpr std::size_t kLeastVectorCopyBytes = 32 * kMiB;

constinit std::atomic<bool> siblingsSeen = false;

bool hasGpuToItself(const Membership& world) {
  for (int peer = 0; peer < world.layout.ranks(); ++peer) {
    const PeerInfo& peerInfo = world.layout[peer];
    if (peer != world.rank && peerInfo.onGpu && peerInfo.gpu == world.layout[world.rank].gpu) return false;
  }
  return true;
}

}  // namespace

RankContext::RankContext(const Membership& member, const Membership& world, const Flags& allFlags)
    : Membership(member),
      worldRank(world.rank),
      worldRanks(world.layout.ranks()),
      crowding(world.layout.crowdingOf(world.rank)),
      hasSiblings(world.layout.ranksInProcessOf(world.rank) > 1),
      poisonsInStream(hasGpuToItself(world) || driver().hardwareQueues() == 1),
      flags(allFlags),
      inFlightTracker(std::make_shared<InFlightTracker>(ownFlags(), worldRank, worldRanks)),
      processResources(ProcessResources::of(member.memory, ranks(), device())),
      flagsOnDevice_(processResources->pin(flags.pages)),
      mirror_(reinterpret_cast<Mirror*>(processResources->hold(driver().allocate(sizeof(Mirror), 0)))) {
  processResources->createEvents(rank);
  ownFlags().position.overrides = Flag::kHealthy;
  if (hasSiblings) siblingsSeen = true;
}

bool RankContext::anyHasHadSiblings() { return siblingsSeen; }

int RankContext::ranksInContext() const {
  int count = 0;
  for (int peer = 0; peer < ranks(); ++peer) count += sharesContextWith(peer) ? 1 : 0;
  return count;
}

void RankContext::add(FlagAction::Kind kind, const void* word, std::uint64_t value) {
  actions_.push_back({kind, const_cast<std::byte*>(onDevice(static_cast<const std::byte*>(word))), value});
}

void RankContext::addAwait(Flag& flag, std::uint32_t state, std::uint32_t overrides) {
  add(FlagAction::Await, &flag, state | std::uint64_t{overrides} << 32);
}

// Only a group that waits on its stream goes into the in-flight tracker.
void RankContext::enter(Form form) {
  if (form_ != Form::Unseen) return;
  const InFlightTracker::Entry entry =
      inFlightTracker->add(calls, capture != 0, form != Form::Ungated && !poisonsInStream);
  tag_ = entry.tag;
  form_ = form;
  if (entry.keep) driver().keepWithGraph(stream, entry.keep);
  if (form == Form::Gated) writePosition(Flag::kReady);
}

void RankContext::write(Flag& flag, std::uint32_t state) {
  enter(Form::Gated);
  add(FlagAction::Write, &flag, state);
}

void RankContext::await(Flag& flag, std::uint32_t state) {
  enter(Form::Gated);
  addAwait(flag, state, Flag::kReleased);
}

void RankContext::postAlone() {
  enter(Form::Posted);
  add(FlagAction::Write, &ownFlags().collective, tag_ | Flag::kReady | Flag::kAtGate);
}

// Its flag loses the note, and the group goes on as a gated one.
void RankContext::serveAfterAll() {
  add(FlagAction::Write, &ownFlags().collective, Flag::kReady);
  form_ = Form::Gated;
  writePosition(Flag::kReady);
}

void RankContext::awaitPostAlone(Flag& flag) {
  if (form_ == Form::Unseen) {
    enter(Form::Ungated);
    writePosition(Flag::kReady);
  }
  addAwait(flag, Flag::kReady, Flag::kReleased);
}

void RankContext::awaitCount(const std::atomic<std::uint64_t>& count, std::uint64_t least) {
  enter(Form::Ungated);
  if (actions_.empty()) writePosition(Flag::kReady);
  add(FlagAction::AwaitCount, &count, least);
}

void RankContext::attachPosition(ResidentLinks& links, bool isLastKernel) {
  enter(Form::Ungated);
  links.position = reinterpret_cast<std::uint32_t*>(onDevice(&ownFlags().position));
  links.stateInside = tag_ | Flag::kReady;
  links.stateAfter = tag_ | (isLastKernel ? Flag::kPassed : 0);
}

void RankContext::beginPeerAccess() {
  enter(Form::Gated);
  const auto told =
      std::ranges::find(actions_, reinterpret_cast<std::byte*>(onDevice(&ownFlags().position)), &FlagAction::flag);
  if (told == actions_.end()) return writePosition(Flag::kReady | Flag::kAccessesPeers);
  told->value |= Flag::kAccessesPeers;
}

bool RankContext::endGroup() {
  const Form form = std::exchange(form_, Form::Unseen);
  if (form == Form::Gated) {
    writePosition(Flag::kReady | Flag::kAtGate);
    addAwait(ownFlags().position, Flag::kDone, Flag::kHealthy | Flag::kAbandoned);
    if (!poisonsInStream || !launchPoison(&ownFlags().position)) writePosition(Flag::kPassed);
  } else if (form == Form::Posted) {
    addAwait(ownFlags().collective, Flag::kDone, Flag::kAbandoned);
    if (poisonsInStream && !launchPoison(&ownFlags().collective)) {
      add(FlagAction::Write, &ownFlags().collective, tag_ | Flag::kPassed);
    }
  }
  flush();
  return form != Form::Unseen;
}

// Peers may have been told that the buffers are ready, so the stream must not get to its gate before that has closed.
void RankContext::failGroup() {
  if (form_ == Form::Gated) addAwait(ownFlags().collective, 0, Flag::kReleased);
  if (form_ == Form::Ungated) writePosition(Flag::kPassed);
  endGroup();
  launchPoison(nullptr);
}

bool RankContext::launchPoison(Flag* gate) {
  PoisonWork work{};
  work.gate = gate != nullptr ? reinterpret_cast<std::uint64_t*>(onDevice(gate)) : nullptr;
  work.failedBit = Flag::kPoison;
  for (const Call& call : calls) {
    for (const PoisonRanges::Part& part : poisonRangesOf(call, worldRank, worldRanks).parts) {
      if (part.bytes == 0) continue;
      PoisonRanges::Part& latest = work.outputs[std::max(work.count - 1, 0)];
      if (work.count > 0 && latest.start + latest.bytes == part.start) {
        latest.bytes += part.bytes;
        continue;
      }
      if (work.count == std::ssize(work.outputs)) {
        launch(Kernel::Poison, {1}, &work);
        work.count = 0;
      }
      work.outputs[work.count++] = part;
    }
  }
  if (work.count == 0) return false;
  work.stateAfter = gate != nullptr ? Flag::kPassed : 0;
  launch(Kernel::Poison, {1}, &work);
  return true;
}

void RankContext::flush() {
  if (actions_.empty()) return;
  applying_.clear();
  applying_.swap(actions_);  // So that a failure does not leave them for the next group.
  driver().apply(stream, applying_);
}

void RankContext::launch(Kernel kernel, Grid grid, const void* work) {
  flush();
  driver().launch(stream, kernel, grid, work);
}

int RankContext::blocksFor(std::size_t bytes, int rows) const {
  const std::size_t most =
      kBlocksPerSlot * kThreadsPerMultiprocessor / kBlockThreads * layout[rank].multiprocessors / rows;
  return static_cast<int>(std::max<std::size_t>(1, std::min(most, divideUp(bytes, kBlockThreads * kVectorBytes))));
}

FailedWord RankContext::mirrorFailedWord(bool withFactors, const WorkDescriptor* descriptor) {
  const FetchWork work{mirror_, failedWord(), withFactors ? onDevice(flags.factors.data()) : nullptr, descriptor};
  launch(Kernel::Fetch, {1}, &work);
  return &mirror_->failed;
}

FailedWord RankContext::failedWordFor(Grid grid, bool withFactors, const WorkDescriptor* descriptor) {
  return grid.blocks * grid.rows == 1 && !withFactors ? failedWord() : mirrorFailedWord(withFactors, descriptor);
}

Grid RankContext::gridFor(const CopyReduceWork& work) const {
  const int rows = copyReduceCount(work.shape, work.ranks);
  return {blocksFor(work.shape.bytes, rows), rows};
}

CompletionWork RankContext::answerTo(std::uint32_t completed, FailedWord failed) const {
  const auto lowByte = [&](Flag& flag) { return reinterpret_cast<std::uint8_t*>(onDevice(&flag)); };
  const bool ungated = form_ == Form::Ungated;
  return {failed,
          lowByte(flags.ranks[0].collective),
          sizeof(RankFlags),
          completed,
          Flag::kDone | Flag::kPassed,
          static_cast<std::uint8_t>(ungated ? Flag::kPassed : Flag::kReady),
          lowByte(ownFlags().position),
          ungated ? poisonRangesOf(calls[0], rank, ranks()) : PoisonRanges{}};
}

void RankContext::launchServe(CopyReduceWork& work, bool afterWait, std::uint32_t completed, bool publishedFactors) {
  if (work.shape.bytes == 0 && !afterWait) return;
  const Grid grid = gridFor(work);
  work.completion = afterWait ? answerTo(completed, failedWordFor(grid, publishedFactors)) : CompletionWork{};
  if (!launchCopyReduces(work, grid) && afterWait) launch(Kernel::Completion, {1}, &work.completion);
}

void RankContext::launchWithoutCompletion(CopyReduceWork work, FailedWord failed) {
  work.completion = {};
  work.completion.failed = failed;
  launchCopyReduces(work, gridFor(work));
}

void RankContext::launchCompletion(FailedWord failed, std::uint32_t completed) {
  const CompletionWork work = answerTo(completed, failed);
  launch(Kernel::Completion, {1}, &work);
}

bool RankContext::launchCopyReduces(const CopyReduceWork& work, Grid grid) {
  const bool answers = work.completion.failed != nullptr && grid.blocks * grid.rows == 1;
  const std::optional<VectorLaunch> sweep = answers ? std::nullopt : vectorLaunchFor(work, cacheBytes_);
  if (!sweep) {
    launch(Kernel::CopyReduce, grid, &work);
    return answers;
  }
  launch(sweep->kernel, sweep->grid, &sweep->work);
  const std::size_t swept = sweep->work.shape.bytes;
  if (swept == work.shape.bytes) return false;
  CopyReduceWork tail = work;
  tail.shape.bytes -= swept;
  for (CopyReduceWork::Buffers& buffers : tail.buffers) buffers.skip(swept);
  return launchCopyReduces(tail, {1, grid.rows});
}

void RankContext::launchDescribed(int blocks) {
  DescribedWork work{onDevice(&ownFlags().descriptor), nullptr};
  work.failed = failedWordFor({blocks}, false, work.descriptor);
  if (work.failed != failedWord()) work.descriptor = &mirror_->descriptor;
  launch(Kernel::Described, {blocks}, &work);
}

void RankContext::launchCopies(std::span<const Copy> copies) {
  CopyWork work{};
  FailedWord mirrored = nullptr;
  while (!copies.empty()) {
    int rows = 0;
    std::size_t largest = 0;
    for (; !copies.empty() && rows < std::ssize(work.copies); copies = copies.subspan(1)) {
      const Copy& copy = copies[0];
      if (copy.bytes >= kLeastVectorCopyBytes) {
        if (mirrored == nullptr) mirrored = mirrorFailedWord();
        launchWithoutCompletion({{copy.bytes, Collective::Local}, 1, {}, {{{copy.from, copy.to, 0, {}}}}}, mirrored);
      } else if (copy.bytes != 0) {
        work.copies[rows++] = copy;
        largest = std::max(largest, copy.bytes);
      }
    }
    if (rows == 0) return;
    const Grid grid{blocksFor(largest, rows), rows};
    work.failed = failedWordFor(grid);
    launch(Kernel::Copy, grid, &work);
  }
}

void RankContext::publishFactor(const Call& call) {
  flush();
  driver().copy(stream, &flags.factors[rank], call.factor.address, elementBytes(call.shape.type));
}

}  // namespace tutti::gpu
