// Float32 all-reduce among ranks that share one GPU, against the hardware's limits and, if given, NVIDIA's library.
#include <array>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <optional>
#include <set>

#include "common.h"
#include "own_kernel.h"
#include "perf/communicator.h"
#include "perf/cuda_check.h"
#include "perf/job.h"
#include "perf/reference.h"
#include "perf/timing.h"

namespace tutti::bench {
namespace {

using namespace perf;

constexpr const char* kHelp = R"(Usage: gpu [FLAG VALUE]...
Times float32 all-reduce on cudaMalloc buffers with all ranks on the first GPU, and checks every timed result.

  --parts LIST       Any of these [all of them]:
                       init       time to create a communicator
                       memory     device and host memory of a communicator
                       latency    1 KiB calls back to back
                       kernels    1 KiB calls with a kernel of each rank's own between them
                       bandwidth  256 MiB calls against the memory floor
  --ranks LIST       [2,4,8]
  --as LIST          [threads,processes]
  --rounds N         Timings that a median is taken from [5]
  --timeout SECONDS  Give up on a rank count and layout after this long without progress [15, or 30 with --against]
  --against LIBRARY  Take turns with NCCL 2.32 or later

Exit status: 0 even if a target is missed, 1 if a result was wrong or a rank failed, 77 if there is no GPU.
)";

constexpr int kNoGpuExit = 77;
constexpr std::size_t kSmallBytes = 1 << 10;
constexpr std::size_t kLargeBytes = 256 << 20;
constexpr double kMebibyte = 1 << 20;

enum class Part { Init, Memory, Latency, Kernels, Bandwidth };
constexpr std::array<Named<Part>, 5> kParts{{{"init", Part::Init},
                                             {"memory", Part::Memory},
                                             {"latency", Part::Latency},
                                             {"kernels", Part::Kernels},
                                             {"bandwidth", Part::Bandwidth}}};
constexpr std::array<Named<bool>, 2> kAsProcesses{{{"threads", false}, {"processes", true}}};

struct Settings {
  std::set<Part> parts;
  int rounds;
  std::vector<const Library*> libraries;  // Tutti, then the rival if there is one.
};

// Resident memory, pinned and shared too. A page that several processes map is split between them.
// NaN, which meets no target, where the system does not tell.
double residentHostBytes() {
  std::ifstream mappings("/proc/self/smaps");
  double kibibytes = 0;
  for (std::string line; std::getline(mappings, line);) {
    if (line.starts_with("Pss:")) kibibytes += std::stod(line.substr(4));
  }
  return kibibytes > 0 ? 1024 * kibibytes : std::nan("");
}

using Target = std::optional<double>;

struct CreationTargets {
  Target initMilliseconds = std::nullopt;
  Target mebibytes = std::nullopt;
};

struct Footprint {
  double deviceBytes;
  double hostBytes;
};

// One rank's share of the benchmark for one rank count and layout.
class RankBench {
 public:
  RankBench(const Settings& settings, Member& member, std::string title)
      : settings_(settings), member_(member), title_(std::move(title)) {
    const bool large = wants(Part::Bandwidth) || wants(Part::Memory);
    send_ = device_->allocate(large ? kLargeBytes : kSmallBytes);
    receive_ = device_->allocate(large ? kLargeBytes : kSmallBytes);
    // A kernel's first launch loads it, which can wait for the whole GPU: do that before any collective.
    runOwnKernel();
    device_->synchronize();
    if (large) reference_.prepare(*device_, allReduceOf(kLargeBytes), operands(), rank_, 0);
  }

  void run() {
    connect();
    if (wants(Part::Latency)) measureLatency();
    if (wants(Part::Kernels)) measureWithKernels();
    if (wants(Part::Bandwidth)) measureBandwidth();
    for (std::unique_ptr<Communicator>& communicator : communicators_) release(communicator);
  }

