// The driver interface over the simulated GPU.
#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "base/error.h"
#include "base/immortal.h"
#include "base/os/shared_memory.h"
#include "gpu/stream/flags.h"
#include "kernels.h"
#include "memory.h"

namespace tutti::gpu {
namespace {

struct Handle {
  int process;
  int descriptor;
  std::byte* base;
  std::uint64_t id;
};

std::shared_ptr<sim::Event> native(const Event& event) { return std::static_pointer_cast<sim::Event>(event); }

bool offersPeerAccess() { return std::getenv("SIMULATE_NO_PEER_ACCESS") == nullptr; }

void checkReach(const ResidentLinks& links) {
  sim::checkReach(links.counts);
  for (int rank = 0; rank < links.ranks; ++rank) sim::checkReach(links.arenas[rank]);
}

void checkReach(const ResidentLinks& links, std::span<const ScheduledCall> calls) {
  checkReach(links);
  for (const ScheduledCall& scheduled : calls) {
    sim::checkReach(scheduled.call.input);
    sim::checkReach(scheduled.call.output);
  }
}

void checkReach(const ResidentCollectiveWork& work) { checkReach(work.links, {&work.scheduled, 1}); }

// Paced kernels get their addresses later, but a copy has by then tried each of their arenas.
void checkReach(Kernel kernel, Grid grid, const void* parameters) {
  if (kernel == Kernel::Copy) {
    for (const Copy& copy : std::span(static_cast<const CopyWork*>(parameters)->copies).first(grid.rows)) {
      sim::checkReach(copy.from);
      sim::checkReach(copy.to);
    }
  } else if (kernel == Kernel::ResidentCollective) {
    checkReach(*static_cast<const ResidentCollectiveWork*>(parameters));
  } else if (kernel == Kernel::ResidentSeries) {
    const auto& work = *static_cast<const ResidentSeriesWork*>(parameters);
    checkReach(work.links, std::span(work.calls).first(work.count));
  } else if (kernel == Kernel::ResidentTransfers) {
    checkReach(static_cast<const ResidentTransfersWork*>(parameters)->links);
  } else if (kernel == Kernel::WindowCollective) {
    const auto& work = *static_cast<const WindowCollectiveWork*>(parameters);
    checkReach(work.overLinks);
    for (int rank = 0; rank < work.overLinks.links.ranks; ++rank) sim::checkReach(work.inputs.of(rank));
  }
}

class SimulatedDriver final : public Driver {
 public:
  int deviceCount() override { return sim::Device::count(); }
  int currentDevice() override { return sim::Device::current().number(); }
  DeviceFacts facts(int device) override {
    DeviceFacts facts{.id = {static_cast<std::uint8_t>(device + 1)},
                      .multiprocessors = 8,
                      .cacheBytes = 50 << 20,
                      .seesAdaptersWrites = !sim::lacks.orderedNicWrites};
    tutti::text("5100:{:02X}:00.0", device + 1).copy(facts.busId.data(), facts.busId.size());
    return facts;
  }
  PeerFacts peerFacts(const GpuId& peer) override {
    const bool same = peer == facts(currentDevice()).id;
    return {.coherent = same || !sim::lacks.coherence, .nativeAtomics = same || !sim::lacks.peerAtomics};
  }
  int hardwareQueues() override { return sim::hardwareQueuesAskedFor() != 0 ? sim::hardwareQueuesAskedFor() : 8; }
  ThreadState enter(int device) override {
    sim::Device* previous = std::exchange(sim::Device::chosen, &sim::Device::numbered(device));
    ++sim::devicesEntered;
    return {previous, true, 0};
  }
  void leave(const ThreadState& previous) noexcept override {
    sim::Device::chosen = static_cast<sim::Device*>(previous.context);
    --sim::devicesEntered;
  }

