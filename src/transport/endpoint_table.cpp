#include "transport/endpoint_table.h"

#include <algorithm>

#include "base/log.h"
#include "base/timeouts.h"
#include "transport/tcp_endpoint.h"

namespace tutti::cluster {
namespace {

using namespace std::chrono_literals;

constexpr Duration kPeerCheckInterval = 20ms;

}  // namespace

EndpointTable::EndpointTable(const Membership& member, ControlCallbacks callbacks)
    : rank_(member.rank),
      transferUse_(member.traffic == Traffic::Calls ? net::Use::Transfers : net::Use::TaggedMessages),
      layout_(member.layout),
      health_(member.health),
      doorbells_(member.doorbells),
      callbacks_(std::move(callbacks)) {
  // A rank publishes one RDMA address, at init, and it belongs to the executor of its calls.
  if (callbacks_.connectionManager == nullptr || member.traffic != Traffic::Calls) return;
  const Settings settings;
  rdmaIsForced_ = rdmaIsForced(callbacks_.network);
  const RdmaRequest request{settings, callbacks_.network, callbacks_.locality, doorbells_[rank_]};
  gpuDirect_ = gpuDirectOf(request);
  rdma_ = chooseRdmaTransport(request);
  if (rdma_)
    callbacks_.connectionManager->offerRdma(rdma_->name(), rdma_->nic(), rdma_->workerAddress(), rdma_->isGpuAware());
  log::info(log::Topic::Init, text("Using network {}", rdma_ ? rdma_->name() : "Socket"));
}

bool EndpointTable::usesRdma(int peer) const {
  const net::ConnectionManager* manager = callbacks_.connectionManager;
  return rdma_ && !layout_.sameHost(peer, rank_) &&
         manager->connectHandleOf(rank_).sharesRdmaWith(manager->connectHandleOf(peer));
}

std::shared_ptr<void> EndpointTable::registerMemory(std::span<std::byte> memory) const {
  return rdma_ ? rdma_->registerMemory(memory) : nullptr;
}

std::shared_ptr<void> EndpointTable::registerGpuBuffer(std::span<const std::byte> buffer, std::optional<int> peer) const
    try {
  if (peer && (gpuDirect_ != GpuDirect::On || !usesRdma(*peer))) return nullptr;
  return rdma_->registerGpuBuffer(buffer, !peer || callbacks_.connectionManager->connectHandleOf(*peer).rdmaIsGpuAware);
} catch (const Error& error) {
  log::info(log::Topic::P2p, text("a buffer is staged, since {}", error.what()));
  return nullptr;
}

bool EndpointTable::takesGpuMemory() const {
  const Locality& locality = callbacks_.locality;
  return rdma_ && rdma_->isGpuAware() &&
         (rdma_->flushesGpuWrites() ? locality.seesFlushedNicWrites : locality.seesNicWrites);
}

bool EndpointTable::allTakeGpuMemory() const {
  if (!takesGpuMemory()) return false;
  for (int peer = 0; peer < layout_.ranks(); ++peer) {
    if (layout_.sameHost(peer, rank_)) continue;
    if (usesRdma(peer) && callbacks_.connectionManager->connectHandleOf(peer).rdmaIsGpuAware) continue;
    log::info(log::Topic::Init, text("GPUDirect is off for rank {}: rank {} does not have it", rank_, peer));
    return false;
  }
  return true;
}

std::size_t EndpointTable::bytesInFlight() const {
  return callbacks_.connectionManager != nullptr ? callbacks_.connectionManager->bytesInFlight() : 0;
}

bool EndpointTable::isLoopback() const {
  return callbacks_.connectionManager != nullptr && callbacks_.connectionManager->isLoopback();
}

net::Use EndpointTable::useOf(Purpose purpose) const {
  return purpose == Purpose::Collectives ? net::Use::Collectives : transferUse_;
}

bool EndpointTable::initiates(const Connection& connection) const {
  return connection.purpose == Purpose::Collectives ? rank_ < connection.peer : connection.purpose == Purpose::Sends;
}

EndpointTable::Connection& EndpointTable::activate(int peer, const Shape& shape) {
  const Purpose purpose = !shape.isTransfer()                    ? Purpose::Collectives
                          : shape.collective == Collective::Send ? Purpose::Sends
                                                                 : Purpose::Receives;
  const auto [entry, isNew] = connections_.try_emplace(3 * peer + static_cast<int>(purpose),
                                                       Connection{peer, purpose, {rank_, peer}, {rank_, peer}});
  Connection& connection = entry->second;
  if (isNew && rdmaIsForced_ && !usesRdma(peer)) {
    fail(Status::InvalidUsage, "NCCL_NET makes rank {} use {}, which rank {} does not", rank_, rdma_->name(), peer);
  } else if (isNew && initiates(connection)) {
    callbacks_.connectionManager->connect(peer, useOf(purpose));
  }
  if (!std::exchange(connection.isBusy, true)) busy_.push_back(&connection);
  return connection;
}

void EndpointTable::takeConnection(Connection& connection) {
  std::optional<net::Connected> connected =
      callbacks_.connectionManager->takeConnection(connection.peer, useOf(connection.purpose), initiates(connection));
  if (!connected) return;
  connection.wasRefused = wasRefused(*connected, layout_);
  if (connection.wasRefused) return;
  if (rdma_ && !usesRdma(connection.peer)) {
    log::info(log::Topic::Init,
              text("rank {} uses TCP with rank {}, which does not use {}", rank_, connection.peer, rdma_->name()));
  }
  // A CPU rank often has just one core, where a GPU rank's host has cores to spare.
  Doorbell* const writersBell = layout_[rank_].onGpu ? &doorbells_[rank_] : nullptr;
  connection.endpoint = usesRdma(connection.peer)
                            ? rdma_->endpointTo(*std::move(connected))
                            : endpointOverTcp(*callbacks_.connectionManager, *std::move(connected), writersBell);
}

bool EndpointTable::advance() {
  try {
    return advanceBusy();
  } catch (const OutOfStep&) {
    // This rank only knows that the calls differ now. The watchdog can find the first call on which they did, so it
    // gets time to report the better error.
    for (const auto deadline = Clock::now() + timeouts::kLastData; !health_.failed() && Clock::now() < deadline;) {
      std::this_thread::sleep_for(1ms);
    }
    throw;
  }
}

bool EndpointTable::advanceBusy() {
  bool movedAny = false;
  std::erase_if(busy_, [&](Connection* connection) {
    if (!connection->endpoint) takeConnection(*connection);
    if (!connection->endpoint) return false;
    bool moved = !connection->out.empty() && connection->endpoint->push(connection->out);
    moved |= !connection->in.empty() && connection->endpoint->pull(connection->in);
    if (moved) connection->failureDetector.clear();
    movedAny |= moved;
    connection->isBusy = !connection->out.empty() || !connection->in.empty();
    return !connection->isBusy;
  });
  return movedAny;
}

void EndpointTable::whileBlocked() {
  if (callbacks_.connectionManager == nullptr) return;
  const Clock::time_point now = Clock::now();
  const bool checks = now >= nextCheck_;
  if (checks) nextCheck_ = now + kPeerCheckInterval;
  const bool sleeps = doorbells_[rank_].isArmed();
  for (Connection* connection : busy_) {
    if (checks) checkPeer(*connection);
    if (sleeps && connection->endpoint) connection->endpoint->notifyWhenReady();
  }
}

void EndpointTable::checkPeer(Connection& connection) const {
  const net::Socket* ended = connection.endpoint ? connection.endpoint->endedSocket() : nullptr;
  const bool isAbsent = connection.failureDetector.findsAbsent(
      callbacks_, layout_, connection.peer,
      {.mayHaveData = connection.endpoint && connection.out.empty() && !usesRdma(connection.peer),
       .wasRefused = connection.wasRefused,
       .hasEnded = ended != nullptr,
       .isCutOff = ended != nullptr && ended->isCutOff()});
  if (!isAbsent || (connection.purpose == Purpose::Receives && callbacks_.excusesAbsence(connection.peer))) return;
  throw callbacks_.absenceOf(connection.peer);
}

void EndpointTable::flush() const noexcept {
  if (rdma_) rdma_->flush();
}

// Only RDMA can touch buffers behind this rank's back, so only its endpoints are destroyed. TCP sockets stay open, or
// the peers would report a closed connection before they learn the real error.
void EndpointTable::abandon() noexcept {
  for (const Connection* connection : std::exchange(busy_, {})) {
    if (connection->endpoint) connection->endpoint->abandon();
  }
  if (!rdma_) return;
  connections_.clear();
  rdma_->halt();
}

}  // namespace tutti::cluster
