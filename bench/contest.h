// Timing several ways of making a call in turns, on fresh inputs and with checked results.
#pragma once

#include <chrono>
#include <cstdio>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "flags.h"
#include "perf/communicator.h"
#include "perf/reference.h"
#include "perf/team.h"

namespace tutti::cli::bench {

using namespace perf;

inline constexpr int kStallSeconds = 60;
inline constexpr int kNoGpuExit = 77;

// Programs report to bench/run in lines of JSON, which the leader prints.
inline void report(const Member& member, const char* key, const std::string& text) {
  if (!member.leads()) return;
  std::printf("{\"%s\": \"%s\"}\n", key, text.c_str());
  std::fflush(stdout);
}

inline void report(const Member& member, const std::string& figure, double value) {
  if (!member.leads()) return;
  std::printf("{\"figure\": \"%s\", \"value\": %.6g}\n", figure.c_str(), value);
  std::fflush(stdout);
}

// By the clock that all of a host's processes share.
struct Interval {
  double start;
  double end;

  double seconds() const { return end - start; }
};

// From the first rank's start to the last one's end. A rank's own time would miss the others that share its core.
// `settle` runs after a rank's end.
inline Interval timeTogether(
    Member& member, const std::function<void()>& work, const std::function<void()>& settle = [] {}) {
  const auto now = [] {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
  };
  member.lineUp();
  Interval whole{now(), 0};
  work();
  whole.end = now();
  settle();
  for (const Interval& other : member.gather(whole)) {
    whole = {std::min(whole.start, other.start), std::max(whole.end, other.end)};
  }
  return whole;
}

struct Entrant {
  using Run = std::function<void(const Call&, std::span<const Operands>)>;

  std::string name;
  Call call;
  Operands areas;
  Run run;  // Makes a call on each of the operands, and returns when all are done.
  std::function<void()> settle = [] {};
  bool hasResult = true;
  std::function<void()> beforeTurn = [] {};
};

inline Entrant::Run oneByOne(const Communicator& communicator) {
  return [&communicator](const Call& call, std::span<const Operands> batch) {
    for (const Operands& operands : batch) communicator.issue(call, operands);
    communicator.wait();
  };
}

inline Entrant::Run inOneGroup(const Communicator& communicator) {
  return [&communicator](const Call& call, std::span<const Operands> batch) {
    communicator.library().group([&] {
      for (const Operands& operands : batch) communicator.issue(call, operands);
    });
    communicator.wait();
  };
}

// A turn is a batch of calls, so that the clock and the skew after a barrier count for little. An entrant's batch grows
// until it has `mostCalls` or takes `enoughSeconds`, so a slow one does not make the run much longer.
struct Batching {
  static constexpr std::size_t kHostBytes = 256 << 10;
  static constexpr std::size_t kGroupCalls = 1000;

  std::size_t firstCalls;
  std::size_t mostCalls;
  double enoughSeconds;
  bool ownOperands;          // Each call has its own part of the areas.
  bool growsAtOnce = false;  // A turn that was too short is played again, with a larger batch.

  // The areas must hold kHostBytes.
  static Batching onHost(const Call& call) {
    return {1, std::clamp<std::size_t>(kHostBytes / call.bytes(), 1, 256), 3e-3, true};
  }
  // Calls queue up, as a program's do.
  static Batching onGpu() { return {2, 1000, 15e-3, false}; }
  // Beside other work, a turn has to span many of the kernel's time slices.
  static Batching lasting(double seconds) { return {1, 1 << 22, seconds, false, true}; }
  static Batching ofGroup() { return {kGroupCalls, kGroupCalls, 0, true}; }
};

class Contest {
 public:
  Contest(Member& member, Device& device, const std::vector<Entrant>& entrants, const Batching& batching)
      : member_(member), device_(device), batching_(batching) {
    for (const Entrant& entrant : entrants) lanes_.push_back({entrant, Reference(entrant.call), batching.firstCalls});
  }

  // Plays at least one round that counts, and more if they are short. A slow peer may get no second visit, so the first
  // plays enough for a median.
  void visit() {
    constexpr double kVisitSeconds = 8e-3;
    const std::vector<double>& samples = lanes_.front().samples;
    const std::size_t wanted = std::max<std::size_t>(samples.size() + 1, 3);
    Interval spent = playRound();
    while (samples.size() < wanted || spent.seconds() < kVisitSeconds) spent.end = playRound().end;
  }

