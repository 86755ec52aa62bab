// The sweep: for each type, operator, root and size, time the call and check it.
#include "perf/sweep.h"

#include <unistd.h>

#include <optional>
#include <utility>

#include "common/input.h"
#include "perf/job.h"
#include "perf/options.h"
#include "perf/reference.h"
#include "perf/report.h"
#include "perf/thread_ranks.h"
#include "perf/timing.h"

namespace tutti::cli::perf {
namespace {

// One thread's part in measuring one call, in one library, in place or not.
class Trial {
 public:
  Trial(const Options& options, Member& member, std::span<Rank> ranks, const Library& library, std::size_t side,
        const Call& call, Placement placement)
      : options_(options),
        member_(member),
        ranks_(ranks),
        library_(library),
        side_(side),
        call_(call),
        placement_(placement),
        slotBytes_(call.bytes()),
        slots_(options.maxBytes / std::max<std::size_t>(slotBytes_, 1)) {}

  void warmUp() {
    member_.barrier();
    for (int i = 0; i < options_.warmupIterations; ++i) issueGroup(options_.groupedCalls);
    wait();
  }

  Measurement time() {
    const std::vector<Device::Replay> graphs = captureIfAsked([&] { issueIterations(); });
    member_.alignedBarrier();
    const Stopwatch clock;
    double barrierSeconds = 0;
    if (graphs.empty()) barrierSeconds = issueIterations();
    for (int launch = 0; launch < options_.graphLaunches; ++launch) replay(graphs);
    const double issueSeconds = clock.seconds() - barrierSeconds;
    wait();
    const double seconds = clock.seconds() - barrierSeconds;
    const double calls = 1.0 * options_.iterations * options_.groupedCalls * std::max(options_.graphLaunches, 1);
    return {acrossTeam(seconds / calls), acrossTeam(issueSeconds / calls), std::nullopt};
  }

  // Runs one iteration on fresh data, with as many of its calls as fit side by side, and counts the wrong elements.
  std::uint64_t check(const Reference& reference, std::size_t& phase) {
    const std::size_t calls = std::min<std::size_t>(options_.groupedCalls, slots_);
    const std::size_t firstPhase = std::exchange(phase, phase + calls);
    for (Rank& rank : ranks_) {
      for (std::size_t slot = 0; slot < calls; ++slot) {
        reference.prepare(*rank.device, call_, operands(rank, slot), rank.number, firstPhase + slot);
      }
    }
    nextSlot_ = 0;
    member_.barrier();
    const std::vector<Device::Replay> graphs = captureIfAsked([&] { issueGroup(calls); });
    if (graphs.empty()) issueGroup(calls);
    replay(graphs);
    wait();

    const Tolerance tolerance = side_ == 0 ? Tolerance::Exact : Tolerance::NcclAverages;
    std::uint64_t wrong = 0;
    for (Rank& rank : ranks_) {
      for (std::size_t slot = 0; slot < calls; ++slot) {
        wrong +=
            reference.countWrong(*rank.device, call_, operands(rank, slot), rank.number, firstPhase + slot, tolerance);
      }
    }
    return member_.sum(wrong);
  }

 private:
  Operands operands(const Rank& rank, std::size_t slot) const {
    const std::size_t offset = options_.misalignment * elementBytes(call_.type) + slot * slotBytes_;
    const Side& side = rank.sides[side_];
    return call_.place({side.send.get() + offset, side.receive.get() + offset}, placement_, rank.number);
  }

  // Calls walk through the buffers, as nccl-tests' do, so that they do not find their data in the cache.
  void issueGroup(std::size_t calls) {
    library_.groupIf(calls > 1 || ranks_.size() > 1, [&] {
      for (std::size_t i = 0; i < calls; ++i) {
        for (const Rank& rank : ranks_) rank.sides[side_].communicator->issue(call_, operands(rank, nextSlot_));
        if (++nextSlot_ == slots_) nextSlot_ = 0;
      }
    });
  }

  // Returns the time spent in barriers that do not count.
  double issueIterations() {
    double barrierSeconds = 0;
    for (int i = 0; i < options_.iterations; ++i) {
      issueGroup(options_.groupedCalls);
      if (options_.blocking != Blocking::Off) wait();
      if (options_.blocking == Blocking::BarrierEachCall) member_.barrier();
      if (options_.blocking == Blocking::BarrierEachIteration) {
        const Stopwatch clock;
        member_.barrier();
        barrierSeconds += clock.seconds();
      }
    }
    return barrierSeconds;
  }

  template <class Issue>
  std::vector<Device::Replay> captureIfAsked(const Issue& issue) {
    std::vector<Device::Replay> graphs;
    if (options_.graphLaunches == 0) return graphs;
    member_.barrier();
    for (Rank& rank : ranks_) rank.device->beginCapture();
    issue();
    for (Rank& rank : ranks_) graphs.push_back(rank.device->endCapture());
    member_.barrier();
    return graphs;
  }

  static void replay(const std::vector<Device::Replay>& graphs) {
    for (const Device::Replay& graph : graphs) graph();
  }

  void wait() const {
    for (const Rank& rank : ranks_) rank.sides[side_].communicator->wait();
  }

  double acrossTeam(double seconds) {
    const std::vector<double> all = member_.gather(seconds);
    if (options_.averaging == Averaging::Minimum) return *std::min_element(all.begin(), all.end());
    if (options_.averaging == Averaging::Maximum) return *std::max_element(all.begin(), all.end());
    return options_.averaging == Averaging::Mean ? mean(all) : all.front();
  }

