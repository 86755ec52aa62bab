#include "program.h"

#include <algorithm>
#include <numeric>

#include "suite.h"

namespace conformance {
namespace {

constexpr int kMaxStepCalls = 8;
constexpr size_t kMaxSplits = 3;
// A call that takes an earlier one's result is checked element by element.
constexpr size_t kMaxChainedBytes = 160 * kKiB;

class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(seed) {}
  uint64_t next() { return state_ = mix(state_, 0); }
  int below(size_t limit) { return static_cast<int>(next() % limit); }
  bool oneIn(size_t limit) { return below(limit) == 0; }

 private:
  uint64_t state_;
};

Call randomCall(Dice& dice, int ranks, bool preferMessages) {
  const std::vector<Kind> kinds = allCollectives();
  Call call;
  call.kind = dice.below(4) < (preferMessages ? 2 : 1) ? Kind::Message : kinds[dice.below(kinds.size())];
  if (dice.oneIn(10)) call.kind = dice.oneIn(2) ? Kind::Shift : Kind::AlltoAllv;
  if (dice.oneIn(32)) call.kind = Kind::Barrier;
  call.type = allTypes()[dice.below(ncclNumTypes)];
  const size_t bytes = dice.below(size_t{16} << dice.below(17)) / (hasBlocks(call.kind) ? ranks : 1);
  call.count = call.kind == Kind::Barrier || dice.oneIn(16) ? 0 : bytes / widthOf(call.type);
  call.root = dice.below(ranks);
  call.peer = dice.below(ranks);
  call.inPlace = dice.oneIn(2);
  call.outOfPlaceRanks = dice.oneIn(3) ? dice.next() & 0xff : 0;
  call.misaligned = dice.oneIn(2);
  call.withConfig = dice.oneIn(8);
  call.seed = dice.next();
  return call;
}

// Cuts the call's count until its buffer fits in the earlier call's on every rank. Returns whether any is left.
bool fitInto(Call& call, const Call& earlier, Reuse reuse) {
  const auto ranks = static_cast<int>(call.members.size());
  const auto fits = [&] {
    for (int rank = 0; rank < ranks; ++rank) {
      const Part before(earlier, rank, ranks);
      const Part part(call, rank, ranks);
      if (reuse == Reuse::ReadsOutput ? part.sendLength() > before.recvLength()
                                      : part.recvLength() > before.sendLength())
        return false;
    }
    return true;
  };
  call.count = std::min(earlier.count, kMaxChainedBytes / widthOf(call.type) / (hasBlocks(call.kind) ? ranks : 1));
  while (call.count > 0 && !fits()) call.count /= 2;
  return call.count > 0;
}

// Makes the call use a buffer of the one before it, where that is possible.
void chain(Call& call, const Call& earlier, Dice& dice) {
  // The bits of a NaN are not promised, so a later call's result could not be predicted.
  if (isFloat(earlier.type) || earlier.reuse == Reuse::OverwritesInput) return;
  if (call.kind == Kind::Barrier || call.kind == Kind::Bcast || earlier.kind == Kind::Bcast) return;
  // In a group, a receive into what a send reads is a race.
  const bool mayOverwrite =
      earlier.reuse == Reuse::None && !earlier.inPlace && !(isTransfer(call.kind) && isTransfer(earlier.kind));
  const Reuse reuse = mayOverwrite && dice.oneIn(3) ? Reuse::OverwritesInput : Reuse::ReadsOutput;
  Call chained = call;
  chained.type = earlier.type;
  chained.inPlace = false;
  if (earlier.kind == Kind::Message && reuse == Reuse::ReadsOutput) chained.root = earlier.peer;
  // The gaps between an in-place call's uneven blocks hold input, which is not part of its result.
  if ((earlier.inPlace && isUneven(earlier.kind)) || !fitInto(chained, earlier, reuse)) return;
  chained.reuse = reuse;
  if (reuse == Reuse::ReadsOutput) chained.inputs = resultsOf(earlier);
  call = std::move(chained);
}

class Generator {
 public:
  explicit Generator(int ranks) : drafts_(ranks) {
    program_.actions.resize(ranks);
    std::vector<int>& world = program_.members.emplace_back(ranks);
    std::iota(world.begin(), world.end(), 0);
  }

  void addStep(uint64_t number) {
    Dice dice(number);
    if (dice.oneIn(6) && program_.splits.size() < kMaxSplits) return addSplit(dice);
    const bool together = configuration().layout == Layout::Grouped || dice.oneIn(3);
    const auto first = static_cast<int>(program_.calls.size());
    const int count = dice.oneIn(4) ? 1 : 1 + dice.below(kMaxStepCalls);
    for (int made = 0; made < count; ++made) addCall(dice, count > 1, together && made > 0);
    for (int rank = 0; rank < ranks(); ++rank) {
      Dice own(mix(number, rank));
      std::vector<int> calls;
      for (int call = first; call < first + count; ++call) {
        if (takesPart(rank, call)) calls.push_back(call);
      }
      if (together) {
        finishDraft(rank);
        program_.actions[rank].push_back(groupOf(calls, own, true));
      } else {
        for (const int call : calls) addToDraft(rank, call, own);
      }
    }
  }

