// The transport over an NCCL net plug-in.
//
// The rank posts and polls its own requests. All else is done by a `tutti-net` thread, one for each rank:
//
// - It makes and closes connections and registers memory with them, because a plug-in may call the GPU's driver for
//   those, which a proxy thread must not.
// - It polls while the rank sleeps, since a plug-in has no descriptor to wait on, and completes eager sends.
//
// Ranks do not share that thread. A plug-in may give each calling thread one fabric endpoint, as aws-ofi-nccl does, and
// break it if a connection is closed with requests in flight. Then one communicator's abort would fail all the others.
#include <algorithm>
#include <condition_variable>
#include <future>
#include <list>

#include "base/os/system.h"
#include "base/timeouts.h"
#include "transport/gpu_direct_trial.h"
#include "transport/plugin_deregistrar.h"
#include "transport/plugin_link.h"
#include "transport/rdma_transport.h"

namespace tutti::cluster {
namespace {

using namespace std::chrono_literals;

// What a rank tells its peers in place of an address.
struct PluginOffer {
  std::uint64_t pieceBytes;
  std::uint64_t takesProgramsBuffers;  // On its GPU. Tutti's own buffers there hold no small messages.
};

// What the rank and its thread share. The thread may outlive the transport, if the plug-in is slow to close.
class PluginService {
 public:
  PluginService(std::unique_ptr<PluginContext> itsContext, Doorbell& itsBell)
      : context(std::move(itsContext)), bell(&itsBell) {}

  void run(const std::string& plugin, bool isGpuAware, const std::function<std::shared_ptr<void>()>& enterDevice,
           std::promise<void>& started) {
    std::shared_ptr<void> deviceScope;
    try {
      deviceScope = enterDevice();
      connectToSelf(plugin);
      if (isGpuAware) deregistrar.emplace(enterDevice);
      started.set_value();
    } catch (...) {
      started.set_exception(std::current_exception());
    }
    PluginLink::Lock lock(mutex);
    serveUntilStopped(lock);
    lock.unlock();
    toSelf->close();
    fromSelf_->close();
    deregistrar.reset();
    context.reset();
    deviceScope.reset();
    lock.lock();
    hasEnded = true;
    linksChanged.notify_all();
  }

  bool rankSleeps() const { return bell != nullptr && bell->isArmed(); }
  void wakeThread() {
    hasNews_ = true;
    isIdle = false;
    news_.notify_one();
  }

  std::unique_ptr<PluginContext> context;
  // Memory is first registered with this connection, which shows at once whether that works. Most plug-ins then have
  // it in a cache, so that registering it with the others costs little and needs no driver.
  const std::shared_ptr<PluginConnection> toSelf = std::make_shared<PluginConnection>(*context, true);
  std::optional<PluginDeregistrar> deregistrar;  // If the transport takes GPU memory.

  std::mutex mutex;  // Guards the rest.
  std::condition_variable linksChanged;
  std::list<PluginLink> links;
  PluginRegions regions;
  Doorbell* bell;         // Null once the transport has been destroyed, which stops the thread.
  bool isHalted = false;  // Every link has been abandoned.
  bool isIdle = false;
  bool hasEnded = false;

 private:
  // This also makes the plug-in allocate what it needs for this thread, before any stream can be waiting for it.
  void connectToSelf(const std::string& plugin) {
    plugin_abi::Handle handle = fromSelf_->listen();
    for (const Clock::time_point deadline = Clock::now() + timeouts::kRdmaSelfTest;;) {
      const bool isConnected = toSelf->tryToConnect(handle);
      if (fromSelf_->tryToAccept() && isConnected) break;
      if (Clock::now() > deadline)
        fail(Status::SystemError, "the net plug-in {} cannot connect to its own rank", plugin);
      std::this_thread::sleep_for(kShortestPause);
    }
    PluginRegion(kPageBytes).registerWith(toSelf);
  }

  void serveUntilStopped(PluginLink::Lock& lock) {
    for (Clock::time_point lastMove = Clock::now(); bell != nullptr || !links.empty();) {
      hasNews_ = false;
      if (serveLinks(lock)) {
        if (bell != nullptr) bell->notify();
        linksChanged.notify_all();
        lastMove = Clock::now();
        continue;
      }
      if (hasNews_) continue;
      isIdle = std::ranges::none_of(links, [&](const PluginLink& link) { return link.needsService(rankSleeps()); });
      if (isIdle) {
        news_.wait(lock);
        lastMove = Clock::now();
      } else {
        news_.wait_for(lock, std::clamp<Duration>((Clock::now() - lastMove) / 16, kShortestPause, kLongestPause));
        if (hasNews_) lastMove = Clock::now();
      }
    }
  }