  const Options& options_;
  Member& member_;
  std::span<Rank> ranks_;
  const Library& library_;
  std::size_t side_;
  Call call_;
  Placement placement_;
  std::size_t slotBytes_;
  std::size_t slots_;
  std::size_t nextSlot_ = 0;
};

class Sweep {
 public:
  Sweep(const Options& options, const std::vector<const Library*>& libraries, Member& member, std::span<Rank> ranks)
      : options_(options), libraries_(libraries), member_(member), ranks_(ranks) {}

  int run() {
    std::vector<RankInfo> ranks = describeRanks();
    if (member_.leads()) report_.emplace(options_, libraries_, std::move(ranks));
    for (const DataType type : options_.types) {
      for (const ReduceOp op : options_.ops) {
        for (const int root : options_.roots)
          sweepSizes({options_.collective, type, op, root, member_.shape().ranks()});
      }
    }
    if (!report_) return 0;
    report_->finish();
    return report_->wrongValues() == 0 ? 0 : kFailureExit;
  }

 private:
  std::vector<RankInfo> describeRanks() {
    std::vector<RankInfo> all(member_.shape().ranks());
    for (std::size_t i = 0; i < ranks_.size(); ++i) {
      RankInfo mine{getpid(), ranks_[i].device->ordinal(), {}};
      gethostname(mine.host.data(), mine.host.size() - 1);
      ranks_[i].device->name().copy(mine.deviceName.data(), mine.deviceName.size() - 1);
      const std::vector<RankInfo> gathered = member_.gather(mine);
      for (std::size_t thread = 0; thread < gathered.size(); ++thread)
        all[thread * ranks_.size() + i] = gathered[thread];
    }
    return all;
  }

  void sweepSizes(const Call& kind) {
    const Reference reference(kind);
    fillBuffers(reference, kind.type);
    for (std::int64_t cycle = 0; options_.cycles == 0 || cycle < options_.cycles; ++cycle) {
      for (std::size_t bytes = options_.minBytes; bytes <= options_.maxBytes; bytes = options_.sizeAfter(bytes)) {
        Row row{kind.sizedTo(bytes), {}};
        row.sides.resize(libraries_.size());
        for (const Placement placement : kPlacements) measure(reference, placement, row);
        if (report_) report_->add(row);
      }
    }
  }

  // Timed calls should touch neither unmapped pages nor another type's bits, which may be slow denormals.
  void fillBuffers(const Reference& reference, DataType type) {
    const std::size_t bytes = options_.maxBytes + options_.misalignment * elementBytes(type);
    const std::size_t distinctSides = options_.registration == Registration::None ? 1 : libraries_.size();
    for (Rank& rank : ranks_) {
      for (const Side& side : std::span(rank.sides).first(distinctSides)) {
        reference.fillInput(*rank.device, side.send.get(), bytes, rank.number, 0);
        reference.fillInput(*rank.device, side.receive.get(), bytes, rank.number, 0);
      }
    }
  }

  void measure(const Reference& reference, Placement placement, Row& row) {
    const std::size_t sides = libraries_.size();
    std::vector<Trial> trials;
    for (std::size_t side = 0; side < sides; ++side) {
      trials.emplace_back(options_, member_, ranks_, *libraries_[side], side, row.call, placement).warmUp();
    }

    std::vector<std::vector<double>> seconds(sides);
    std::vector<std::vector<double>> issueSeconds(sides);
    for (int round = 0; round < options_.rounds; ++round) {
      for (std::size_t turn = 0; turn < sides; ++turn) {
        const std::size_t side = sideForTurn(round, turn, sides);
        const Measurement timing = trials[side].time();
        seconds[side].push_back(timing.seconds);
        issueSeconds[side].push_back(timing.issueSeconds);
      }
    }

    const bool checkable = placement == Placement::OutOfPlace || row.call.traits().definedInPlace;
    for (std::size_t side = 0; side < sides; ++side) {
      Measurement& result = row.sides[side][static_cast<std::size_t>(placement)];
      result = {median(seconds[side]), median(issueSeconds[side]), std::nullopt};
      for (int i = 0; checkable && i < options_.checks; ++i) {
        result.wrong = result.wrong.value_or(0) + trials[side].check(reference, phase_);
      }
    }
  }

  const Options& options_;
  const std::vector<const Library*>& libraries_;
  Member& member_;
  std::span<Rank> ranks_;
  std::optional<Report> report_;  // The leader's alone.
  std::size_t phase_ = 1;
};

}  // namespace

int runSweep(const Options& options) {
  announceMemory(options.memory);
  const Library tutti(Library::tuttiPath());
  std::vector<const Library*> libraries{&tutti};
  std::optional<Library> baseline;
  try {
    if (!options.baselinePath.empty()) libraries.push_back(&baseline.emplace(options.baselinePath));
  } catch (const std::runtime_error& error) {
    throw UsageError(std::string("--against: ") + error.what());
  }

  std::vector<Rank> processRanks(options.job.shape.ranksPerProcess());
  return runJob(options.job, [&](Member& member) {
    const ThreadRanks threadRanks(options, libraries, member, processRanks);
    return Sweep(options, libraries, member, threadRanks.ranks()).run();
  });
}

}  // namespace tutti::cli::perf