  // Each entrant's seconds for a call, round by round.
  void report() const {
    if (!member_.leads()) return;
    const Call& call = lanes_.front().entrant.call;
    std::printf(R"({"collective": "%s", "size": %zu, "seconds": {)", std::string(call.traits().name).c_str(),
                call.bytes());
    for (const Lane& lane : lanes_) {
      std::printf("%s\"%s\": [", &lane == lanes_.data() ? "" : ", ", lane.entrant.name.c_str());
      for (const double& seconds : lane.samples)
        std::printf("%s%.5g", &seconds == lane.samples.data() ? "" : ",", seconds);
      std::printf("]");
    }
    std::puts("}}");
    std::fflush(stdout);
  }

 private:
  struct Lane {
    Entrant entrant;
    Reference reference;
    std::size_t calls;
    std::vector<double> samples = {};
  };

  // The first round, and any after which a batch grows, only warms up.
  Interval playRound() {
    bool warming = round_ == 0;
    Interval whole{};
    for (std::size_t turn = 0; turn < lanes_.size(); ++turn) {
      Lane& lane = lanes_[sideForTurn(round_, turn, lanes_.size())];
      const Interval taken = batching_.growsAtOnce ? playLongTurn(lane) : playTurn(lane);
      whole = {turn == 0 ? taken.start : whole.start, taken.end};
      lane.samples.push_back(taken.seconds() / static_cast<double>(lane.calls));
      if (batching_.growsAtOnce || lane.calls == batching_.mostCalls || taken.seconds() >= batching_.enoughSeconds) {
        continue;
      }
      lane.calls = std::min(4 * lane.calls, batching_.mostCalls);
      warming = true;
    }
    for (Lane& lane : lanes_) {
      if (warming) lane.samples.pop_back();
    }
    ++round_;
    return whole;
  }

  Interval playLongTurn(Lane& lane) {
    for (;;) {
      const Interval taken = playTurn(lane);
      if (lane.calls == batching_.mostCalls || taken.seconds() >= batching_.enoughSeconds) return taken;
      const double growth = std::min(64.0, 2 * batching_.enoughSeconds / taken.seconds());
      lane.calls = std::min(static_cast<std::size_t>(growth * lane.calls) + 1, batching_.mostCalls);
    }
  }

  Interval playTurn(const Lane& lane) {
    const Entrant& entrant = lane.entrant;
    entrant.beforeTurn();
    const Call& call = entrant.call;
    const int rank = member_.firstRank();
    // MPI broadcasts only in place, which saves the root a copy; all are given the same job.
    const Placement placement = call.collective == Collective::Broadcast ? Placement::InPlace : Placement::OutOfPlace;
    const std::size_t distinct = batching_.ownOperands ? lane.calls : 1;
    std::vector<Operands> batch(lane.calls);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const std::size_t offset = i % distinct * call.bytes();
      batch[i] = call.place({entrant.areas.send + offset, entrant.areas.receive + offset}, placement, rank);
      if (i < distinct) lane.reference.prepare(device_, call, batch[i], rank, phase_ + i);
    }

    const Interval taken = timeTogether(
        member_, [&] { entrant.run(call, batch); }, entrant.settle);

    for (std::size_t i = 0; entrant.hasResult && i < distinct; ++i) {
      if (lane.reference.countWrong(device_, call, batch[i], rank, phase_ + i) == 0) continue;
      throw std::runtime_error(entrant.name + " gave a wrong result for " + std::string(call.traits().name) + " of " +
                               std::to_string(call.bytes()) + " bytes");
    }
    phase_ += distinct;
    return taken;
  }

  Member& member_;
  Device& device_;
  Batching batching_;
  std::vector<Lane> lanes_;
  int round_ = 0;
  std::size_t phase_ = 0;
};

// Each pass visits every contest, so that a slow second on the machine spoils a few samples of many, not all of one.
inline void playAll(Member& member, std::span<Contest> contests, const Plan& plan) {
  const Stopwatch clock;
  Stopwatch sinceNews;
  for (int pass = 1; pass <= plan.passes; ++pass) {
    const Stopwatch passClock;
    for (std::size_t index = 0; index < contests.size(); ++index) {
      contests[index].visit();
      // Seldom, because the reader takes a core from a rank.
      if (sinceNews.seconds() < 1) continue;
      sinceNews = Stopwatch();
      report(member, "progress",
             "pass " + std::to_string(pass) + ", " + std::to_string(100 * index / contests.size()) + "%");
    }
    if (member.maximum(clock.seconds() + passClock.seconds()) > plan.seconds) break;
  }
  for (const Contest& contest : contests) contest.report();
  member.barrier();
}

}  // namespace tutti::cli::bench
