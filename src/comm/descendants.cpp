// Every rank works out a child's id from the parent's, so no message is needed to agree on it.
#include "comm/descendants.h"

namespace tutti {
namespace {

struct Ballot {
  std::int32_t color;
  std::int32_t key;
};

// Fails as soon as one of `members`, the parent's ranks that are expected, has gone.
std::unique_ptr<Communicator> connectChild(Communicator& parent, const Seat& seat, const RankSet& members,
                                           const Config& config) {
  const Commons& commons = parent.anyConnection().commons();
  auto child = std::make_unique<Communicator>(parent.device(), config);
  child->connect(seat, parent.cancelled(), [&] {
    for (int rank = 0; rank < parent.ranks(); ++rank) {
      if (members[rank] && isGone(commons.ranks[rank].presence)) throw commons.absenceOf(rank);
    }
  });
  return child;
}

std::unique_ptr<Communicator> connectWithout(Communicator& parent, const RankSet& excluded, std::string_view occasion,
                                             const Config& config) {
  Seat seat{.id = parent.id().child(text("{} {}", occasion, excluded.to_string())), .rank = 0, .ranks = 0};
  for (int rank = 0; rank < parent.ranks(); ++rank) {
    if (excluded[rank]) continue;
    ++seat.ranks;
    if (rank < parent.rank()) ++seat.rank;
  }
  return connectChild(parent, seat, ~excluded, config);
}

// A meeting can break a moment before the death behind it shows.
bool moreGoSoon(const Connection& connection, const RankSet& known) {
  const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(500);
  while (connection.goneRanks() == known) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace

std::unique_ptr<Communicator> split(Communicator& parent, int color, int key, const Config& config) {
  Connection& connection = parent.anyConnection();
  const bool revoked = parent.revoked();
  if (revoked) connection.commons().restartExchanges();
  const auto words = connection.commons().exchange(std::bit_cast<std::uint64_t>(Ballot{color, key}), [&] {
    if (parent.cancelled()) fail(Status::RemoteError, "rank {} aborted", parent.rank());
    if (parent.revoked() != revoked) fail(Status::InvalidUsage, "the communicator has been revoked");
    if (!revoked) connection.checkHealth();
  });
  Seat seat{.id = parent.id().child(text("split {} {}", connection.commons().own().exchanges.load(), color)),
            .rank = 0,
            .ranks = 0};
  if (color == kNoColor) return nullptr;
  RankSet members;
  for (int other = 0; other < parent.ranks(); ++other) {
    const auto ballot = std::bit_cast<Ballot>(words[other]);
    if (ballot.color != color) continue;
    members.set(other);
    ++seat.ranks;
    if (std::pair(ballot.key, other) < std::pair(key, parent.rank())) ++seat.rank;
  }
  return connectChild(parent, seat, members, config);
}

std::unique_ptr<Communicator> shrink(Communicator& parent, const RankSet& excluded, const Config& config) {
  return connectWithout(parent, excluded, text("shrink {}", parent.lineage().shrinks[excluded]++), config);
}

// All survivors go through the same attempts: an attempt forms a communicator for all of them or for none.
std::unique_ptr<Communicator> shrinkToSurvivors(Communicator& parent, const Config& config) {
  const Connection& connection = parent.anyConnection();
  for (int& attempt = parent.lineage().agreements; attempt < kMostAgreements;) {
    const RankSet gone = connection.commons().agree(attempt, connection.goneRanks());
    try {
      return connectWithout(parent, gone, text("survivors {}", attempt++), config);
    } catch (const Error&) {
      if (parent.cancelled() || !moreGoSoon(connection, gone)) throw;
    }
  }
  fail(Status::RemoteError, "ranks kept dying through {} attempts to find the survivors", kMostAgreements);
}

JobId growthId(const Communicator& parent) { return parent.id().child(text("grow {}", parent.lineage().growths)); }

std::unique_ptr<Communicator> grow(Communicator& parent, int ranks, const Config& config) {
  const Seat seat{growthId(parent), parent.rank(), ranks};
  ++parent.lineage().growths;
  return connectChild(parent, seat, RankSet().set(), config);
}

}  // namespace tutti
