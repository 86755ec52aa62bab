// Timing several ways of making a call in turns, on fresh inputs and with checked results.
#pragma once

#include <chrono>
#include <cstdio>
#include <functional>
#include <optional>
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
  member.alignedBarrier();
  Interval whole{now(), 0};
  work();
  whole.end = now();
  settle();
  for (const Interval& other : member.gather(whole)) {
    whole = {std::min(whole.start, other.start), std::max(whole.end, other.end)};
  }
  return whole;
}

// One way of making a call: a library, with its settings and its kind of buffer.
struct Variant {
  using Run = std::function<void(const Call&, std::span<const Operands>)>;

  std::string name;
  Call call;
  Operands areas;
  Run run;  // Makes a call on each of the operands, and returns when all are done.
  std::function<void()> settle = [] {};
  bool hasResult = true;
  std::function<void()> beforeTurn = [] {};
  Device* device = nullptr;   // Of the areas, if it is not the comparison's.
  std::optional<int> rank{};  // In the call, if it is not the rank in the job.
};

inline Variant::Run oneByOne(const Communicator& communicator) {
  return [&communicator](const Call& call, std::span<const Operands> batch) {
    for (const Operands& operands : batch) communicator.issue(call, operands);
    communicator.wait();
  };
}

inline Variant::Run inOneGroup(const Communicator& communicator) {
  return [&communicator](const Call& call, std::span<const Operands> batch) {
    communicator.library().group([&] {
      for (const Operands& operands : batch) communicator.issue(call, operands);
    });
    communicator.wait();
  };
}

// A turn is a batch of calls, so that the clock and the skew after a barrier count for little. A variant's batch grows
// until it has `mostCalls` or takes `enoughSeconds`, so a slow one does not make the run much longer.
struct Batching {
  static constexpr std::size_t kHostBytes = 256 << 10;
  static constexpr std::size_t kGroupCalls = 1000;

  std::size_t firstCalls;
  std::size_t mostCalls;
  double enoughSeconds;
  bool ownOperands;          // Each call has its own part of the areas.
  bool growsAtOnce = false;  // A turn that was too short is run again, with a larger batch.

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

// Times the variants of one call. In each round every variant takes one turn, so a drift in speed hits all alike.
class Comparison {
 public:
  Comparison(Member& member, Device& device, const std::vector<Variant>& variants, const Batching& batching)
      : member_(member), device_(device), batching_(batching) {
    for (const Variant& variant : variants) series_.push_back({variant, Reference(variant.call), batching.firstCalls});
  }

  // Runs at least one round that counts, and more if they are short. A slow peer may be sampled in one pass only, so
  // the first runs enough for a median.
  void sample() {
    constexpr double kSampleSeconds = 8e-3;
    const std::vector<double>& samples = series_.front().samples;
    const std::size_t wanted = std::max<std::size_t>(samples.size() + 1, 3);
    Interval spent = runRound();
    while (samples.size() < wanted || spent.seconds() < kSampleSeconds) spent.end = runRound().end;
  }

  // Each variant's seconds for a call, round by round.
  void report() const {
    if (!member_.leads()) return;
    const Call& call = series_.front().variant.call;
    std::printf(R"({"collective": "%s", "size": %zu, "seconds": {)", std::string(call.traits().name).c_str(),
                call.bytes());
    for (const Series& series : series_) {
      std::printf("%s\"%s\": [", &series == series_.data() ? "" : ", ", series.variant.name.c_str());
      for (const double& seconds : series.samples)
        std::printf("%s%.5g", &seconds == series.samples.data() ? "" : ",", seconds);
      std::printf("]");
    }
    std::puts("}}");
    std::fflush(stdout);
  }

 private:
  struct Series {
    Variant variant;
    Reference reference;
    std::size_t calls;
    std::vector<double> samples = {};
  };

