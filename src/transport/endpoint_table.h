// A rank's ways to its peers, each made when it is first needed, and the messages under way on them.
#pragma once

#include <unordered_map>

#include "executor/executor.h"
#include "transport/byte_endpoints.h"
#include "transport/failure_detector.h"
#include "transport/rdma_transport.h"

namespace tutti::cluster {

class EndpointTable {
 public:
  // Collectives share one route to a peer. Transfers have one each way, which the sender opens.
  enum class Purpose { Collectives, Sends, Receives };

  EndpointTable(const Membership& member, const RingBuffers& rings, ControlCallbacks controlCallbacks);

  const ControlCallbacks& controlCallbacks() const { return controlCallbacks_; }
  int indexOnHost(int rank) const;

  // As those of a RdmaTransport.
  std::shared_ptr<void> registerMemory(std::span<std::byte> memory) const;
  std::shared_ptr<void> registerGpuBuffer(std::span<const std::byte> buffer, int peer) const;

  MessageQueue& outTo(int peer, const Shape& shape) { return busyRoute(peer, shape).out; }
  MessageQueue& inFrom(int peer, const Shape& shape) { return busyRoute(peer, shape).in; }
  // Returns whether anything moved.
  bool advance();
  // Call it while nothing moves. Fails if something never will.
  void whileBlocked();

  void flush() const noexcept;
  void abandon() noexcept;

 private:
  struct Route {
    int peer;
    Purpose purpose;
    MessageQueue out;
    MessageQueue in;
    std::unique_ptr<Endpoint> endpoint{};
    bool isBusy = false;
    bool wasRefused = false;
    FailureDetector failureDetector{};
  };

  Route& busyRoute(int peer, const Shape& shape);
  bool dials(const Route& route) const;
  bool usesRdma(int peer) const;
  void takeConnection(Route& route);
  bool advanceBusy();
  void audit(Route& route) const;

  int rank_;
  const Layout& layout_;
  const Health& health_;
  std::span<Doorbell> doorbells_;
  std::vector<int> hostMates_;
  RingBuffers rings_;
  ControlCallbacks controlCallbacks_;
  bool rdmaIsForced_ = false;
  std::unique_ptr<RdmaTransport> rdma_;
  std::unordered_map<int, Route> routes_;
  std::vector<Route*> busy_;
  Clock::time_point nextAudit_;
};

}  // namespace tutti::cluster
