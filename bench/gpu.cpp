// Ranks that share the first GPU, on cudaMalloc buffers: against the hardware's limits and, if given, NVIDIA's library.
#include <list>
#include <optional>

#include "buffers.h"
#include "comparison.h"
#include "own_kernel.h"
#include "perf/cuda_check.h"
#include "perf/job.h"
#include "perf/thread_ranks.h"

namespace tutti::cli::bench {
namespace {

struct Footprint {
  double deviceBytes;
  double hostBytes;
};

class GpuRank {
 public:
  GpuRank(Member& member, const Plan& plan, const Library& tutti, const Library* baseline)
      : member_(member), plan_(plan), tutti_(tutti), baseline_(baseline) {
    // A kernel's first launch loads it, which can wait for the whole GPU: do that before any collective.
    runOwnKernel();
    device_->synchronize();
    report(member, "device", device_->name());
  }
  GpuRank(const GpuRank&) = delete;

  // Freeing GPU memory waits for the whole device, so each stage ends everywhere before the next begins.
  ~GpuRank() {
    member_.barrier();
    registrations_.clear();
    for (; !communicators_.empty(); communicators_.pop_back()) member_.barrier();
    member_.barrier();
  }

  // The first communicator also loads the library's kernels, once for the process. A second shows its own memory.
  void measureStart() {
    report(member_, "init", timeTogether(member_, [&] { connect(tutti_); }).seconds());
    useOnce(communicators_.back());
    const Footprint before = footprint();
    useOnce(connect(tutti_));
    const Footprint after = footprint();
    report(member_, "device memory", (after.deviceBytes - before.deviceBytes) / plan_.ranks);
    if (after.hostBytes > 0) report(member_, "host memory", (after.hostBytes - before.hostBytes) / plan_.ranks);
  }

  void timeSizes() { compare({}); }
  void compareWithBaseline() { compare({baseline_}); }
  void compareWindowsWithBaseline() { compare({&tutti_, baseline_}); }

  void compareHostsWithBaseline() {
    joinPretendHost();
    compare({});
  }

  // The floor is what the network alone costs: the same call between two CPU ranks, one of each pretend host.
  void compareAcrossHosts() {
    const int host = joinPretendHost();
    const bool hasCpuRank = member_.firstRank() == host * (plan_.ranks / 2);
    std::vector<Variant> variants = variantsOfLibraries({});

    announceMemory(Memory::Host);
    const ncclUniqueId id = member_.fromLeader([&] { return tutti_.newId(); });
    if (hasCpuRank) cpuRank_.emplace(tutti_, *cpu_, id, host, 2);
    cpuAreas_ = ordinaryAreas(*cpu_, plan_.mostBytes());
    variants.push_back({.name = "CPU ranks",
                        .call = {},
                        .areas = cpuAreas_.operands(),
                        .run = hasCpuRank ? oneByOne(*cpuRank_) : [](const Call&, std::span<const Operands>) {},
                        .hasResult = hasCpuRank,
                        .device = cpu_.get(),
                        .rank = host});
    for (const Call& call : plan_.calls()) {
      for (Variant& variant : variants) variant.call = call;
      variants.back().call.ranks = 2;
      variants.back().call = variants.back().call.sizedTo(call.bytes());
      add(variants);
    }
    measureAll(member_, comparisons_, plan_);
  }

  // The floor is the same kernels with a barrier on the host in the call's place, which makes each process take the GPU
  // once in every step.
  void compareWithSwitching() {
    const Communicator& ours = connect(tutti_);
    const auto withCalls = [&](const Call& call, std::span<const Operands> batch) {
      for (const Operands& operands : batch) {
        runOwnKernel();
        ours.issue(call, operands);
      }
      ours.wait();
    };
    const auto withBarriers = [&](const Call&, std::span<const Operands> batch) {
      for (std::size_t step = 0; step < batch.size(); ++step) {
        runOwnKernel();
        device_->synchronize();
        member_.barrier();
      }
    };
    for (const Call& call : plan_.calls()) {
      add({{"Tutti", call, areas_.operands(), withCalls},
           {.name = "floor", .call = call, .areas = areas_.operands(), .run = withBarriers, .hasResult = false}});
    }
    measureAll(member_, comparisons_, plan_);
  }