  // The first round, and any after which a batch grows, only warms up.
  Interval runRound() {
    bool warming = round_ == 0;
    Interval whole{};
    for (std::size_t turn = 0; turn < series_.size(); ++turn) {
      Series& series = series_[sideForTurn(round_, turn, series_.size())];
      const Interval taken = batching_.growsAtOnce ? runLongTurn(series) : runTurn(series);
      whole = {turn == 0 ? taken.start : whole.start, taken.end};
      series.samples.push_back(taken.seconds() / static_cast<double>(series.calls));
      if (batching_.growsAtOnce || series.calls == batching_.mostCalls || taken.seconds() >= batching_.enoughSeconds) {
        continue;
      }
      series.calls = std::min(4 * series.calls, batching_.mostCalls);
      warming = true;
    }
    for (Series& series : series_) {
      if (warming) series.samples.pop_back();
    }
    ++round_;
    return whole;
  }

  Interval runLongTurn(Series& series) {
    for (;;) {
      const Interval taken = runTurn(series);
      if (series.calls == batching_.mostCalls || taken.seconds() >= batching_.enoughSeconds) return taken;
      const double growth = std::min(64.0, 2 * batching_.enoughSeconds / taken.seconds());
      series.calls = std::min(static_cast<std::size_t>(growth * series.calls) + 1, batching_.mostCalls);
    }
  }

  Interval runTurn(const Series& series) {
    const Variant& variant = series.variant;
    variant.beforeTurn();
    const Call& call = variant.call;
    const int rank = variant.rank.value_or(member_.firstRank());
    Device& device = variant.device != nullptr ? *variant.device : device_;
    // MPI broadcasts only in place, which saves the root a copy; all are given the same job.
    const Placement placement = call.collective == Collective::Broadcast ? Placement::InPlace : Placement::OutOfPlace;
    const std::size_t distinct = batching_.ownOperands ? series.calls : 1;
    std::vector<Operands> batch(series.calls);
    for (std::size_t i = 0; i < batch.size(); ++i) {
      const std::size_t offset = i % distinct * call.bytes();
      batch[i] = call.place({variant.areas.send + offset, variant.areas.receive + offset}, placement, rank);
      if (i < distinct) series.reference.prepare(device, call, batch[i], rank, phase_ + i);
    }

    const Interval taken = timeTogether(
        member_, [&] { variant.run(call, batch); }, variant.settle);

    for (std::size_t i = 0; variant.hasResult && i < distinct; ++i) {
      if (series.reference.countWrong(device, call, batch[i], rank, phase_ + i) == 0) continue;
      throw std::runtime_error(variant.name + " gave a wrong result for " + std::string(call.traits().name) + " of " +
                               std::to_string(call.bytes()) + " bytes");
    }
    phase_ += distinct;
    return taken;
  }

  Member& member_;
  Device& device_;
  Batching batching_;
  std::vector<Series> series_;
  int round_ = 0;
  std::size_t phase_ = 0;
};

// Each pass samples every comparison, so that a slow second on the machine disturbs a few samples of many, not all of
// one.
inline void measureAll(Member& member, std::span<Comparison> comparisons, const Plan& plan) {
  const Stopwatch clock;
  Stopwatch sinceProgress;
  for (int pass = 1; pass <= plan.passes; ++pass) {
    const Stopwatch passClock;
    for (std::size_t index = 0; index < comparisons.size(); ++index) {
      comparisons[index].sample();
      // Seldom, because the reader takes a core from a rank.
      if (sinceProgress.seconds() < 1) continue;
      sinceProgress = Stopwatch();
      report(member, "progress",
             "pass " + std::to_string(pass) + ", " + std::to_string(100 * index / comparisons.size()) + "%");
    }
    if (member.maximum(clock.seconds() + passClock.seconds()) > plan.seconds) break;
  }
  for (const Comparison& comparison : comparisons) comparison.report();
  member.barrier();
}

}  // namespace tutti::cli::bench