  Program finish() {
    for (int rank = 0; rank < ranks(); ++rank) finishDraft(rank);
    return std::move(program_);
  }

 private:
  // The calls that a rank has gathered for its next action. They may come from several steps.
  struct Draft {
    Action::Way way = Action::Directly;
    std::vector<int> calls;
    uint64_t seed = 0;
  };

  int ranks() const { return static_cast<int>(drafts_.size()); }
  const Call& callAt(int index) const { return program_.calls[index]; }
  bool takesPart(int rank, int call) const { return std::ranges::count(callAt(call).members, rank) != 0; }
  bool isChainedTransfer(int call) const {
    return call > 0 && call < std::ssize(program_.calls) && callAt(call).reuse != Reuse::None &&
           isTransfer(callAt(call).kind) && isTransfer(callAt(call - 1).kind);
  }

  void addSplit(Dice& dice) {
    Split split{dice.below(program_.members.size()), {}, {}, {}};
    const std::vector<int> parent = program_.members[split.parent];
    const int colors = 1 + dice.below(2);
    for (size_t rank = 0; rank < parent.size(); ++rank) {
      split.colors.push_back(dice.oneIn(8) ? NCCL_SPLIT_NOCOLOR : dice.below(colors));
      split.keys.push_back(dice.below(4) - 1);
    }
    std::vector<int> byKey(parent.size());
    std::iota(byKey.begin(), byKey.end(), 0);
    std::ranges::stable_sort(byKey, {}, [&](int rank) { return split.keys[rank]; });
    split.children.assign(parent.size(), Program::kNone);
    for (int color = 0; color < colors; ++color) {
      std::vector<int> child;
      for (const int rank : byKey) {
        if (split.colors[rank] != color) continue;
        child.push_back(parent[rank]);
        split.children[rank] = static_cast<int>(program_.members.size());
      }
      if (!child.empty()) program_.members.push_back(child);
    }
    for (int rank = 0; rank < ranks(); ++rank) {
      finishDraft(rank);
      program_.actions[rank].push_back(
          {.statements = {{Statement::SplitComm, static_cast<int>(program_.splits.size())}}});
    }
    program_.splits.push_back(std::move(split));
  }

  void addCall(Dice& dice, bool preferMessages, bool sharesGroup) {
    const bool continues = !program_.calls.empty() && dice.oneIn(2);
    const int comm = continues ? program_.commOfCall.back() : dice.below(program_.members.size());
    Call call = randomCall(dice, static_cast<int>(program_.members[comm].size()), preferMessages);
    call.members = program_.members[comm];
    // On a GPU such a collective would follow the transfer on some ranks, and overtake it on the others.
    const bool couldDeadlock =
        configuration().gpu() && sharesGroup && isTransfer(program_.calls.back().kind) && mayOvertake(call.kind);
    if (continues && !couldDeadlock) chain(call, program_.calls.back(), dice);
    const std::vector<Op> ops = opsFor(call.type);
    call.op = ops[dice.below(ops.size())];
    program_.calls.push_back(std::move(call));
    program_.commOfCall.push_back(comm);
  }

  static bool mayOvertake(Kind kind) { return !isTransfer(kind) && kind != Kind::AlltoAllv; }
  // A tuttiCall_t has one count, and an operator cannot be made while requests are under way.
  static bool hasDescription(const Call& call) {
    return !isUneven(call.kind) && !(reduces(call.kind) && isPreMul(call.op));
  }

  // Whether the call can join the draft, whatever the other ranks make of it.
  bool mayJoin(const Draft& draft, int index) const {
    const Call& call = callAt(index);
    const bool sameComm = program_.commOfCall[draft.calls.back()] == program_.commOfCall[index];
    if (draft.way != Action::Directly && !hasDescription(call)) return false;
    if (draft.way == Action::AsRequests) return call.reuse == Reuse::None;
    if (draft.way == Action::ByEnqueue && (!sameComm || isChainedTransfer(index))) return false;
    if (!configuration().gpu()) return true;
    // A GPU takes a group's communicators in an order of its own, and lets collectives overtake transfers.
    return sameComm && !(mayOvertake(call.kind) && isTransfer(callAt(draft.calls.back()).kind));
  }