  void compareGrouping() {
    areas_ = ordinaryAreas(*device_, Batching::kGroupCalls * plan_.mostBytes());
    const Communicator& ours = connect(tutti_);
    for (const Call& call : plan_.calls()) {
      add({{"one by one", call, areas_.operands(), oneByOne(ours)},
           {"group", call, areas_.operands(), inOneGroup(ours)}},
          Batching::ofGroup());
    }
    measureAll(member_, comparisons_, plan_);
  }

  void compareWithCopying() {
    const Communicator& ours = connect(tutti_);
    for (const Call& call : plan_.calls()) {
      std::vector<Variant> variants;
      for (const DataType type : {DataType::Float32, DataType::Bfloat16, DataType::Float8E4M3}) {
        if (type != DataType::Float32 && call.collective != Collective::AllReduce) continue;
        Call typed = call;
        typed.type = type;
        variants.push_back(
            {std::string(labelOf(type)), typed.sizedTo(call.bytes()), areas_.operands(), oneByOne(ours)});
      }
      add(variants);
    }
    reportCopies();
    measureAll(member_, comparisons_, plan_);
    reportCopies();
  }

 private:
  static std::string dotted(int version) {
    return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
           std::to_string(version % 100);
  }

  int joinPretendHost() {
    const int host = member_.firstRank() < plan_.ranks / 2 ? 0 : 1;
    setenv("NCCL_HOSTID", std::to_string(host).c_str(), 1);
    return host;
  }

  void runOwnKernel() { checkCuda(launchOwnKernel(scratch_.get(), device_->stream()), "launching a kernel"); }
  void add(const std::vector<Variant>& variants, const Batching& batching = Batching::onGpu()) {
    comparisons_.emplace_back(member_, *device_, variants, batching);
  }

  std::vector<Variant> variantsOfLibraries(const std::set<const Library*>& alsoOnWindows) {
    std::vector<Variant> variants;
    for (const Library* library : {&tutti_, baseline_}) {
      if (library == nullptr) continue;
      if (library == baseline_) report(member_, "version", "NCCL " + dotted(library->version()));
      const std::string name = library == baseline_ ? "NCCL" : "Tutti";
      const Communicator& communicator = connect(*library);
      variants.push_back({name, {}, areas_.operands(), oneByOne(communicator)});
      if (!alsoOnWindows.contains(library)) continue;
      variants.push_back({name + ", windows", {}, makeWindows(communicator), oneByOne(communicator)});
    }
    return variants;
  }

  void compare(const std::set<const Library*>& alsoOnWindows) {
    std::vector<Variant> variants = variantsOfLibraries(alsoOnWindows);
    for (const Call& call : plan_.calls()) {
      for (Variant& variant : variants) variant.call = call;
      add(variants);
    }
    measureAll(member_, comparisons_, plan_);
  }

  const Communicator& connect(const Library& library) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    // NCCL's kernels hang among threads unless all ranks' blocks fit on the GPU together. Twice these fit, but
    // are no quicker.
    if (&library == baseline_ && member_.shape().processes == 1) {
      config.minCTAs = config.maxCTAs = std::clamp(64 / plan_.ranks, 1, 32);
    }
    const ncclUniqueId id = member_.fromLeader([&] { return library.newId(); });
    const Communicator& made =
        communicators_.emplace_back(library, *device_, id, member_.firstRank(), plan_.ranks, config);
    member_.barrier();
    return made;
  }

  Operands makeWindows(const Communicator& communicator) {
    const Library& library = communicator.library();
    const std::size_t bytes = (plan_.mostBytes() / NCCL_WIN_REQUIRED_ALIGNMENT + 1) * NCCL_WIN_REQUIRED_ALIGNMENT;
    const Areas& windows = windows_.emplace_back(libraryAreas(library, bytes));
    member_.barrier();
    library.group([&] {
      for (const Buffer& area : {windows.send, windows.receive}) {
        registrations_.emplace_back(library, communicator.handle(), Registration::Window, area.get(), bytes);
      }
    });
    member_.barrier();
    return windows.operands();
  }

