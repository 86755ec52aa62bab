// Every rank works out a child's id from the parent's, so no message is needed to agree on it.
#include "comm/child_communicators.h"

#include <algorithm>

#include "bootstrap/relays.h"
#include "monitor/quorum.h"

namespace tutti {
namespace {

constexpr int kRanksForEachRelay = 16;
constexpr const char* kShrinkToSurvivors = "ShrinkToSurvivors";

struct Ballot {
  std::int32_t color;
  std::int32_t key;
};

JobId convenedBy(int parentRank, const Communicator& parent, const JobId& id) {
  return id.convenedAt(JobId::Kind::Derived, parent.anyConnection().commons().directory[parentRank].contact);
}

// `members` are the parent's ranks that are expected, in their new order. Fails as soon as one of them has gone.
std::unique_ptr<Communicator> connectChild(
    Communicator& parent, JobId id, const std::vector<int>& members, int ranks, std::string call, const Config& config,
    const Interruption& interruption = [] {}) {
  Connection& connection = parent.anyConnection();
  const Commons& commons = connection.commons();
  if (std::any_of(members.begin(), members.end(), [&](int rank) { return commons.isRemote(rank); })) {
    id = convenedBy(members[0], parent, id);
  }
  const auto rank = static_cast<int>(std::find(members.begin(), members.end(), parent.rank()) - members.begin());
  const Place& place = commons.places[parent.rank()];
  Seat seat{.id = id, .rank = rank, .ranks = ranks, .launcherRank = place.launcherRank};
  seat.inSubgroup = place.inSubgroup || rank != parent.rank() || ranks < parent.ranks();
  std::unique_ptr<Convener> convener;
  if (id.kind == JobId::Kind::Derived) {
    const auto relay = [&](std::size_t index) {
      return index == 0 ? id
                        : convenedBy(members[index * kRanksForEachRelay], parent, id.renamed(text("relay {}", index)));
    };
    for (const std::size_t index : relaysAbove(rank / kRanksForEachRelay)) seat.relays.push_back(relay(index));
    if (rank % kRanksForEachRelay == 0) convener = connection.convene(relay(rank / kRanksForEachRelay));
  }
  auto child = std::make_unique<Communicator>(parent.device(), config);
  const auto checkStillPossible = [&] {
    if (commons.own().givenUp) fail(Status::RemoteError, "the others have given rank {} up for lost", parent.rank());
    for (const int member : members) {
      if (isGone(commons.ranks[member].presence)) throw commons.absenceOf(member);
    }
    interruption();
  };
  try {
    child->connect(seat,
                   {[&] { parent.checkNotCancelled(); }, checkStillPossible, std::move(call), members, commons.places});
  } catch (const Error& error) {
    if (convener) convener->setLastWord(error);
    throw;
  }
  return child;
}

std::vector<int> ranksBut(const Communicator& parent, const RankSet& excluded) {
  std::vector<int> members;
  for (int rank = 0; rank < parent.ranks(); ++rank) {
    if (!excluded[rank]) members.push_back(rank);
  }
  return members;
}

// Ranks that leave out different ones never meet, so the reports say whom each left out.
std::string describeShrink(const char* call, const Communicator& parent, const RankSet& excluded) {
  return excluded.none() ? call : text("{}(without {})", call, nameRanks(ranksBut(parent, ~excluded)));
}

std::unique_ptr<Communicator> connectWithout(Communicator& parent, const RankSet& excluded, const char* call, int turn,
                                             const Config& config) {
  const std::vector<int> members = ranksBut(parent, excluded);
  const JobId id =
      parent.id().child(text("{} {} {}", call, turn, excluded.to_string().substr(kMaxRanks - parent.ranks())));
  return connectChild(parent, id, members, static_cast<int>(members.size()), describeShrink(call, parent, excluded),
                      config);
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

// Hosts have no memory in common to settle this in. But an id stands for one set of members, so ranks meet only if they
// agree on who is gone, and the news brings them to agree.
std::unique_ptr<Communicator> findSurvivorsAcrossHosts(Communicator& parent, const Config& config) {
  const Connection& connection = parent.anyConnection();
  const int turn = parent.lineage().agreements++;
  std::vector<int> met;
  for (;;) {
    const RankSet gone = connection.goneRanks();
    for (const int rank : met) {
      if (connection.commons().ranks[rank].presence != Presence::Left) continue;
      fail(Status::RemoteError, "rank {} went on without rank {}, which was cut off as they met", rank, parent.rank());
    }
    try {
      if (!parent.allowsMinority()) checkQuorum(connection.commons(), gone);
      return connectWithout(parent, gone, kShrinkToSurvivors, turn, config);
    } catch (const Error& error) {
      parent.checkNotCancelled();
      if (!moreGoSoon(connection, gone)) throw;
      if (dynamic_cast<const FailedAfterMeeting*>(&error) != nullptr) met = ranksBut(parent, gone);
    }
  }
}

JobId nextGrowth(const Communicator& parent) { return parent.id().child(text("grow {}", parent.lineage().growths)); }

}  // namespace

std::unique_ptr<Communicator> split(Communicator& parent, int color, int key, const Config& config) {
  Connection& connection = parent.anyConnection();
  const bool revoked = parent.revoked();
  if (revoked) connection.commons().restartExchanges();
  const Interruption interruption = [&] {
    parent.checkNotCancelled();
    if (!revoked) connection.checkHealth();
  };
  const auto words = connection.commons().exchange(std::bit_cast<std::uint64_t>(Ballot{color, key}), interruption);
  if (color == kNoColor) return nullptr;
  const auto ballotOf = [&](int rank) { return std::bit_cast<Ballot>(words[rank]); };
  std::vector<int> members = ranksBut(parent, {});
  std::erase_if(members, [&](int rank) { return ballotOf(rank).color != color; });
  std::stable_sort(members.begin(), members.end(),
                   [&](int left, int right) { return ballotOf(left).key < ballotOf(right).key; });
  const JobId id = parent.id().child(text("split {} {}", connection.commons().own().exchanges.load(), color));
  // A rank that has cast its ballot may still give up, and then never comes to the meeting.
  return connectChild(parent, id, members, static_cast<int>(members.size()), "Split", config, [&] {
    interruption();
    for (const int member : members) {
      if (!revoked && connection.commons().ranks[member].presence == Presence::Revoked)
        throw connection.commons().absenceOf(member);
    }
  });
}

std::unique_ptr<Communicator> shrink(Communicator& parent, const RankSet& excluded, const Config& config) {
  if (!parent.allowsMinority()) checkQuorum(parent.anyConnection().commons(), excluded);
  return connectWithout(parent, excluded, "Shrink", parent.lineage().shrinks[excluded]++, config);
}

// All survivors go through the same attempts: an attempt forms a communicator for all of them or for none.
std::unique_ptr<Communicator> shrinkToSurvivors(Communicator& parent, const Config& config) {
  const Connection& connection = parent.anyConnection();
  if (connection.layout().hosts() > 1) return findSurvivorsAcrossHosts(parent, config);
  for (int& attempt = parent.lineage().agreements; attempt < kMostAgreements;) {
    const RankSet gone = connection.commons().agree(attempt, connection.goneRanks());
    try {
      return connectWithout(parent, gone, kShrinkToSurvivors, attempt++, config);
    } catch (const Error&) {
      parent.checkNotCancelled();
      if (!moreGoSoon(connection, gone)) throw;
    }
  }
  fail(Status::RemoteError, "ranks kept dying through {} attempts to find the survivors", kMostAgreements);
}

JobId growthId(Communicator& parent) {
  if (parent.anyConnection().layout().hosts() > 1) return convenedBy(0, parent, nextGrowth(parent));
  std::optional<JobId>& given = parent.lineage().growthId;
  if (!given) given = issue(nextGrowth(parent));
  return *given;
}

std::unique_ptr<Communicator> grow(Communicator& parent, int ranks, const Config& config) {
  const JobId id = std::exchange(parent.lineage().growthId, {}).value_or(nextGrowth(parent));
  ++parent.lineage().growths;
  return connectChild(parent, id, ranksBut(parent, {}), ranks, "Grow", config);
}

}  // namespace tutti
