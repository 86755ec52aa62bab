// UCX's workers, endpoints and requests. A worker is for one thread at a time.
//
// UCX can abort the process if a worker or an endpoint is destroyed at either end while a connection is being made. So
// workers are never destroyed. They are pooled, and one with no requests left is used by the next communicator.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "base/waiting.h"
#include "transport/rdma_transport.h"
#include "transport/ucx_library.h"

namespace tutti::cluster {

using UcxMapping = std::shared_ptr<ucp_mem>;

class UcxRequest {
 public:
  UcxRequest() = default;
  explicit UcxRequest(ucs_status_ptr_t handle) : handle_(handle) {}
  UcxRequest(UcxRequest&& other) noexcept { std::swap(handle_, other.handle_); }
  UcxRequest& operator=(UcxRequest&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~UcxRequest();

  ucs_status_t status() const;
  void cancel(ucp_worker_h worker) const;
  // They poll the worker, and return whether the request has ended.
  bool endsWhile(const std::function<bool()>& keepWaiting, ucp_worker_h worker) const;
  bool endsBy(Clock::time_point deadline, ucp_worker_h worker) const {
    return endsWhile([&] { return Clock::now() < deadline; }, worker);
  }

 private:
  ucs_status_ptr_t handle_ = nullptr;
};

struct UcpEndpoint {
  ucp_ep_h handle = nullptr;
  bool failed = false;
  bool hasUnflushed = false;
};

class UcxWorker {
 public:
  // Fails unless UCX can carry a message with this choice.
  static UcxWorker& acquire(const UcxChoice& choice);
  void release() noexcept;

  ucp_worker_h handle() const { return handle_; }
  int eventDescriptor() const;
  std::string address() const;

  bool isGpuAware() const;
  std::shared_ptr<void> registerMemory(std::span<std::byte> memory) const;
  // Null unless it is host memory or, with `orOfGpu`, device memory.
  UcxMapping registerIfReachable(std::span<const std::byte> memory, bool orOfGpu) const;
  // Whether a NIC has registered it. Otherwise UCX would copy it through the GPU's driver.
  bool isRegisteredWithNic(const UcxMapping& mapping) const;

  // Its handle is null if the peer cannot be reached.
  UcpEndpoint& endpointFor(const std::string& address);
  // Ends whatever is under way with that peer.
  void close(const std::string& address, Clock::time_point deadline);
  // Returns whether all that was sent has arrived, or never will.
  bool flush(const std::function<bool()>& keepWaiting);

  UcxWorker(ucp_context_h context, std::uint64_t kind);

 private:
  ucs_status_t sendToSelf();
  ucs_status_t map(std::span<const std::byte> memory, bool isOfHost, UcxMapping& mapping) const;

  ucp_context_h context_;
  std::uint64_t kind_;
  ucp_worker_h handle_ = nullptr;
  bool inUse_ = true;
  std::map<std::string, UcpEndpoint> endpoints_;
};

}  // namespace tutti::cluster
