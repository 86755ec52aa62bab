#include "gpu/stream/in_flight_tracker.h"

#include <algorithm>

#include "base/expired.h"

namespace tutti::gpu {
namespace {

constexpr std::uint32_t kEager = 1U << Flag::kNoteShift;
constexpr std::uint32_t kCaptured = 2U << Flag::kNoteShift;
constexpr int kCountShift = Flag::kNoteShift + 2;

constexpr std::uint32_t noteIn(std::uint32_t state) { return state >> Flag::kNoteShift << Flag::kNoteShift; }

}  // namespace

InFlightTracker::Entry InFlightTracker::add(std::span<const Call> calls, bool captured, bool withOutputs) {
  const std::lock_guard lock(mutex_);
  if (captured) {
    dropExpired(captured_, capturedKept_, [](const auto& group) { return group.expired(); });
    std::uint32_t note = 0;
    do {
      note = ++capturedCount_ << kCountShift | kCaptured;
    } while (!captured_[note].expired());
    const auto group = std::make_shared<Group>();
    describe(*group, note, calls, withOutputs);
    group->kinds |= kInGraph;
    captured_[note] = group;
    return {note, group};
  }
  forgetPassed();
  if (spare_.empty()) spare_.emplace_back();
  describe(spare_.back(), ++eagerCount_ << kCountShift | kEager, calls, withOutputs);
  eager_.push_back(std::move(spare_.back()));
  spare_.pop_back();
  return {eager_.back().note, nullptr};
}

void InFlightTracker::describe(Group& group, std::uint32_t note, std::span<const Call> calls, bool withOutputs) const {
  group = {.note = note, .outputs = std::move(group.outputs)};
  group.outputs.clear();
  for (const Call& call : calls) {
    group.kinds |= kindOf(call.shape);
    if (call.shape.isTransfer()) {
      group.peers |= std::uint64_t{1} << call.shape.peer % 64;
      if (group.firstTransfer == 0) group.firstTransfer = call.number;
    }
    if (call.shape.isCollective()) {
      group.peers = ~std::uint64_t{0};
      if (group.firstCollective == 0) group.firstCollective = call.number;
      group.lastCollective = call.number;
    }
    if (!withOutputs) continue;
    for (const PoisonRanges::Part& part : poisonRangesOf(call, rank_, ranks_).parts) {
      if (part.bytes != 0) group.outputs.emplace_back(part.start, part.bytes);
    }
  }
}

void InFlightTracker::forgetPassed() {
  for (const Flag* position : signals_.positions()) {
    const std::uint32_t state = position->state;
    if (eager_.empty() || (state & kEager) == 0) continue;
    // Notes wrap, and one that is not among those remembered is from long ago.
    const std::size_t index = (noteIn(state) - eager_.front().note) >> kCountShift;
    if (index >= eager_.size()) continue;
    for (std::size_t passed = index + ((state & Flag::kPassed) != 0 ? 1 : 0); passed > 0; --passed) {
      spare_.push_back(std::move(eager_.front()));
      eager_.pop_front();
    }
  }
}

const InFlightTracker::Group* InFlightTracker::find(std::uint32_t state, std::shared_ptr<const Group>& held) const {
  if (!isInside(state)) return nullptr;
  if ((state & kEager) != 0) return !eager_.empty() && eager_.front().note == noteIn(state) ? &eager_.front() : nullptr;
  if (const auto found = captured_.find(noteIn(state)); found != captured_.end()) held = found->second.lock();
  return held.get();
}

StreamPosition InFlightTracker::position() {
  const std::lock_guard lock(mutex_);
  forgetPassed();
  StreamPosition result;
  const Group* current = nullptr;
  std::shared_ptr<const Group> held;
  for (Flag* position : signals_.positions()) {
    std::uint32_t state = position->state;
    if (current != nullptr || (current = find(state, held)) == nullptr) continue;
    // The stream's next write clears the mark, even if it replays the same group.
    result = {current->kinds, (state & Flag::kSeen) == 0, current->peers, current->firstTransfer};
    position->state.compare_exchange_strong(state, state | Flag::kSeen);
  }
  for (const Group& group : eager_) {
    if (group.firstCollective == 0) continue;
    result.collectivesReached = &group == current ? group.lastCollective : group.firstCollective - 1;
    break;
  }
  return result;
}

std::vector<std::span<std::byte>> InFlightTracker::outputsAt(std::uint32_t state) {
  const std::lock_guard lock(mutex_);
  forgetPassed();
  std::shared_ptr<const Group> held;
  const Group* group = find(state, held);
  return group != nullptr ? group->outputs : std::vector<std::span<std::byte>>();
}

bool InFlightTracker::hasQueuedOutputs() {
  const std::lock_guard lock(mutex_);
  forgetPassed();
  const auto hasOutputs = [](const Group& group) { return !group.outputs.empty(); };
  return std::ranges::any_of(eager_, hasOutputs) || std::ranges::any_of(signals_.positions(), [&](const Flag* flag) {
           std::shared_ptr<const Group> held;
           const Group* group = find(flag->state, held);
           return group != nullptr && hasOutputs(*group);
         });
}

bool InFlightTracker::isEmpty() {
  if (!allPassed()) return false;
  const std::lock_guard lock(mutex_);
  return std::ranges::all_of(captured_, [](const auto& entry) { return entry.second.expired(); });
}

bool InFlightTracker::allPassed() {
  const std::lock_guard lock(mutex_);
  forgetPassed();
  return eager_.empty() && !isInside(signals_.position.state) && !isInside(signals_.collective.state);
}

}  // namespace tutti::gpu
