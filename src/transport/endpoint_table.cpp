#include "transport/endpoint_table.h"

#include <algorithm>

#include "base/log.h"

namespace tutti::cluster {
namespace {

using namespace std::chrono_literals;

constexpr Duration kAuditInterval = 20ms;

net::Use useOf(EndpointTable::Purpose purpose) {
  return purpose == EndpointTable::Purpose::Collectives ? net::Use::Collectives : net::Use::Transfers;
}

}  // namespace

EndpointTable::EndpointTable(const Membership& member, const RingBuffers& rings, ControlCallbacks controlCallbacks)
    : rank_(member.rank),
      layout_(member.layout),
      health_(member.health),
      doorbells_(member.doorbells),
      rings_(rings),
      controlCallbacks_(std::move(controlCallbacks)) {
  for (int rank = 0; rank < layout_.ranks(); ++rank) {
    if (layout_.sameHost(rank, rank_)) hostMates_.push_back(rank);
  }
  if (controlCallbacks_.connectionManager == nullptr) return;
  const Settings settings;
  rdmaIsForced_ = rdmaIsForced(controlCallbacks_.network);
  rdma_ = chooseRdmaTransport(settings, controlCallbacks_.network, layout_[rank_].onGpu, doorbells_[rank_]);
  if (rdma_) controlCallbacks_.connectionManager->offerRdma(rdma_->workerAddress(), rdma_->knowsGpus());
  log::info(log::Topic::Init, text("Using network {}", rdma_ ? "UCX" : "Socket"));
}

int EndpointTable::indexOnHost(int rank) const {
  return static_cast<int>(std::lower_bound(hostMates_.begin(), hostMates_.end(), rank) - hostMates_.begin());
}

bool EndpointTable::usesRdma(int peer) const {
  return rdma_ && !layout_.sameHost(peer, rank_) &&
         controlCallbacks_.connectionManager->connectHandleOf(peer).offersRdma;
}

std::shared_ptr<void> EndpointTable::registerMemory(std::span<std::byte> memory) const {
  return rdma_ ? rdma_->registerMemory(memory) : nullptr;
}

std::shared_ptr<void> EndpointTable::registerGpuBuffer(std::span<const std::byte> buffer, int peer) const {
  if (!usesRdma(peer)) return nullptr;
  return rdma_->registerGpuBuffer(buffer, controlCallbacks_.connectionManager->connectHandleOf(peer).rdmaKnowsGpus);
}

bool EndpointTable::dials(const Route& route) const {
  return route.purpose == Purpose::Collectives ? rank_ < route.peer : route.purpose == Purpose::Sends;
}

EndpointTable::Route& EndpointTable::busyRoute(int peer, const Shape& shape) {
  const Purpose purpose = !shape.isTransfer()                    ? Purpose::Collectives
                          : shape.collective == Collective::Send ? Purpose::Sends
                                                                 : Purpose::Receives;
  const auto [entry, isNew] =
      routes_.try_emplace(3 * peer + static_cast<int>(purpose), Route{peer, purpose, {rank_, peer}, {rank_, peer}});
  Route& route = entry->second;
  if (isNew && layout_.sameHost(peer, rank_)) {
    route.endpoint =
        rings_.endpointBetween(indexOnHost(rank_), indexOnHost(peer), shape.isTransfer(), doorbells_[peer]);
  } else if (isNew && rdmaIsForced_ && !usesRdma(peer)) {
    fail(Status::InvalidUsage, "NCCL_NET makes rank {} use UCX, which rank {} does not", rank_, peer);
  } else if (isNew && dials(route)) {
    controlCallbacks_.connectionManager->connect(peer, useOf(purpose));
  }
  if (!std::exchange(route.isBusy, true)) busy_.push_back(&route);
  return route;
}

void EndpointTable::takeConnection(Route& route) {
  std::optional<net::Connected> connected =
      controlCallbacks_.connectionManager->takeConnection(route.peer, useOf(route.purpose), dials(route));
  if (!connected) return;
  route.wasRefused = wasRefused(*connected, layout_);
  if (route.wasRefused) return;
  route.endpoint = usesRdma(route.peer) ? rdma_->endpointTo(connected->workerAddress, std::move(connected->socket),
                                                            route.purpose != Purpose::Collectives)
                                        : endpointOverTcp(std::move(connected->socket));
}

bool EndpointTable::advance() {
  try {
    return advanceBusy();
  } catch (const OutOfStep&) {
    // The control plane can say on which call the ranks parted.
    for (const auto deadline = Clock::now() + kGraceForData; !health_.failed() && Clock::now() < deadline;) {
      std::this_thread::sleep_for(1ms);
    }
    throw;
  }
}

bool EndpointTable::advanceBusy() {
  bool movedAny = false;
  std::erase_if(busy_, [&](Route* route) {
    if (!route->endpoint) takeConnection(*route);
    if (!route->endpoint) return false;
    bool moved = !route->out.empty() && route->endpoint->push(route->out);
    moved |= !route->in.empty() && route->endpoint->pull(route->in);
    if (moved) route->failureDetector.clear();
    movedAny |= moved;
    route->isBusy = !route->out.empty() || !route->in.empty();
    return !route->isBusy;
  });
  return movedAny;
}

void EndpointTable::whileBlocked() {
  if (controlCallbacks_.connectionManager == nullptr) return;
  const Clock::time_point now = Clock::now();
  const bool audits = now >= nextAudit_;
  if (audits) nextAudit_ = now + kAuditInterval;
  const bool sleeps = doorbells_[rank_].isArmed();
  for (Route* route : busy_) {
    if (audits && !layout_.sameHost(route->peer, rank_)) audit(*route);
    const net::Socket* socket = sleeps && route->endpoint ? route->endpoint->socketToAwait() : nullptr;
    if (socket != nullptr)
      controlCallbacks_.connectionManager->notifyWhenReady(*socket, !route->in.empty(), !route->out.empty());
  }
}

void EndpointTable::audit(Route& route) const {
  const net::Socket* ended = route.endpoint ? route.endpoint->endedSocket() : nullptr;
  route.failureDetector.review(controlCallbacks_, layout_, route.peer,
                               {.mayStillBring = route.endpoint && route.out.empty() && !usesRdma(route.peer),
                                .wasRefused = route.wasRefused,
                                .hasEnded = ended != nullptr,
                                .isCutOff = ended != nullptr && ended->isCutOff()});
}

void EndpointTable::flush() const noexcept {
  if (rdma_) rdma_->flush();
}

// The sockets stay open, since the peers are about to hear the real reason.
void EndpointTable::abandon() noexcept {
  busy_.clear();
  if (!rdma_) return;
  routes_.clear();
  rdma_->halt();
}

}  // namespace tutti::cluster
