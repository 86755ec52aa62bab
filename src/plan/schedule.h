// What one rank does for one call within a host, as plain data that the CPU and the GPU both walk.
//
// A buffer has parts, one for each rank or one in all, and each part is cut into chunks that fit a link's slot. A pass
// takes one chunk of every part through up to three stages. Stage s runs s passes behind stage 0, so that data is in
// flight while the rank works. A stage is one step, or if it is fanned one step for each peer. Every step has the same
// form: reduce these sources in rank order, and write the result to these destinations.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace tutti {

// Schedules are free of deadlock when a link holds this many chunks.
inline constexpr int kLinkDepth = 4;

// The ranks from `first` to before `end`, but for `except` and for the rank whose schedule it is.
struct Peers {
  std::int16_t first = 0;
  std::int16_t end = 0;
  std::int16_t except = -1;

  static constexpr Peers only(int rank) {
    return {static_cast<std::int16_t>(rank), static_cast<std::int16_t>(rank + 1)};
  }
  static constexpr Peers all(int ranks, int except = -1) {
    return {0, static_cast<std::int16_t>(ranks), static_cast<std::int16_t>(except)};
  }
  constexpr bool has(int rank, int self) const { return rank >= first && rank < end && rank != except && rank != self; }
};

enum class Route : std::uint8_t {
  Direct,     // Through the link between the two ranks.
  Multicast,  // Written once, and read by every peer.
  Request,    // Direct, and the slot stays the sender's until it has read the reply.
  Reply,      // Back through the slot in which the request came.
};

// One side of a step: peers, and perhaps the rank's own buffer.
struct Ends {
  Peers peers{};
  Route route = Route::Direct;
  bool local = false;
  bool parted = false;  // The buffer holds every part, not just this one.
};

enum class Fan : std::uint8_t { None, PerSource, PerDestination };

struct Stage {
  Ends from{};
  Ends to{};
  Fan fan = Fan::None;  // A fanned step handles its peer's part, and any other the rank's own.
  bool reduces = false;

  constexpr Peers fanned() const { return fan == Fan::PerSource ? from.peers : to.peers; }
};

struct Step {
  Ends from;
  Ends to;
  bool reduces;
  std::size_t inputOffset;
  std::size_t outputOffset;
  std::size_t bytes;  // An empty step still takes its slots, which keeps the counts at both ends of a link equal.
};

struct Schedule {
  static constexpr int kMostStages = 3;

  Stage stages[kMostStages]{};  // NOLINT(modernize-avoid-c-arrays): indexed in kernels
  int stageCount = 0;
  int rank = 0;
  int ranks = 0;
  int partless = -1;          // A rank that has no part, such as the root of a two-shot broadcast.
  std::size_t partBytes = 0;  // The last parts are shorter if `totalBytes` ends in them.
  std::size_t totalBytes = SIZE_MAX;
  std::size_t chunkBytes = 0;
  std::size_t passes = 0;

  // `owner` is the fanned peer, or this rank in a stage with no fan.
  constexpr Step step(const Stage& stage, std::size_t pass, int owner) const {
    const std::size_t start = (owner - (partless >= 0 && owner > partless ? 1 : 0)) * partBytes;
    const std::size_t length = std::min(partBytes, totalBytes - std::min(start, totalBytes));
    const std::size_t done = std::min(pass * chunkBytes, length);
    const std::size_t offset = std::min(start, totalBytes) + done;
    Step step{stage.from,
              stage.to,
              stage.reduces,
              stage.from.parted ? offset : done,
              stage.to.parted ? offset : done,
              std::min(chunkBytes, length - done)};
    if (stage.fan == Fan::PerSource) step.from.peers = Peers::only(owner);
    if (stage.fan == Fan::PerDestination) step.to.peers = Peers::only(owner);
    return step;
  }
};

// Visits the stages of a schedule in their pipelined order.
class Pipeline {
 public:
  constexpr Pipeline() = default;
  constexpr Pipeline(int stageCount, std::size_t passes) : passes_(passes), stageCount_(stageCount) {}

  constexpr bool done() const { return pass_ >= passes_; }
  constexpr int stage() const { return stage_; }
  constexpr std::size_t pass() const { return pass_; }

  constexpr void next() {
    if (stage_ + 1 < stageCount_ && pass_ > 0) {
      ++stage_;
      --pass_;
      return;
    }
    const std::size_t tick = pass_ + stage_ + 1;
    stage_ = tick < passes_ ? 0 : static_cast<int>(tick - passes_) + 1;
    pass_ = stage_ < stageCount_ ? tick - stage_ : passes_;
  }

 private:
  std::size_t passes_ = 0;
  std::size_t pass_ = 0;
  int stageCount_ = 0;
  int stage_ = 0;
};

// Calls `visit(owner)` for each step of a stage. Ranks start at different peers, so that not all address one at once.
template <class Visit>
constexpr void forEachOwner(const Schedule& schedule, const Stage& stage, Visit&& visit) {
  if (stage.fan == Fan::None) {
    visit(schedule.rank);
    return;
  }
  const Peers peers = stage.fanned();
  const int stride = stage.fan == Fan::PerDestination ? 1 : schedule.ranks - 1;
  for (int owner = schedule.rank, visited = 1; visited < schedule.ranks; ++visited) {
    owner += owner + stride < schedule.ranks ? stride : stride - schedule.ranks;
    if (peers.has(owner, schedule.rank)) visit(owner);
  }
}

}  // namespace tutti
