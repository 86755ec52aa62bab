#include "transport/endpoint_table.h"

#include <algorithm>

#include "base/log.h"

namespace tutti::cluster {
namespace {

using namespace std::chrono_literals;

constexpr Duration kAuditInterval = 20ms;

net::Use useOf(Routes::Purpose purpose) {
  return purpose == Routes::Purpose::Collectives ? net::Use::Collectives : net::Use::Transfers;
}

}  // namespace

Routes::Routes(const Membership& member, const Rings& rings, Liaison liaison)
    : rank_(member.rank),
      layout_(member.layout),
      health_(member.health),
      doorbells_(member.doorbells),
      rings_(rings),
      liaison_(std::move(liaison)) {
  for (int rank = 0; rank < layout_.ranks(); ++rank) {
    if (layout_.sameHost(rank, rank_)) hostMates_.push_back(rank);
  }
  if (liaison_.switchboard == nullptr) return;
  const Settings settings;
  fabricIsForced_ = fabricIsForced(liaison_.network);
  fabric_ = chooseFabricWire(settings, liaison_.network, layout_[rank_].onGpu, doorbells_[rank_]);
  if (fabric_) liaison_.switchboard->offerFabric(fabric_->greeting(), fabric_->knowsGpus());
  log::info(log::Topic::Init, text("Using network {}", fabric_ ? "UCX" : "Socket"));
}

int Routes::indexOnHost(int rank) const {
  return static_cast<int>(std::lower_bound(hostMates_.begin(), hostMates_.end(), rank) - hostMates_.begin());
}

bool Routes::usesFabric(int peer) const {
  return fabric_ && !layout_.sameHost(peer, rank_) && liaison_.switchboard->listingOf(peer).offersFabric;
}

std::shared_ptr<void> Routes::enrol(std::span<std::byte> memory) const {
  return fabric_ ? fabric_->enrol(memory) : nullptr;
}

std::shared_ptr<void> Routes::enrolGpuBuffer(std::span<const std::byte> buffer, int peer) const {
  if (!usesFabric(peer)) return nullptr;
  return fabric_->enrolGpuBuffer(buffer, liaison_.switchboard->listingOf(peer).fabricKnowsGpus);
}

bool Routes::dials(const Route& route) const {
  return route.purpose == Purpose::Collectives ? rank_ < route.peer : route.purpose == Purpose::Sends;
}

Routes::Route& Routes::busyRoute(int peer, const Shape& shape) {
  const Purpose purpose = !shape.isTransfer()                    ? Purpose::Collectives
                          : shape.collective == Collective::Send ? Purpose::Sends
                                                                 : Purpose::Receives;
  const auto [entry, isNew] =
      routes_.try_emplace(3 * peer + static_cast<int>(purpose), Route{peer, purpose, {rank_, peer}, {rank_, peer}});
  Route& route = entry->second;
  if (isNew && layout_.sameHost(peer, rank_)) {
    route.way = rings_.wayBetween(indexOnHost(rank_), indexOnHost(peer), shape.isTransfer(), doorbells_[peer]);
  } else if (isNew && fabricIsForced_ && !usesFabric(peer)) {
    fail(Status::InvalidUsage, "NCCL_NET makes rank {} use UCX, which rank {} does not", rank_, peer);
  } else if (isNew && dials(route)) {
    liaison_.switchboard->call(peer, useOf(purpose));
  }
  if (!std::exchange(route.isBusy, true)) busy_.push_back(&route);
  return route;
}

void Routes::pickUp(Route& route) {
  std::optional<net::Connected> connected =
      liaison_.switchboard->pickUp(route.peer, useOf(route.purpose), dials(route));
  if (!connected) return;
  route.wasRefused = wasRefused(*connected, layout_);
  if (route.wasRefused) return;
  route.way = usesFabric(route.peer) ? fabric_->wayTo(connected->greeting, std::move(connected->socket),
                                                      route.purpose != Purpose::Collectives)
                                     : wayOverTcp(std::move(connected->socket));
}

bool Routes::advance() {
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

bool Routes::advanceBusy() {
  bool movedAny = false;
  std::erase_if(busy_, [&](Route* route) {
    if (!route->way) pickUp(*route);
    if (!route->way) return false;
    bool moved = !route->out.empty() && route->way->push(route->out);
    moved |= !route->in.empty() && route->way->pull(route->in);
    if (moved) route->suspicion.clear();
    movedAny |= moved;
    route->isBusy = !route->out.empty() || !route->in.empty();
    return !route->isBusy;
  });
  return movedAny;
}

void Routes::whileBlocked() {
  if (liaison_.switchboard == nullptr) return;
  const Clock::time_point now = Clock::now();
  const bool audits = now >= nextAudit_;
  if (audits) nextAudit_ = now + kAuditInterval;
  const bool sleeps = doorbells_[rank_].isArmed();
  for (Route* route : busy_) {
    if (audits && !layout_.sameHost(route->peer, rank_)) audit(*route);
    const net::Socket* socket = sleeps && route->way ? route->way->socketToAwait() : nullptr;
    if (socket != nullptr) liaison_.switchboard->ringWhenReady(*socket, !route->in.empty(), !route->out.empty());
  }
}

void Routes::audit(Route& route) const {
  const net::Socket* ended = route.way ? route.way->endedSocket() : nullptr;
  route.suspicion.review(liaison_, layout_, route.peer,
                         {.mayStillBring = route.way && route.out.empty() && !usesFabric(route.peer),
                          .wasRefused = route.wasRefused,
                          .hasEnded = ended != nullptr,
                          .isCutOff = ended != nullptr && ended->isCutOff()});
}

void Routes::flush() const noexcept {
  if (fabric_) fabric_->flush();
}

// The sockets stay open, since the peers are about to hear the real reason.
void Routes::abandon() noexcept {
  busy_.clear();
  if (!fabric_) return;
  routes_.clear();
  fabric_->halt();
}

}  // namespace tutti::cluster