  void addToDraft(int rank, int index, Dice& dice) {
    Draft& draft = drafts_[rank];
    if (!draft.calls.empty() && (dice.oneIn(3) || !mayJoin(draft, index))) finishDraft(rank);
    if (draft.calls.empty()) {
      draft.way = Action::Directly;
      if (hasDescription(callAt(index)) && dice.oneIn(configuration().gpu() ? 6 : 2))
        draft.way = configuration().gpu() || dice.oneIn(4) ? Action::ByEnqueue : Action::AsRequests;
      draft.seed = dice.next();
    }
    draft.calls.push_back(index);
  }

  void finishDraft(int rank) {
    Draft& draft = drafts_[rank];
    if (draft.calls.empty()) return;
    Dice dice(draft.seed);
    Action action{draft.way, {}, draft.seed};
    if (draft.way == Action::Directly && (draft.calls.size() > 1 || dice.oneIn(4))) {
      action = groupOf(draft.calls, dice, !configuration().gpu());
    } else {
      for (const int call : draft.calls) action.statements.push_back({Statement::Issue, call});
    }
    program_.actions[rank].push_back(std::move(action));
    draft.calls.clear();
  }

  // A rank may make all its sends first, or all its receives, unless the order decides what matches or what is read.
  Action groupOf(const std::vector<int>& calls, Dice& dice, bool mayReorder) const {
    const bool orderMatters = std::ranges::any_of(
        calls, [&](int call) { return callAt(call).kind == Kind::AlltoAllv || callAt(call).reuse != Reuse::None; });
    std::vector<Half> passes = {Half::Both};
    if (mayReorder && !orderMatters && !dice.oneIn(3))
      passes = dice.oneIn(2) ? std::vector{Half::Sends, Half::Receives} : std::vector{Half::Receives, Half::Sends};
    Action action{.statements = {{Statement::GroupStart}}};
    int depth = 1;
    const auto start = [&] {
      action.statements.push_back({Statement::GroupStart});
      ++depth;
    };
    const auto end = [&] {
      action.statements.push_back({Statement::GroupEnd});
      --depth;
    };
    for (const Half half : passes) {
      for (const int call : calls) {
        if (half == Half::Receives && !isTransfer(callAt(call).kind)) continue;
        // A send follows the receive that fills its buffer only if each has an inner group.
        const bool ownGroup = isChainedTransfer(call) || isChainedTransfer(call + 1);
        if (depth < 4 && dice.oneIn(5)) start();
        if (ownGroup) start();
        action.statements.push_back({Statement::Issue, call, half});
        if (ownGroup) end();
        if (depth > 1 && dice.oneIn(3)) end();
      }
    }
    while (depth > 0) end();
    return action;
  }

  Program program_;
  std::vector<Draft> drafts_;
};

std::string listOf(const std::vector<int>& numbers) {
  std::string text;
  for (const int number : numbers) text.append(" ").append(std::to_string(number));
  return text;
}

std::string describe(const Action& action) {
  std::string text = action.way == Action::AsRequests  ? " requests("
                     : action.way == Action::ByEnqueue ? " enqueue("
                                                       : "";
  for (const Statement& statement : action.statements) {
    if (statement.kind == Statement::GroupStart || statement.kind == Statement::GroupEnd) {
      text += statement.kind == Statement::GroupStart ? " {" : " }";
      continue;
    }
    text.append(statement.kind == Statement::SplitComm ? " split" : " ").append(std::to_string(statement.index));
    if (statement.half != Half::Both) text += statement.half == Half::Sends ? ".send" : ".recv";
  }
  return action.way == Action::Directly ? text : text + " )";
}

}  // namespace

Program programFrom(const std::vector<uint64_t>& numbers, int ranks) {
  Generator generator(ranks);
  for (const uint64_t number : numbers) generator.addStep(number);
  return generator.finish();
}

std::string describe(const Program& program) {
  std::string text;
  for (size_t comm = 0; comm < program.members.size(); ++comm)
    text += "comm " + std::to_string(comm) + ": ranks" + listOf(program.members[comm]) + "\n";
  for (size_t index = 0; index < program.splits.size(); ++index) {
    const Split& split = program.splits[index];
    text += "split" + std::to_string(index) + ": of comm " + std::to_string(split.parent) + ", colors" +
            listOf(split.colors) + ", keys" + listOf(split.keys) + "\n";
  }
  for (size_t call = 0; call < program.calls.size(); ++call) {
    text += "call " + std::to_string(call) + ": on comm " + std::to_string(program.commOfCall[call]) + ", " +
            describe(program.calls[call]) + "\n";
  }
  for (size_t rank = 0; rank < program.actions.size(); ++rank) {
    text += "rank " + std::to_string(rank) + ":";
    for (const Action& action : program.actions[rank]) text += describe(action);
    text += "\n";
  }
  return text;
}

}  // namespace conformance
