// The transports for RDMA networks, such as InfiniBand, RoCE or EFA: UCX, and NCCL's net plug-ins. A rank has at most
// one, and uses TCP with the peers that do not have the same.
#pragma once

#include <memory>

#include "base/settings/network.h"
#include "net/connection_manager.h"
#include "transport/endpoint.h"
#include "transport/locality.h"
#include "transport/ucx_settings.h"

namespace tutti::cluster {

// The values of TUTTI_GPU_DIRECT, in its order. On gives a transport any GPU memory that it accepts. Auto gives it only
// Tutti's own, and only if the NIC itself reaches that.
enum class GpuDirect { Off, On, Auto };

// With GPUDirect, messages of this size and more go by zero-copy rendezvous. UCX copies smaller ones, which for GPU
// memory would call the driver.
inline constexpr std::size_t kLeastZeroCopyBytes = 16 * kKiB;

class RdmaTransport {
 public:
  RdmaTransport() = default;
  RdmaTransport(const RdmaTransport&) = delete;
  RdmaTransport& operator=(const RdmaTransport&) = delete;
  virtual ~RdmaTransport() = default;

  // "UCX", or the plug-in's.
  virtual std::string name() const = 0;
  // The number of the rank's NIC, for logs.
  virtual int nic() const = 0;
  // What a peer needs to reach this rank.
  virtual std::string workerAddress() const = 0;
  // Whether a message can come from or go to device memory.
  virtual bool isGpuAware() const = 0;
  // Whether it flushes what it receives into device memory.
  virtual bool flushesGpuWrites() const = 0;

  // The fabric may not notice a dead peer, so the endpoint keeps the TCP connection, which ends when the peer does.
  virtual std::unique_ptr<Endpoint> endpointTo(net::Connected connected) = 0;
  // Registers memory with the adapters for as long as the result lives.
  virtual std::shared_ptr<void> registerMemory(std::span<std::byte> memory) = 0;
  // The same for a GPU rank's buffer. It gives null or fails if that has to be staged. It may call the GPU's driver.
  virtual std::shared_ptr<void> registerGpuBuffer(std::span<const std::byte> buffer, bool peerIsGpuAware) = 0;
  // From any thread, as the rank leaves: gives what has been sent a little time to arrive.
  virtual void flush() noexcept = 0;
  // Ends the requests that destroying the endpoints could not cancel. The transport cannot be used afterwards.
  virtual void halt() noexcept = 0;
  // Keeps another transport open until this one has been closed.
  void closeLater(std::unique_ptr<RdmaTransport> other) { other_ = std::move(other); }

 private:
  std::unique_ptr<RdmaTransport> other_;
};

// What a rank asks of a transport. `bell` is notified when something arrives.
struct RdmaRequest {
  const Settings& settings;
  const Network& network;
  const Locality& locality;
  Doorbell& bell;
};

// Off for a CPU rank.
GpuDirect gpuDirectOf(const RdmaRequest& request);
// The first that starts, of the plug-ins and then UCX. Null if the settings and the hardware mean TCP.
std::unique_ptr<RdmaTransport> chooseRdmaTransport(const RdmaRequest& request);
inline bool rdmaIsForced(const Network& asked) { return asked.kind != Network::Any && asked.kind != Network::Socket; }

// The steps of that choice, for `tutti doctor`. `problems` gains the reason for each plug-in that is passed over.
std::unique_ptr<RdmaTransport> openFirstPlugin(const RdmaRequest& request, std::vector<std::string>& problems);
bool ucxIsForbidden(const Settings& settings, const Network& asked);
// It tries UCX even where TCP would do, and fails where the choice would fall back.
std::unique_ptr<RdmaTransport> openUcx(const RdmaRequest& request);

struct UcxChoice {
  std::string devices;  // A comma list of RDMA ports and network interfaces, or empty to leave the choice to UCX.
  int nic;
  std::vector<UcxSetting> fabricSettings;
  GpuDirect gpuDirect;
  net::LinkTimeout timeout;
};

std::unique_ptr<RdmaTransport> openUcx(const UcxChoice& choice, Doorbell& bell);

class NetPlugin;

struct PluginChoice {
  int trafficClass;
  GpuDirect gpuDirect;
  net::LinkTimeout timeout;
};

std::unique_ptr<RdmaTransport> openPlugin(NetPlugin& plugin, const PluginChoice& choice, const Locality& locality,
                                          Doorbell& bell);

}  // namespace tutti::cluster