 private:
  bool wants(Part part) const { return settings_.parts.contains(part); }
  bool asProcesses() const { return member_.shape().processes > 1; }
  bool usualRankCount() const { return ranks_ == 2 || ranks_ == 4 || ranks_ == 8; }
  Operands operands() const { return {send_.get(), receive_.get()}; }
  Call allReduceOf(std::size_t bytes) const { return Call{.ranks = ranks_}.sizedTo(bytes); }
  void runOwnKernel() { checkCuda(launchOwnKernel(scratch_.get(), device_->stream()), "launching a kernel"); }

  void show(const std::string& what, double value, const char* unit, Target target = std::nullopt,
            Bound bound = Bound::AtMost) const {
    if (!member_.leads()) return;
    if (target) return printTarget(title_ + ", " + what, value, unit, bound, *target);
    std::printf("%13s  %s, %s: %.2f%s\n", "", title_.c_str(), what.c_str(), value, unit);
    std::fflush(stdout);
  }

  void showRival(const std::string& what, const std::vector<double>& seconds) const {
    if (seconds.size() == 1) return;
    show(what + ", NCCL", seconds[1] * 1e6, " us");
    show(what + ", speed-up", seconds[1] / seconds[0], "x");
  }

  // The first communicator also loads the library's kernels, once for the process. A second shows its own cost.
  void connect() {
    const Target initTarget = asProcesses() && ranks_ == 8 ? Target(100) : std::nullopt;
    communicators_.push_back(create(0, "first communicator", {.initMilliseconds = initTarget}));
    if (wants(Part::Init) || wants(Part::Memory)) {
      std::unique_ptr<Communicator> second = create(0, "second communicator", {.mebibytes = 32});
      release(second);
    }
    if (settings_.libraries.size() > 1) communicators_.push_back(create(1, "NCCL's first communicator", {}));
  }

  std::unique_ptr<Communicator> create(std::size_t side, const std::string& name, const CreationTargets& targets) {
    const Library& library = *settings_.libraries[side];
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    // NCCL's kernels hang among threads unless all ranks' blocks fit on the GPU together.
    if (side > 0 && !asProcesses()) config.minCTAs = config.maxCTAs = std::clamp(64 / ranks_, 1, 32);
    const Footprint before = wants(Part::Memory) ? footprint() : Footprint{};

    member_.lineUp();
    const Stopwatch clock;
    const ncclUniqueId id = member_.fromLeader([&] { return library.newId(); });
    auto communicator = std::make_unique<Communicator>(library, *device_, id, rank_, ranks_, config);
    const double seconds = member_.maximum(clock.seconds());
    if (wants(Part::Init)) show(name + ", init", seconds * 1e3, " ms", targets.initMilliseconds);
    if (!wants(Part::Memory)) return communicator;

    // Libraries allocate on first use too.
    for (const std::size_t bytes : {kSmallBytes, kLargeBytes}) timeCalls(*communicator, allReduceOf(bytes), 1, false);
    const Footprint after = footprint();
    const double device = (after.deviceBytes - before.deviceBytes) / ranks_ / kMebibyte;
    const double host = (after.hostBytes - before.hostBytes) / ranks_ / kMebibyte;
    show(name + ", device memory a rank", device, " MiB");
    show(name + ", device and host memory a rank", device + host, " MiB", targets.mebibytes);
    return communicator;
  }

  // Freeing GPU memory waits for the whole device, so no rank may be in a collective before or start one during it.
  void release(std::unique_ptr<Communicator>& communicator) {
    member_.barrier();
    communicator.reset();
    member_.barrier();
  }

  // Of the whole job, provided that nothing else uses the GPU.
  Footprint footprint() {
    member_.barrier();
    const double deviceBytes = member_.fromLeader([] {
      std::size_t available = 0;
      std::size_t total = 0;
      checkCuda(cudaMemGetInfo(&available, &total), "reading the GPU's free memory");
      return static_cast<double>(total - available);
    });
    return {deviceBytes, member_.sum(member_.leadsProcess() ? residentHostBytes() : 0.0)};
  }

