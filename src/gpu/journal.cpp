#include "gpu/journal.h"

namespace tutti::gpu {
namespace {

constexpr std::uint32_t noteIn(std::uint32_t state) { return state >> Flag::kNoteShift << Flag::kNoteShift; }

}  // namespace

Journal::Entry Journal::add(std::span<const Call> calls, bool captured, bool withOutputs) {
  const std::lock_guard lock(mutex_);
  lastNote_ += 1U << Flag::kNoteShift;
  if (captured) {
    const auto group = std::make_shared<Group>();
    describe(*group, calls, withOutputs);
    group->kinds |= kInGraph;
    while (!captured_.empty() && captured_.begin()->second.expired()) captured_.erase(captured_.begin());
    captured_[lastNote_] = group;
    return {&signals_.replayPosition, lastNote_, group};
  }
  forgetPassed();
  if (spare_.empty()) spare_.emplace_back();
  describe(eager_.emplace_back(std::move(spare_.back())), calls, withOutputs);
  spare_.pop_back();
  return {&signals_.position, lastNote_, nullptr};
}

void Journal::describe(Group& group, std::span<const Call> calls, bool withOutputs) {
  group = {.note = lastNote_, .outputs = std::move(group.outputs)};
  group.outputs.clear();
  for (const Call& call : calls) {
    group.kinds |= kindOf(call.shape);
    if (call.shape.isTransfer()) group.peers |= std::uint64_t{1} << call.shape.peer;
    if (call.shape.isCollective()) {
      group.peers = ~std::uint64_t{0};
      if (group.firstCollective == 0) group.firstCollective = call.number;
      group.lastCollective = call.number;
    }
    const Spoilage spoilage = spoilageOf(call, rank_, ranks_);
    for (const int side : {0, 1}) {
      if (withOutputs && spoilage.bytes[side] != 0)
        group.outputs.emplace_back(spoilage.starts[side], spoilage.bytes[side]);
    }
  }
}

void Journal::forgetPassed() {
  const std::uint32_t state = signals_.position.state;
  while (!eager_.empty()) {
    const auto ahead = static_cast<std::int32_t>(noteIn(state) - eager_.front().note);
    if (ahead < 0 || (ahead == 0 && (state & Flag::kPassed) == 0)) return;
    spare_.push_back(std::move(eager_.front()));
    eager_.pop_front();
  }
}

const Journal::Group* Journal::find(const Flag& position, std::uint32_t state,
                                    std::shared_ptr<const Group>& held) const {
  if ((state & Flag::kReady) == 0) return nullptr;
  if (&position == &signals_.position) {
    return !eager_.empty() && eager_.front().note == noteIn(state) ? &eager_.front() : nullptr;
  }
  if (const auto found = captured_.find(noteIn(state)); found != captured_.end()) held = found->second.lock();
  return held.get();
}

StreamPosition Journal::position() {
  const std::lock_guard lock(mutex_);
  forgetPassed();
  StreamPosition result;
  const Group* current = nullptr;
  std::shared_ptr<const Group> held;
  for (Flag* position : {&signals_.position, &signals_.replayPosition}) {
    std::uint32_t state = position->state;
    if (current != nullptr || (current = find(*position, state, held)) == nullptr) continue;
    // The stream's next write clears the mark, even if it replays the same group.
    result = {current->kinds, (state & Flag::kSeen) == 0, current->peers};
    position->state.compare_exchange_strong(state, state | Flag::kSeen);
  }
  for (const Group& group : eager_) {
    if (group.firstCollective == 0) continue;
    result.collectivesReached = &group == current ? group.lastCollective : group.firstCollective - 1;
    break;
  }
  return result;
}

std::vector<std::span<std::byte>> Journal::outputsAt(const Flag& position, std::uint32_t state) {
  const std::lock_guard lock(mutex_);
  forgetPassed();
  std::shared_ptr<const Group> held;
  const Group* group = find(position, state, held);
  return group != nullptr ? group->outputs : std::vector<std::span<std::byte>>();
}

bool Journal::allPassed() {
  const std::lock_guard lock(mutex_);
  forgetPassed();
  return eager_.empty() && !signals_.replayPosition.isReady();
}

}  // namespace tutti::gpu