  Memory allocate(std::size_t bytes, std::size_t /*zeroedBytes*/) override {
    if (sim::lacks.deviceMemory) fail(Status::DeviceError, "out of memory");
    ++sim::Device::current().counters.allocations;
    return sim::allocate(MemoryKind::Ipc, bytes);
  }
  Memory allocateVirtual(std::size_t bytes) override { return sim::allocate(MemoryKind::Virtual, bytes); }
  Memory pin(std::span<std::byte> host) override {
    if (sim::lacks.hostRegister) return nullptr;
    ++sim::Device::current().counters.allocations;
    return {host.data(), [](std::byte*) { sim::Stream::synchronizeAll(); }};
  }
  Memory allocatePinned(std::size_t bytes) override {
    const Memory pages = makePrivatePages(bytes);
    return {pages.get(), [pages](std::byte*) { sim::Stream::synchronizeAll(); }};
  }

  Memory importIpc(const IpcHandle& bytes) override {
    if (!offersPeerAccess()) fail(Status::DeviceError, "no peer access");
    if (std::getenv("SIMULATE_DROPPED_WRITES") != nullptr) return sim::allocate(MemoryKind::Private, 32 * kMiB, false);
    Handle handle{};
    std::memcpy(&handle, bytes.data(), sizeof handle);
    const std::string path = text("/proc/{}/fd/{}", handle.process, handle.descriptor);
    const std::lock_guard lock(mutex_);
    // As on a GPU, a mapping of freed memory blocks whatever its owner next has at that address.
    auto& [id, mapping] = imported_[{currentDevice(), handle.process, handle.base}];
    Memory memory = mapping.lock();
    if (memory) return id == handle.id ? memory : nullptr;
    memory = sim::import(FileDescriptor(checkSystem(open(path.c_str(), O_RDWR | O_CLOEXEC), "open a peer's memory")));
    id = handle.id;
    mapping = memory;
    return memory;
  }

  Memory reserveAddresses(std::size_t bytes) override { return sim::reserve(bytes); }
  Memory mapAt(std::byte* address, const FileDescriptor& file, std::size_t bytes) override {
    return sim::mapAt(address, file, bytes);
  }
  std::shared_ptr<void> trackVirtual(const void* /*address*/) override { return nullptr; }
  void awaitDevice() override { sim::Stream::synchronizeAll(); }
  std::size_t freeBytes() override { return sim::freeBytes(); }
  bool isPageable(const void* address) override { return sim::inspect(address).id == 0; }
  Allocation inspect(const void* address) override { return sim::inspect(address); }

  IpcHandle exportIpc(std::byte* base) override {
    if (sim::lacks.ipcExport) fail(Status::DeviceError, "this driver exports no IPC handles");
    const Handle handle{getpid(), sim::descriptorOf(base), base, sim::inspect(base).id};
    IpcHandle bytes{};
    std::memcpy(bytes.data(), &handle, sizeof handle);
    return bytes;
  }

  FileDescriptor exportVirtual(std::byte* base) override { return FileDescriptor(dup(sim::descriptorOf(base))); }

  bool enablePeerAccess(int device) override {
    if (!offersPeerAccess() || device == currentDevice()) return false;
    sim::Device::current().enableAccessTo(sim::Device::numbered(device));
    return true;
  }

  std::byte* allocateOnStream(Stream /*stream*/, std::size_t bytes) override {
    if (bytes >= std::size_t{1} << 40) fail(Status::DeviceError, "out of memory");
    auto block = std::make_shared<std::vector<std::byte>>(bytes);
    const std::lock_guard lock(mutex_);
    return pooled_.emplace(block->data(), block).first->first;
  }

  void freeOnStream(Stream stream, std::byte* address) noexcept override {
    const std::lock_guard lock(mutex_);
    sim::Stream::of(stream).enqueue([block = pooled_.extract(address).mapped()] {});
  }

  void copy(Stream stream, void* to, const void* from, std::size_t bytes) override {
    sim::Stream::of(stream).enqueue([=] { std::memcpy(to, from, bytes); });
  }