  void measureLatency() {
    const std::vector<double> seconds = compare(allReduceOf(kSmallBytes), false, [] {});
    const bool hasTarget = asProcesses() && usualRankCount();
    show("1 KiB back to back", seconds[0] * 1e6, " us", hasTarget ? Target(15.0 * ranks_) : std::nullopt);
    showRival("1 KiB back to back", seconds);
  }

  void measureWithKernels() {
    const std::vector<double> seconds = compare(allReduceOf(kSmallBytes), true, [] {});
    const bool hasTarget = asProcesses() && usualRankCount();
    show("1 KiB between kernels", seconds[0] * 1e6, " us", hasTarget ? Target(175.0 * ranks_) : std::nullopt);
    showRival("1 KiB between kernels", seconds);
  }

  // An all-reduce reads and writes each rank's buffer once, so it cannot beat one copy for each rank.
  void measureBandwidth() {
    std::vector<double> copySeconds;
    const std::vector<double> seconds = compare(allReduceOf(kLargeBytes), false, [&] {
      copySeconds.push_back(member_.fromLeader([&] { return timeCopy(); }));
    });
    const double floorSeconds = ranks_ * median(copySeconds);
    show("copy rate, read and written", 2 * kLargeBytes / median(copySeconds) / 1e9, " GB/s");
    show("256 MiB", seconds[0] * 1e6, " us");
    show("256 MiB, share of the memory floor", 100 * floorSeconds / seconds[0], "%",
         usualRankCount() ? Target(85.0) : std::nullopt, Bound::AtLeast);
    showRival("256 MiB", seconds);
  }

  // By the GPU's clock and after a first copy, since launch costs would raise the floor and so flatter the library.
  double timeCopy() {
    constexpr int kCopies = 20;
    std::array<CudaOwner<cudaEvent_t, cudaEventDestroy>, 2> events;
    for (auto& event : events) {
      cudaEvent_t created = nullptr;
      checkCuda(cudaEventCreate(&created), "creating an event");
      event.reset(created);
    }
    cudaStream_t stream = device_->stream();
    for (int i = 0; i <= kCopies; ++i) {
      checkCuda(cudaMemcpyAsync(receive_.get(), send_.get(), kLargeBytes, cudaMemcpyDeviceToDevice, stream), "copying");
      if (i == 0) checkCuda(cudaEventRecord(events[0].get(), stream), "recording an event");
    }
    checkCuda(cudaEventRecord(events[1].get(), stream), "recording an event");
    device_->synchronize();
    float milliseconds = 0;
    checkCuda(cudaEventElapsedTime(&milliseconds, events[0].get(), events[1].get()), "reading the events");
    return milliseconds / 1e3 / kCopies;
  }

  // Each library's median time for a call. Its last timing decides how many calls fill the next, so that a library
  // that is a thousand times slower does not take a thousand times longer.
  std::vector<double> compare(const Call& call, bool withKernels, const std::function<void()>& beforeRound) {
    constexpr double kSecondsInTiming = 0.04;
    constexpr int kWarmUpRounds = 2;
    constexpr double kMostCalls = 1000;
    const std::size_t sides = communicators_.size();
    std::vector<int> calls(sides, 1);
    std::vector<std::vector<double>> samples(sides);
    for (int round = 0; round < kWarmUpRounds + settings_.rounds; ++round) {
      if (round >= kWarmUpRounds) beforeRound();
      for (std::size_t turn = 0; turn < sides; ++turn) {
        const std::size_t side = sideForTurn(round, turn, sides);
        const double seconds = timeCalls(*communicators_[side], call, calls[side], withKernels);
        calls[side] = static_cast<int>(std::clamp(kSecondsInTiming / seconds, 2.0, kMostCalls));
        if (round >= kWarmUpRounds) samples[side].push_back(seconds);
      }
    }
    std::vector<double> medians(sides);
    std::transform(samples.begin(), samples.end(), medians.begin(), median);
    return medians;
  }

