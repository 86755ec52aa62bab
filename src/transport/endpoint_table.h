// A rank's ways to its peers, each made when it is first needed, and the parcels under way on them.
#pragma once

#include <unordered_map>

#include "executor/executor.h"
#include "transport/byte_endpoints.h"
#include "transport/failure_detector.h"
#include "transport/rdma_transport.h"

namespace tutti::cluster {

class Routes {
 public:
  // Collectives share one route to a peer. Transfers have one each way, which the sender opens.
  enum class Purpose { Collectives, Sends, Receives };

  Routes(const Membership& member, const Rings& rings, Liaison liaison);

  const Liaison& liaison() const { return liaison_; }
  int indexOnHost(int rank) const;

  // As those of a FabricWire.
  std::shared_ptr<void> enrol(std::span<std::byte> memory) const;
  std::shared_ptr<void> enrolGpuBuffer(std::span<const std::byte> buffer, int peer) const;

  Parcels& outTo(int peer, const Shape& shape) { return busyRoute(peer, shape).out; }
  Parcels& inFrom(int peer, const Shape& shape) { return busyRoute(peer, shape).in; }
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
    Parcels out;
    Parcels in;
    std::unique_ptr<Way> way{};
    bool isBusy = false;
    bool wasRefused = false;
    Suspicion suspicion{};
  };

  Route& busyRoute(int peer, const Shape& shape);
  bool dials(const Route& route) const;
  bool usesFabric(int peer) const;
  void pickUp(Route& route);
  bool advanceBusy();
  void audit(Route& route) const;

  int rank_;
  const Layout& layout_;
  const Health& health_;
  std::span<Doorbell> doorbells_;
  std::vector<int> hostMates_;
  Rings rings_;
  Liaison liaison_;
  bool fabricIsForced_ = false;
  std::unique_ptr<FabricWire> fabric_;
  std::unordered_map<int, Route> routes_;
  std::vector<Route*> busy_;
  Clock::time_point nextAudit_;
};

}  // namespace tutti::cluster
