// What registering a buffer gains: the same calls among processes, on the program's own buffers, on the same registered
// with ncclCommRegister, and on windows from ncclMemAlloc. The program's own are from cuMemCreate, or on the host from
// malloc, where registering changes nothing and is left out.
#include <list>

#include "base/arithmetic.h"
#include "host_rank.h"
#include "perf/thread_ranks.h"
#ifdef TUTTI_BENCH_CUDA
#include <cuda.h>

#include "perf/cuda_check.h"
#endif

namespace tutti::cli::bench {
namespace {

constexpr std::array<Named<Memory>, 2> kDevices{{{"host", Memory::Host}, {"gpu", Memory::Gpu}}};

#ifdef TUTTI_BENCH_CUDA
template <class Function, class... Arguments>
void callDriver(const char* name, Arguments... arguments) {
  void* address = nullptr;
  checkCuda(cudaGetDriverEntryPointByVersion(name, &address, 12000, cudaEnableDefault, nullptr), name);
  checkCuda(static_cast<cudaError_t>(reinterpret_cast<Function*>(address)(arguments...)), name);
}
#define CALL_DRIVER(name, ...) callDriver<decltype(name)>(#name, __VA_ARGS__)

// It lasts as long as the process.
Buffer allocateVirtual(std::size_t bytes) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
  const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  CUmemGenericAllocationHandle handle = 0;
  CUdeviceptr address = 0;
  CALL_DRIVER(cuMemCreate, &handle, bytes, &properties, 0);
  CALL_DRIVER(cuMemAddressReserve, &address, bytes, 0, 0, 0);
  CALL_DRIVER(cuMemMap, address, bytes, 0, handle, 0);
  CALL_DRIVER(cuMemSetAccess, address, bytes, &access, 1);
  return {reinterpret_cast<std::byte*>(address), [](std::byte*) {}};
}
#else
Buffer allocateVirtual(std::size_t /*bytes*/) { throw UsageError("this benchmark was built without CUDA"); }
#endif

void compareMemory(const Library& library, Member& member, const Plan& plan, Memory memory) {
  constexpr std::size_t kGranule = 2 << 20;
  const bool onGpu = memory == Memory::Gpu;
  const std::unique_ptr<Device> device = openDevice(memory, 0);
  const Communicator communicator(library, *device, member.fromLeader([&] { return library.newId(); }),
                                  member.firstRank(), plan.ranks);
  if (onGpu) {
    report(member, "device", device->name());
  } else {
    pinThisThread(member.firstRank());
  }

  const std::size_t bytes = roundUp(plan.mostBytes(), kGranule);
  const auto ownAreas = [&] {
    return onGpu ? Areas{allocateVirtual(bytes), allocateVirtual(bytes)} : ordinaryAreas(*device, bytes);
  };
  const Areas plain = ownAreas();
  const Areas registered = onGpu ? ownAreas() : Areas{};
  const Areas windows = libraryAreas(library, bytes);
  std::list<RegisteredBuffer> registrations;
  for (Buffer Areas::*area : {&Areas::send, &Areas::receive}) {
    if (onGpu) {
      registrations.emplace_back(library, communicator.handle(), Registration::Local, (registered.*area).get(), bytes);
    }
    registrations.emplace_back(library, communicator.handle(), Registration::Window, (windows.*area).get(), bytes);
  }

  std::vector<Comparison> comparisons;
  for (const Call& call : plan.calls()) {
    std::vector<Variant> variants{{"plain", call, plain.operands(), oneByOne(communicator)}};
    if (onGpu) variants.push_back({"registered", call, registered.operands(), oneByOne(communicator)});
    variants.push_back({"window", call, windows.operands(), oneByOne(communicator)});
    comparisons.emplace_back(member, *device, variants, onGpu ? Batching::onGpu() : Batching::onHost(call));
  }
  measureAll(member, comparisons, plan);
}

int run(std::span<char*> arguments) {
  const Flags flags(arguments, {{"--device", "host"}});
  if (flags.wantsHelp()) return 0;
  const Memory memory = parseChoice("--device", flags.text("--device"), kDevices).value;
  const Plan plan(flags);
  if (memory == Memory::Gpu && !gpuAvailable()) return kNoGpuExit;
  announceMemory(memory);
  const Library library(Library::tuttiPath());
  return runJob({{plan.ranks, 1, 1}, std::nullopt, kStallSeconds}, [&](Member& member) {
    compareMemory(library, member, plan, memory);
    return 0;
  });
}

}  // namespace
}  // namespace tutti::cli::bench

int main(int argc, char** argv) {
  return tutti::cli::exitStatusOf(argv[0], [&] { return tutti::cli::bench::run({argv + 1, argv + argc}); });
}