  void copyByEngine(Stream /*stream*/, std::byte* to, std::size_t halfBytes, std::span<const std::byte> from) override {
    std::memcpy(to, from.data(), halfBytes);
    std::memcpy(to + halfBytes, &from[from.size() / 2], halfBytes);
  }

  void apply(Stream stream, std::span<const FlagAction> actions) override {
    sim::Device::current().counters.streamWaits +=
        actions.size() - std::ranges::count(actions, FlagAction::Write, &FlagAction::kind);
    sim::Stream::of(stream).awaitRoom();
    sim::Stream::of(stream).enqueue([actions = std::vector(actions.begin(), actions.end())] {
      for (const FlagAction& action : actions) {
        if (action.kind == FlagAction::Write) {
          *reinterpret_cast<StreamWord*>(action.flag) = action.value;
        } else if (action.kind == FlagAction::AwaitCount) {
          sim::waitUntil([&] { return *reinterpret_cast<std::atomic<std::uint64_t>*>(action.flag) >= action.value; });
        } else {
          const Flag& flag = *reinterpret_cast<Flag*>(action.flag);
          sim::waitUntil([&] { return ((flag.state | std::uint64_t{flag.overrides} << 32) & action.value) != 0; });
        }
      }
    });
  }

  void launchHostFunction(Stream stream, void (*function)(void*), void* argument) override {
    sim::Stream::of(stream).enqueue([=] { function(argument); });
  }

  void loadKernels() override {}
  void launch(Stream stream, Kernel kernel, Grid grid, const void* parameters) override {
    if (sim::devicesEntered == 0) fail(Status::DeviceError, "a launch on whichever device the caller had chosen");
    sim::Device& device = sim::Stream::of(stream).device();
    if (&device != &sim::Device::current()) fail(Status::DeviceError, "a launch on another device's stream");
    checkReach(kernel, grid, parameters);
    ++device.counters.launches;
    ++sim::kernelsLaunched;
    sim::Stream::of(stream).awaitRoom();
    sim::Stream::of(stream).enqueue([&device, run = sim::bindKernel(kernel, grid, parameters)] {
      ++device.kernelsRunning;
      run();
      --device.kernelsRunning;
    });
  }

  Event createEvent() override { return std::make_shared<sim::Event>(); }
  void record(Stream stream, const Event& event, bool external) override {
    sim::Stream::of(stream).record(native(event), external);
  }
  void await(Stream stream, const Event& event, bool external) override {
    sim::Stream::of(stream).await(native(event), external);
  }
  bool finished(const Event& event) override {
    // A real driver is this slow while other processes start or end on the same GPU.
    if (std::getenv("SIMULATE_SLOW_QUERIES") != nullptr) usleep(400000);
    return native(event)->finished();
  }

  OwnedStream createStream() override { return {sim::Stream::create(), sim::Stream::destroy}; }
  bool idle(Stream stream) override { return sim::Stream::of(stream).idle(); }
  std::uint64_t streamId(Stream stream) override { return sim::Stream::of(stream).id(); }
  bool isBlocking(Stream stream) override { return isDefaultStream(stream); }
  std::uint64_t captureId(Stream stream) override {
    const sim::Graph* graph = sim::Stream::of(stream).capture();
    return graph != nullptr ? graph->id : 0;
  }
  void keepWithGraph(Stream stream, std::shared_ptr<void> resource) override {
    sim::Stream::of(stream).capture()->resources.push_back(std::move(resource));
  }

 private:
  std::mutex mutex_;
  std::map<std::byte*, std::shared_ptr<void>> pooled_;
  std::map<std::tuple<int, int, std::byte*>, std::pair<std::uint64_t, std::weak_ptr<std::byte>>> imported_;
};

}  // namespace

Availability findDriver() { return {&immortal<SimulatedDriver>(), {}}; }

}  // namespace tutti::gpu
