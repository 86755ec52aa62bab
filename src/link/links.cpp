#include "link/links.h"

namespace tutti {
namespace {

[[noreturn, gnu::cold, gnu::noinline]] void failMismatch(int rank, const Shape& shape, int peer, const Shape& theirs) {
  throw Error(Status::InvalidUsage, describeMismatch(rank, shape, peer, theirs));
}

}  // namespace

Links::Links(const Membership& member, const LinkControl& control, const Fabric& fabric, std::size_t inlineBytes)
    : rank_(member.rank),
      inlineBytes_(inlineBytes),
      arenaMap_(fabric),
      doorbells_(member.doorbells),
      peers_(fabric.ranks),
      sources_(fabric.ranks),
      destinations_(fabric.ranks),
      factors_(fabric.ranks) {
  multicast_.headers = control.multicast[rank_].data();
  multicast_.slotBytes = fabric.multicastSlotBytes;
  for (int peer = 0; peer < fabric.ranks; ++peer) {
    for (const Lane lane : {kCollectiveLane, kTransferLane, kMulticastLane}) {
      const auto connect = [&](End& end, int sender, int receiver) {
        PairControl& pair = control.pairs[sender * fabric.ranks + receiver];
        end.headers = (lane == kMulticastLane ? control.multicast[sender] : pair.headers[lane]).data();
        end.slotBytes = arenaMap_.slotBytes(lane);
        end.released = &pair.credits[lane].released;
      };
      connect(peers_[peer].out[lane], rank_, peer);
      connect(peers_[peer].in[lane], peer, rank_);
    }
  }
}

void Links::attach(int rank, std::byte* arena) {
  (rank == rank_ ? multicast_ : peers_[rank].in[kMulticastLane]).payload =
      arena + arenaMap_.offset(kMulticastLane, rank, rank);
  for (const Lane lane : {kCollectiveLane, kTransferLane}) {
    if (rank != rank_) {
      peers_[rank].out[lane].payload = arena + arenaMap_.offset(lane, rank_, rank);
      continue;
    }
    for (int peer = 0; peer < std::ssize(peers_); ++peer) {
      if (peer != rank_) peers_[peer].in[lane].payload = arena + arenaMap_.offset(lane, peer, rank_);
    }
  }
}

bool Links::SendingEnd::hasReleased(std::uint64_t messages) {
  if (seenReleased < messages) seenReleased = released->load(std::memory_order_acquire);
  return seenReleased >= messages;
}

Lane Links::laneOf(const Run& run, Route route) {
  if (route == Route::Multicast) return kMulticastLane;
  return run.call->shape.isTransfer() ? kTransferLane : kCollectiveLane;
}

bool Links::ready(const Run& run) {
  const Ends& from = run.stage().from;
  const Lane inLane = laneOf(run, from.route);
  for (int peer = from.peers.first; peer < from.peers.end; ++peer) {
    if (!from.peers.has(peer, rank_)) continue;
    if (from.route == Route::Reply) {
      SendingEnd& end = peers_[peer].out[inLane];
      if (!end.hasReleased(end.answered + 1)) return false;
    } else {
      const End& end = peers_[peer].in[inLane];
      if (end.header(end.count).published.load(std::memory_order_acquire) != end.count + 1) return false;
    }
  }
  const Ends& to = run.stage().to;
  if (to.route == Route::Reply) return true;
  const Lane outLane = laneOf(run, to.route);
  const std::uint64_t depth = isInlined(run) ? kHeaderDepth : kLinkDepth;
  for (int peer = to.peers.first; peer < to.peers.end; ++peer) {
    if (!to.peers.has(peer, rank_)) continue;
    SendingEnd& end = peers_[peer].out[outLane];
    const std::uint64_t sent = to.route == Route::Multicast ? multicast_.count : end.count;
    if (sent >= depth && !end.hasReleased(sent + 1 - depth)) return false;
  }
  return true;
}

const std::byte* Links::sourceFrom(int peer, const Run& run, Route route, ScalarBits& factor) {
  const Lane lane = laneOf(run, route);
  if (route == Route::Reply) {
    const SendingEnd& end = peers_[peer].out[lane];
    return end.slot(end.answered, isInlined(run));
  }
  const End& end = peers_[peer].in[lane];
  const SlotHeader& header = end.header(end.count);
  if (header.shape != run.call->shape.signature()) failMismatch(rank_, run.call->shape, peer, header.shape);
  factor = header.factor;
  return end.slot(end.count, isInlined(run));
}

Move Links::open(const Run& run, const Step& step) {
  const Call& call = *run.call;
  int sources = 0;
  bool inputPending = step.from.local;
  const auto addInput = [&] {
    factors_[sources] = call.factor.bits;
    sources_[sources++] = call.input + step.inputOffset;
    inputPending = false;
  };
  for (int peer = step.from.peers.first; peer < step.from.peers.end; ++peer) {
    if (peer == rank_ && inputPending) addInput();
    if (!step.from.peers.has(peer, rank_)) continue;
    sources_[sources] = sourceFrom(peer, run, step.from.route, factors_[sources]);
    ++sources;
  }
  if (inputPending) addInput();

  int destinations = 0;
  if (step.to.local) {
    std::byte* output = call.output + step.outputOffset;
    if (step.reduces || output != sources_[0]) destinations_[destinations++] = output;
  }
  if (step.to.route == Route::Multicast) {
    destinations_[destinations++] = multicast_.slot(multicast_.count, isInlined(run));
  } else {
    const Lane lane = laneOf(run, step.to.route);
    for (int peer = step.to.peers.first; peer < step.to.peers.end; ++peer) {
      if (!step.to.peers.has(peer, rank_)) continue;
      const End& end = step.to.route == Route::Reply ? peers_[peer].in[lane] : peers_[peer].out[lane];
      destinations_[destinations++] = end.slot(end.count, isInlined(run));
    }
  }
  return {sources_.data(), destinations_.data(), factors_.data(), sources, destinations};
}

void Links::publish(SendingEnd& end, const Call& call) {
  SlotHeader& header = end.header(end.count);
  header.shape = call.shape.signature();
  header.factor = call.factor.bits;
  header.published.store(++end.count, std::memory_order_release);
}

void Links::close(const Run& run, const Step& step) {
  if (step.to.route == Route::Multicast) publish(multicast_, *run.call);
  const Lane outLane = laneOf(run, step.to.route);
  for (int peer = step.to.peers.first; peer < step.to.peers.end; ++peer) {
    if (!step.to.peers.has(peer, rank_) || step.to.route == Route::Reply) continue;
    if (step.to.route != Route::Multicast) {
      SendingEnd& end = peers_[peer].out[outLane];
      publish(end, *run.call);
      if (step.to.route == Route::Direct) end.answered = end.count;
    }
    doorbells_[peer].ring();
  }
  const Lane inLane = laneOf(run, step.from.route);
  for (int peer = step.from.peers.first; peer < step.from.peers.end; ++peer) {
    if (!step.from.peers.has(peer, rank_)) continue;
    if (step.from.route == Route::Reply) {
      ++peers_[peer].out[inLane].answered;
      continue;
    }
    End& end = peers_[peer].in[inLane];
    end.released->store(++end.count, std::memory_order_release);
    doorbells_[peer].ring();
  }
}

}  // namespace tutti