  // The slowest rank's wall time for a call, the final wait included, on new inputs.
  double timeCalls(const Communicator& communicator, const Call& call, int calls, bool withKernels) {
    reference_.prepare(*device_, call, operands(), rank_, ++phase_);
    member_.lineUp();
    const Stopwatch clock;
    for (int i = 0; i < calls; ++i) {
      if (withKernels) runOwnKernel();
      communicator.issue(call, operands());
    }
    communicator.wait();
    const double seconds = member_.maximum(clock.seconds()) / calls;

    if (const std::uint64_t wrong = reference_.countWrong(*device_, call, operands(), rank_, phase_)) {
      throw std::runtime_error(communicator.library().path() + " gave " + std::to_string(wrong) + " wrong values at " +
                               std::to_string(call.bytes()) + " bytes");
    }
    member_.barrier();
    return seconds;
  }

  const Settings& settings_;
  Member& member_;
  std::string title_;
  int rank_ = member_.firstRank();
  int ranks_ = member_.shape().ranks();
  Reference reference_{Call{.ranks = ranks_}};
  std::unique_ptr<Device> device_ = openDevice(Memory::Gpu, 0);
  Buffer scratch_ = device_->allocate(kOwnKernelBytes);
  Buffer send_;
  Buffer receive_;
  std::vector<std::unique_ptr<Communicator>> communicators_;
  std::size_t phase_ = 0;
};

int run(const char* program, std::span<char*> arguments) {
  const Flags flags(arguments, {{"--parts", "init,memory,latency,kernels,bandwidth"},
                                {"--ranks", "2,4,8"},
                                {"--as", "threads,processes"},
                                {"--rounds", "5"},
                                {"--timeout", ""},
                                {"--against", ""}});
  if (flags.wantsHelp()) {
    std::fputs(kHelp, stdout);
    return 0;
  }
  Settings settings{{}, flags.integer("--rounds", 1, 1000), {}};
  for (const std::string& part : flags.list("--parts"))
    settings.parts.insert(parseChoice("--parts", part, kParts).value);
  const std::string& rivalPath = flags.text("--against");
  const int timeout =
      flags.text("--timeout").empty() ? (rivalPath.empty() ? 15 : 30) : flags.integer("--timeout", 0, 3600);
  std::vector<std::pair<std::string, JobShape>> layouts;
  for (const std::string& layout : flags.list("--as")) {
    for (const std::string& count : flags.list("--ranks")) {
      const int ranks = parseInteger("--ranks", count, 2, kMaxRanks);
      const bool asProcesses = parseChoice("--as", layout, kAsProcesses).value;
      layouts.emplace_back((count + " ").append(layout), asProcesses ? JobShape{ranks, 1, 1} : JobShape{1, ranks, 1});
    }
  }
  if (!gpuAvailable()) {
    std::fprintf(stderr, "%s: there is no GPU\n", program);
    return kNoGpuExit;
  }

  announceMemory(Memory::Gpu);
  const Library tutti(Library::tuttiPath());
  settings.libraries.push_back(&tutti);
  std::optional<Library> rival;
  if (!rivalPath.empty()) settings.libraries.push_back(&rival.emplace(rivalPath));

  // A layout that fails does not cost the others' results.
  int status = 0;
  for (const auto& layout : layouts) {
    status |= exitStatusOf(layout.first.c_str(), [&] {
      return runJob({layout.second, std::nullopt, timeout}, [&](Member& member) {
        RankBench(settings, member, layout.first).run();
        return 0;
      });
    });
  }
  return status;
}

}  // namespace
}  // namespace tutti::bench

int main(int argc, char** argv) {
  return tutti::perf::exitStatusOf(argv[0], [&] { return tutti::bench::run(argv[0], {argv + 1, argv + argc}); });
}
