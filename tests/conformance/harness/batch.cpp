#include "batch.h"

#include <algorithm>
#include <cstring>

namespace conformance {
namespace {

constexpr size_t kCanaryBytes = 256;
constexpr size_t kDownloadBytes = 4 * kMiB;

std::string describe(const Step& step) {
  std::string text;
  for (size_t i = 0; i < std::min<size_t>(step.size(), 6); ++i)
    text.append(i > 0 ? "; " : "").append(describe(step[i]));
  return step.size() == 1 ? text : "group of " + std::to_string(step.size()) + " {" + text + "}";
}

void issueStep(const Team& team, const std::deque<Batch>& batches, size_t first, const Step& step) {
  const size_t count = step.size();
  // An uneven all-to-all matches in order with sends and receives.
  const bool mayReorder = count > 1 && std::ranges::count(step, Kind::AlltoAllv, &Call::kind) == 0;
  const bool grouped = count > 1 || team.ranks.size() > 1;
  if (grouped) MUST(ncclGroupStart());
  for (size_t member = 0; member < batches.size(); ++member) {
    const Rank& rank = team.ranks[member];
    // In a group, ranks differ in whether they send first, receive first or keep the listed order.
    std::vector<Half> passes = {Half::Both};
    if (const uint64_t order = mix(first, rank.index) % 3; mayReorder && order > 0) {
      passes = order == 1 ? std::vector{Half::Sends, Half::Receives} : std::vector{Half::Receives, Half::Sends};
    }
    for (const Half half : passes) {
      for (size_t i = first; i < first + count; ++i) batches[member].issue(i, rank.comm(), rank.stream(), half);
    }
  }
  if (grouped) MUST(ncclGroupEnd());
}

void runBatch(Team& team, const std::vector<Step>& steps, bool waitForEach) {
  std::vector<Call> calls;
  for (const Step& step : steps) calls.insert(calls.end(), step.begin(), step.end());
  std::deque<Batch> batches;
  for (Rank& rank : team.ranks) batches.emplace_back(rank, calls);
  team.barrier();

  size_t first = 0;
  std::string program = "the wait for:";
  for (const Step& step : steps) {
    const std::string description = describe(step);
    note(description);
    issueStep(team, batches, first, step);
    first += step.size();
    if (waitForEach) {
      for (const Rank& rank : team.ranks) rank.synchronize();
    } else {
      program.append("\n      ").append(description);
    }
  }
  if (!waitForEach) note(program);
  for (const Rank& rank : team.ranks) rank.synchronize();
  note("");
  for (const Batch& batch : batches) batch.verify();
}

}  // namespace

Batch::Batch(Rank& rank, const std::vector<Call>& calls) : rank_(rank) {
  rank.inputs->recycle();
  rank.outputs->recycle();
  for (const Call& call : calls) place(call);
  inputBytes_ = rank.inputs->take(0) - rank.inputs->base();
  outputBytes_ = rank.outputs->take(0) - rank.outputs->base();
  load(0);
}

Part Batch::partIn(const Call& call) const {
  if (call.members.empty()) return {call, rank_.index, rank_.size};
  return {call, static_cast<int>(std::ranges::find(call.members, rank_.index) - call.members.begin()),
          static_cast<int>(call.members.size())};
}

void Batch::place(const Call& call) {
  Entry& entry = entries_.emplace_back(Entry{partIn(call), {}, {}});
  const Part& part = entry.part;
  const size_t width = widthOf(call.type);
  const auto fence = [width](Arena& arena, size_t misalignment, size_t length) {
    const size_t before = kCanaryBytes / width + misalignment;
    const size_t total = before + length + kCanaryBytes / width;
    return Fenced{arena.take(total * width), before, total};
  };
  entry.scalar = rank_.inputs->take(width);
  if (part.inPlace()) {
    const size_t length = std::max(part.sendStart() + part.sendLength(), part.recvStart() + part.recvLength());
    entry.output = fence(*rank_.outputs, part.misalignment(false), length);
    entry.send = entry.output.start + (entry.output.before + part.sendStart()) * width;
    entry.recv = entry.output.start + (entry.output.before + part.recvStart()) * width;
  } else {
    entry.input = fence(*rank_.inputs, part.misalignment(true), part.sendLength());
    entry.output = fence(*rank_.outputs, part.misalignment(false), part.recvLength());
    entry.send = entry.input.start + entry.input.before * width;
    entry.recv = entry.output.start + entry.output.before * width;
  }
  if (call.reuse == Reuse::ReadsOutput) entry.send = entries_.at(entries_.size() - 2).recv;
  if (call.reuse == Reuse::OverwritesInput) entry.recv = entries_.at(entries_.size() - 2).send;
}

void Batch::load(int round) {
  const Arena& inputs = *rank_.inputs;
  const Arena& outputs = *rank_.outputs;
  std::memset(inputs.mirrorOf(inputs.base()), kUntouched, inputBytes_);
  std::memset(outputs.mirrorOf(outputs.base()), kUntouched, outputBytes_);
  for (Entry& entry : entries_) {
    Call call = entry.part.call();
    call.round = round;
    entry.part = partIn(call);
    if (call.reuse != Reuse::ReadsOutput)
      entry.part.writeInput((entry.part.inPlace() ? outputs : inputs).mirrorOf(entry.send));
    entry.part.writeScalar(inputs.mirrorOf(entry.scalar));
  }
  rank_.backend.upload(inputs.base(), inputs.mirrorOf(inputs.base()), inputBytes_, rank_.stream());
  rank_.backend.upload(outputs.base(), outputs.mirrorOf(outputs.base()), outputBytes_, rank_.stream());
  // From here on the mirrors hold what the arenas must hold after the calls.
  for (const Entry& entry : entries_) {
    entry.part.writeResult((entry.part.call().reuse == Reuse::OverwritesInput ? inputs : outputs).mirrorOf(entry.recv));
  }
}

void Batch::issue(size_t call, ncclComm_t comm, cudaStream_t stream, Half half) const {
  const Entry& entry = entries_[call];
  MUST(entry.part.issue(entry.send, entry.recv, entry.scalar, comm, stream, half));
}

std::vector<tuttiCall_t> Batch::descriptionsOf(size_t call) const {
  const Entry& entry = entries_[call];
  return entry.part.descriptions(entry.send, entry.recv);
}

void Batch::issueAll(cudaStream_t stream) const {
  for (size_t call = 0; call < entries_.size(); ++call) {
    note(describe(entries_[call].part.call()));
    issue(call, rank_.comm(), stream);
  }
}

void Batch::verify() const {
  rank_.synchronize();
  verifyArena(*rank_.outputs, outputBytes_, true);
  verifyArena(*rank_.inputs, inputBytes_, false);
}

void Batch::verifyArena(const Arena& arena, size_t bytes, bool ofOutputs) const {
  // Most batches match bit for bit, and a small buffer that stays in the cache is enough to see that.
  const std::byte* expected = arena.mirrorOf(arena.base());
  auto got = std::make_unique_for_overwrite<std::byte[]>(std::min(bytes, kDownloadBytes));
  bool identical = true;
  for (size_t at = 0; at < bytes && identical; at += kDownloadBytes) {
    const size_t part = std::min(bytes - at, kDownloadBytes);
    rank_.backend.download(got.get(), arena.base() + at, part, rank_.stream());
    identical = std::memcmp(got.get(), expected + at, part) == 0;
  }
  if (identical) return;
  if (bytes > kDownloadBytes) {
    got = std::make_unique_for_overwrite<std::byte[]>(bytes);
    rank_.backend.download(got.get(), arena.base(), bytes, rank_.stream());
  }
  for (const Entry& entry : entries_) {
    const Fenced& buffer = ofOutputs ? entry.output : entry.input;
    if (buffer.start == nullptr) continue;
    const Part& part = entry.part;
    const Call& call = part.call();
    const size_t at = buffer.start - arena.base();
    const size_t origin = ((ofOutputs ? entry.recv : entry.send) - buffer.start) / widthOf(call.type);
    const std::string difference = firstDifference(got.get() + at, expected + at, buffer.total, call.type,
                                                   ofOutputs && reduces(call.kind), origin);
    if (difference.empty()) continue;
    fail(describe(call) + " on rank " + std::to_string(rank_.index) + " of " + std::to_string(rank_.size) +
         ", sending " + std::to_string(part.sendLength()) + " at offset " + std::to_string(part.misalignment(true)) +
         ", receiving " + std::to_string(part.recvLength()) + " at offset " + std::to_string(part.misalignment(false)) +
         (ofOutputs ? ": recv" : ": send") + difference + "; untouched bytes are 0xa5");
  }
}

size_t roomFor(const Call& call, int ranks) {
  const size_t elements = hasBlocks(call.kind) ? (call.count + 3) * ranks : call.count;
  return elements * widthOf(call.type) + 8 * kCanaryBytes;
}

void runEach(Team& team, const std::vector<Call>& calls) {
  // Small batches keep to the cache.
  const size_t budget = std::min(team.ranks.front().outputs->capacity(), kDownloadBytes);
  std::vector<Step> steps;
  size_t used = 0;
  for (const Call& call : calls) {
    const size_t room = roomFor(call, team.size());
    if (used + room > budget && !steps.empty()) {
      runBatch(team, steps, true);
      steps.clear();
      used = 0;
    }
    steps.push_back({call});
    used += room;
  }
  runBatch(team, steps, true);
}

void runSteps(Team& team, const std::vector<Step>& steps) { runBatch(team, steps, false); }

std::vector<Call> seeded(std::vector<Call> calls, int ranks) {
  for (size_t i = 0; i < calls.size(); ++i) {
    Call& call = calls[i];
    call.seed = mix(mix(configuration().seed, ranks), mix(call.seed + call.count, i));
    call.root = static_cast<int>(mix(call.seed, 3000) % ranks);
    call.peer = static_cast<int>(mix(call.seed, 3001) % ranks);
  }
  return calls;
}

std::vector<Call> sampled(std::vector<Call> calls, int ranks) {
  calls = seeded(std::move(calls), ranks);
  const size_t thinning = configuration().thinning();
  std::vector<Call> kept;
  for (size_t i = 0; i < calls.size(); i += thinning) {
    kept.push_back(calls[i + mix(calls[i].seed, 3002) % std::min(thinning, calls.size() - i)]);
  }
  return kept;
}

std::vector<Call> oneOfEach(size_t count, int ranks) {
  std::vector<Call> calls;
  for (const Kind kind : allCollectives()) {
    const uint64_t random = mix(count + ranks, calls.size());
    calls.push_back({.kind = kind,
                     .type = allTypes()[(calls.size() + count) % ncclNumTypes],
                     .op = static_cast<Op>(random % static_cast<int>(Op::PreMulDevice)),
                     .count = count,
                     .inPlace = (random & 0x100) != 0,
                     .misaligned = (random & 0x200) != 0});
  }
  return seeded(calls, ranks);
}

}  // namespace conformance
