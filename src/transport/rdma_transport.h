// The transport for RDMA networks, such as InfiniBand or RoCE, and the choice between it and TCP. UCX implements it.
#pragma once

#include <memory>

#include "base/settings/network.h"
#include "transport/endpoint.h"

namespace tutti::cluster {

// With TUTTI_GPU_DIRECT, messages of this size and more go by zero-copy rendezvous. UCX copies smaller ones, which for
// GPU memory would call the driver.
inline constexpr std::size_t kLeastZeroCopyBytes = 16 * kKiB;

class RdmaTransport {
 public:
  RdmaTransport() = default;
  RdmaTransport(const RdmaTransport&) = delete;
  RdmaTransport& operator=(const RdmaTransport&) = delete;
  virtual ~RdmaTransport() = default;

  // What a peer needs to reach this rank.
  virtual std::string workerAddress() const = 0;
  // Both ends must be GPU-aware for a message to come from or go to device memory.
  virtual bool isGpuAware() const = 0;

  // UCX may not notice a dead peer. `livenessSocket` is a TCP connection with no data that ends when the peer does.
  virtual std::unique_ptr<Endpoint> endpointTo(std::string_view workerAddress, net::Socket livenessSocket,
                                               bool forTransfers) = 0;
  // Registers memory with the adapters for as long as the result lives.
  virtual std::shared_ptr<void> registerMemory(std::span<std::byte> memory) = 0;
  // The same for a GPU rank's buffer. Null if it has to be staged. It may call the GPU's driver.
  virtual std::shared_ptr<void> registerGpuBuffer(std::span<const std::byte> buffer, bool peerIsGpuAware) = 0;
  // From any thread: gives what has been sent a little time to arrive.
  virtual void flush() noexcept = 0;
  // Ends the requests that destroying the endpoints could not cancel. The transport cannot be used afterwards.
  virtual void halt() noexcept = 0;
};

// Null if the settings and the hardware mean TCP. `bell` is notified when something arrives.
std::unique_ptr<RdmaTransport> chooseRdmaTransport(const Settings& settings, Network asked, bool onGpu, Doorbell& bell);
// The same, but it also tries UCX where TCP would do, and fails where that would fall back.
std::unique_ptr<RdmaTransport> openRdmaTransport(const Settings& settings, Network asked, bool onGpu, Doorbell& bell);
inline bool rdmaIsForced(Network asked) { return asked == Network::Ucx || asked == Network::Ib; }
bool rdmaIsForbidden(const Settings& settings, Network asked);
// Such as "mlx5_0:1". The filter is as NCCL_IB_HCA.
std::vector<std::string> activeRdmaPorts(std::string_view filter);

struct UcxChoice {
  std::string devices;  // A comma list of RDMA ports and network interfaces, or empty to leave the choice to UCX.
  bool takesGpuMemory;
  net::LinkTimeout timeout;
};

std::unique_ptr<RdmaTransport> openUcx(const UcxChoice& choice, Doorbell& bell);

}  // namespace tutti::cluster