  // Only this thread removes links, so they stay in place while the lock is released.
  bool serveLinks(PluginLink::Lock& lock) {
    if (isHalted && !links.empty()) {
      closeLinks(lock);
      return true;
    }
    bool moved = false;
    for (PluginLink& link : links) {
      try {
        moved |= link.serve(lock, rankSleeps());
      } catch (const std::exception&) {  // There was no memory to record a fault, so the next round finds it again.
      }
    }
    return moved;
  }

  // Closing may wait for the stream, so the NIC first loses its right to the buffers that are about to be poisoned. A
  // plug-in's cache keeps that right until the last connection has deregistered them.
  void closeLinks(PluginLink::Lock& lock) {
    lock.unlock();
    for (PluginLink& link : links) link.deregisterAll();
    toSelf->deregisterAll();
    for (PluginLink& link : links) link.close();
    lock.lock();
    links.clear();
  }

  static constexpr Duration kShortestPause = 20us;
  static constexpr Duration kLongestPause = 1ms;

  const std::shared_ptr<PluginConnection> fromSelf_ = std::make_shared<PluginConnection>(*context, false);
  std::condition_variable news_;
  bool hasNews_ = false;
};

class PluginEndpoint final : public Endpoint {
 public:
  PluginEndpoint(PluginService& service, PluginChannel::Format format, net::Connected& connected) : service_(service) {
    const std::lock_guard lock(service_.mutex);
    if (service_.isHalted) fail(Status::InternalError, "a transport was used after its rank had failed");
    link_ = &service_.links.emplace_back(*service_.context, format, connected.peer, std::move(connected.socket));
  }
  ~PluginEndpoint() override {
    const std::lock_guard lock(service_.mutex);
    link_->abandon();
  }

  bool push(MessageQueue& messages) override { return move(true, messages); }
  bool pull(MessageQueue& messages) override { return move(false, messages); }
  const net::Socket* endedSocket() override {
    const std::lock_guard lock(service_.mutex);
    return link_->endedSocket();
  }

 private:
  bool move(bool sends, MessageQueue& messages) {
    const std::lock_guard lock(service_.mutex);
    const bool moved = link_->move(sends, messages, service_.regions, service_.rankSleeps());
    if (moved) service_.bell->notify();  // Or it would stay armed, and the thread would take the rank to be asleep.
    if ((service_.isIdle || moved) && link_->needsService(service_.rankSleeps())) service_.wakeThread();
    return moved;
  }

  PluginService& service_;
  PluginLink* link_;
};

class PluginTransport final : public RdmaTransport {
 public:
  PluginTransport(NetPlugin& plugin, const PluginDevice& device, const PluginChoice& choice, const Locality& locality,
                  Doorbell& bell)
      : plugin_(plugin),
        timeout_(choice.timeout),
        isDeviceMemory_(locality.isDeviceMemory),
        nic_(device.number),
        isGpuAware_(choice.gpuDirect != GpuDirect::Off && device.nic.gdr),
        flushesGpuWrites_(device.needsFlush || !locality.seesNicWrites),
        offer_{std::min(device.mostMessageBytes, PluginChannel::kMostPieceBytes),
               isGpuAware_ && choice.gpuDirect == GpuDirect::On},
        service_(std::make_shared<PluginService>(plugin.open(nic_, locality.communicator, choice.trafficClass), bell)) {
    startService(locality);
  }
  ~PluginTransport() override { stopService(); }

  std::string name() const override { return plugin_.name(); }
  int nic() const override { return nic_; }
  std::string workerAddress() const override { return {reinterpret_cast<const char*>(&offer_), sizeof offer_}; }
  bool isGpuAware() const override { return isGpuAware_; }
  bool flushesGpuWrites() const override { return flushesGpuWrites_; }

  std::unique_ptr<Endpoint> endpointTo(net::Connected connected) override {
    PluginOffer peers{};
    connected.workerAddress.copy(reinterpret_cast<char*>(&peers), sizeof peers);
    if (connected.workerAddress.size() != sizeof peers || peers.pieceBytes < PluginChannel::kSlotBytes)
      fail(Status::RemoteError, "rank {} did not describe its net plug-in", connected.peer);
    const PluginChannel::Format format{std::min(offer_.pieceBytes, peers.pieceBytes),
                                       offer_.takesProgramsBuffers == 0 && peers.takesProgramsBuffers == 0,
                                       plugin_.mostRequests(), flushesGpuWrites_};
    return std::make_unique<PluginEndpoint>(*service_, format, connected);
  }

  std::shared_ptr<void> registerMemory(std::span<std::byte> memory) override { return addRegion(memory, false); }