  // Libraries allocate on first use too.
  void useOnce(const Communicator& communicator) {
    for (const Call& call : plan_.calls()) communicator.issue(call, areas_.operands());
    communicator.wait();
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

  void reportCopies() {
    for (int pass = 0; pass < plan_.passes; ++pass) {
      member_.barrier();
      report(member_, "copy", member_.fromLeader([&] { return timeCopy(); }));
    }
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
      checkCuda(
          cudaMemcpyAsync(areas_.receive.get(), areas_.send.get(), plan_.mostBytes(), cudaMemcpyDeviceToDevice, stream),
          "copying");
      if (i == 0) checkCuda(cudaEventRecord(events[0].get(), stream), "recording an event");
    }
    checkCuda(cudaEventRecord(events[1].get(), stream), "recording an event");
    device_->synchronize();
    float milliseconds = 0;
    checkCuda(cudaEventElapsedTime(&milliseconds, events[0].get(), events[1].get()), "reading the events");
    return milliseconds / 1e3 / kCopies;
  }

  Member& member_;
  const Plan& plan_;
  const Library& tutti_;
  const Library* baseline_;
  std::unique_ptr<Device> device_ = openDevice(Memory::Gpu, 0);
  Buffer scratch_ = device_->allocate(kOwnKernelBytes);
  Areas areas_ = ordinaryAreas(*device_, plan_.mostBytes());
  std::list<Areas> windows_;
  std::list<Communicator> communicators_;
  std::list<RegisteredBuffer> registrations_;
  std::unique_ptr<Device> cpu_ = openDevice(Memory::Host, 0);
  Areas cpuAreas_;
  std::optional<Communicator> cpuRank_;
  std::vector<Comparison> comparisons_;
};

constexpr std::array<Named<void (GpuRank::*)()>, 9> kSubjects{{{"start", &GpuRank::measureStart},
                                                               {"sizes", &GpuRank::timeSizes},
                                                               {"group", &GpuRank::compareGrouping},
                                                               {"baseline", &GpuRank::compareWithBaseline},
                                                               {"windows", &GpuRank::compareWindowsWithBaseline},
                                                               {"hosts", &GpuRank::compareAcrossHosts},
                                                               {"hosts-baseline", &GpuRank::compareHostsWithBaseline},
                                                               {"switching", &GpuRank::compareWithSwitching},
                                                               {"copying", &GpuRank::compareWithCopying}}};
constexpr std::array<Named<bool>, 2> kAsProcesses{{{"threads", false}, {"processes", true}}};

int run(std::span<char*> arguments) {
  const Flags flags(arguments, {{"--subject", "baseline"}, {"--as", "threads"}, {"--against", ""}});
  if (flags.wantsHelp()) return 0;
  const auto subject = parseChoice("--subject", flags.text("--subject"), kSubjects).value;
  const Plan plan(flags);
  const bool asProcesses = parseChoice("--as", flags.text("--as"), kAsProcesses).value;
  if (!gpuAvailable()) return kNoGpuExit;

  announceMemory(Memory::Gpu);
  const Library tutti(Library::tuttiPath());
  std::optional<Library> baseline;
  if (!flags.text("--against").empty()) baseline.emplace(flags.text("--against"));
  const JobShape shape = asProcesses ? JobShape{plan.ranks, 1, 1} : JobShape{1, plan.ranks, 1};
  return runJob({shape, std::nullopt, kStallSeconds}, [&](Member& member) {
    GpuRank rank(member, plan, tutti, baseline ? &*baseline : nullptr);
    (rank.*subject)();
    return 0;
  });
}

}  // namespace
}  // namespace tutti::cli::bench

int main(int argc, char** argv) {
  return tutti::cli::exitStatusOf(argv[0], [&] { return tutti::cli::bench::run({argv + 1, argv + argc}); });
}
