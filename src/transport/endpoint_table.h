// A rank's endpoints towards other hosts, and the messages queued on them. Each is made when it is first needed: over
// UCX or a net plug-in if both ranks offer it, and otherwise over TCP.
#pragma once

#include <unordered_map>

#include "executor/executor.h"
#include "net/connection_manager.h"
#include "transport/failure_detector.h"
#include "transport/rdma_transport.h"

namespace tutti::cluster {

class EndpointTable {
 public:
  // Collectives share one connection to a peer, which the lower rank makes. Sends and receives are not ordered with
  // them or with each other, so each direction has its own, which the sender makes.
  enum class Purpose { Collectives, Sends, Receives };

  EndpointTable(const Membership& member, ControlCallbacks callbacks);

  const ControlCallbacks& callbacks() const { return callbacks_; }

  // As in RdmaTransport. They give null where it is not used.
  std::shared_ptr<void> registerMemory(std::span<std::byte> memory) const;
  // With a `peer` it is the program's buffer, which only TUTTI_GPU_DIRECT=1 allows. With none it is Tutti's own, for
  // all peers, which takesGpuMemory() must allow.
  std::shared_ptr<void> registerGpuBuffer(std::span<const std::byte> buffer, std::optional<int> peer) const;
  // Whether this rank can send from its GPU's memory, and receive there.
  bool takesGpuMemory() const;
  // Whether every rank on another host can also pass GPU memory to that transport. It is known once init has ended.
  bool allTakeGpuMemory() const;

  MessageQueue& outTo(int peer, const Shape& shape) { return activate(peer, shape).out; }
  MessageQueue& inFrom(int peer, const Shape& shape) { return activate(peer, shape).in; }
  // Returns whether anything moved.
  bool advance();
  // Call it while nothing moves. Fails if something never will.
  void whileBlocked();

  // How much a rank must keep on the network to fill the longest link.
  std::size_t bytesInFlight() const;
  bool isLoopback() const;
  void flush() const noexcept;
  void abandon() noexcept;

 private:
  struct Connection {
    int peer;
    Purpose purpose;
    MessageQueue out;
    MessageQueue in;
    std::unique_ptr<Endpoint> endpoint{};
    bool isBusy = false;
    bool wasRefused = false;
    FailureDetector failureDetector{};
  };

  Connection& activate(int peer, const Shape& shape);
  net::Use useOf(Purpose purpose) const;
  bool initiates(const Connection& connection) const;
  bool usesRdma(int peer) const;
  void takeConnection(Connection& connection);
  bool advanceBusy();
  void checkPeer(Connection& connection) const;

  int rank_;
  net::Use transferUse_;
  const Layout& layout_;
  const Health& health_;
  std::span<Doorbell> doorbells_;
  ControlCallbacks callbacks_;
  bool rdmaIsForced_ = false;
  GpuDirect gpuDirect_ = GpuDirect::Off;
  std::unique_ptr<RdmaTransport> rdma_;
  std::unordered_map<int, Connection> connections_;
  std::vector<Connection*> busy_;
  Clock::time_point nextCheck_;
};

}  // namespace tutti::cluster