  // Each end of a plug-in's connection has its own kind of memory, so the peer's does not matter.
  std::shared_ptr<void> registerGpuBuffer(std::span<const std::byte> buffer, bool /*peerIsGpuAware*/) override {
    if (!isGpuAware() || !isDeviceMemory_(buffer)) return nullptr;
    return addRegion({const_cast<std::byte*>(buffer.data()), buffer.size()}, true);
  }

  void flush() noexcept override try {
    PluginLink::Lock lock(service_->mutex);
    std::list<PluginLink>& links = service_->links;
    service_->linksChanged.wait_for(lock, timeouts::kPluginFlush,
                                    [&] { return std::ranges::none_of(links, &PluginLink::hasUnconfirmedSends); });
    for (PluginLink& link : links) link.repeatUnconfirmedSendsOverTcp();
    const Clock::time_point start = Clock::now();
    const auto isAwaited = [&](PluginLink& link) {
      if (link.isAbandoned() || link.hasDeliveredRepeats()) return false;
      return Clock::now() < start + (link.isSilent() ? timeout_.longestRecovery() : timeouts::kPluginRepeat);
    };
    while (std::ranges::count_if(links, isAwaited) != 0) service_->linksChanged.wait_for(lock, 1ms);
  } catch (const std::exception&) {  // Out of memory. The peer then gets an error that this rank has left.
  }

  void halt() noexcept override {
    PluginLink::Lock lock(service_->mutex);
    service_->isHalted = true;
    service_->wakeThread();
    service_->linksChanged.wait_for(lock, timeouts::kPluginHalt, [&] { return service_->links.empty(); });
  }

 private:
  void startService(const Locality& locality) {
    const auto started = std::make_shared<std::promise<void>>();
    std::future<void> outcome = started->get_future();
    thread_ = startThread("tutti-net", [service = service_, plugin = name(), takesGpuMemory = isGpuAware(),
                                        enterDevice = locality.enterDevice, started](const std::stop_token&) {
      service->run(plugin, takesGpuMemory, enterDevice, *started);
    });
    try {
      outcome.get();
    } catch (...) {
      stopService();
      throw;
    }
  }

  void stopService() noexcept {
    PluginLink::Lock lock(service_->mutex);
    service_->bell = nullptr;
    service_->isHalted = true;
    service_->wakeThread();
    if (!service_->linksChanged.wait_for(lock, timeouts::kPluginClose, [&] { return service_->hasEnded; }))
      thread_.detach();
  }

  std::shared_ptr<PluginRegion> addRegion(std::span<std::byte> memory, bool onGpu) {
    if (memory.empty()) return nullptr;
    PluginDeregistrar::awaitDropped(memory);
    auto made = std::make_unique<PluginRegion>(memory, onGpu);
    made->registerWith(service_->toSelf);
    std::shared_ptr<PluginRegion> region = onGpu ? service_->deregistrar->adopt(std::move(made)) : std::move(made);
    const std::lock_guard lock(service_->mutex);
    std::erase_if(service_->regions, [](const std::weak_ptr<PluginRegion>& known) { return known.expired(); });
    service_->regions.push_back(region);
    return region;
  }

  NetPlugin& plugin_;
  net::LinkTimeout timeout_;
  std::function<bool(std::span<const std::byte>)> isDeviceMemory_;
  int nic_;
  bool isGpuAware_;
  bool flushesGpuWrites_;
  PluginOffer offer_;
  std::shared_ptr<PluginService> service_;
  std::jthread thread_;
};

}  // namespace

std::unique_ptr<RdmaTransport> openPlugin(NetPlugin& plugin, const PluginChoice& choice, const Locality& locality,
                                          Doorbell& bell) {
  const std::shared_ptr<void> deviceScope = locality.enterDevice();
  const std::vector<PluginDevice>& devices = plugin.start();
  std::vector<topo::Nic> nics;
  nics.reserve(devices.size());
  for (const PluginDevice& each : devices) nics.push_back(each.nic);
  const PluginDevice& device = devices[locality.chooseNic(nics)];
  if (device.mostMessageBytes < PluginChannel::kSlotBytes) {
    fail(Status::SystemError, "the net plug-in {} takes messages of only {} bytes", plugin.name(),
         device.mostMessageBytes);
  }
  const RdmaCandidate candidate{
      .name = text("device {} of the net plug-in {}", device.number, plugin.name()),
      .nic = &device.nic,
      .obstacle = !device.nic.gdr                  ? "the device takes no GPU memory"
                  : !locality.seesFlushedNicWrites ? "the GPU's kernels may miss a NIC's writes even after a flush"
                                                   : "",
      .open = [&](GpuDirect gpuDirect) {
        return std::make_unique<PluginTransport>(
            plugin, device, PluginChoice{choice.trafficClass, gpuDirect, choice.timeout}, locality, bell);
      }};
  return openAfterTrial(candidate, choice.gpuDirect, locality);
}

}  // namespace tutti::cluster
