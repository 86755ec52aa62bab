#include "state/rank_locations.h"

#include <algorithm>
#include <charconv>
#include <set>

namespace tutti {
namespace {

// Enough to start looking, and short enough for ncclGetLastError.
constexpr std::size_t kMostRanksLocated = 6;

std::set<std::size_t> ranksNamedIn(std::string_view message, std::size_t ranks) {
  constexpr std::string_view kWord = "rank ";
  std::set<std::size_t> named;
  while (named.size() < kMostRanksLocated && message.find(kWord) != std::string_view::npos) {
    message.remove_prefix(message.find(kWord) + kWord.size());
    std::size_t rank = ranks;
    std::from_chars(message.begin(), message.end(), rank);
    if (rank < ranks) named.insert(rank);
  }
  return named;
}

std::string locationOf(const PeerInfo& peerInfo) {
  return text("{}process {} on {}", peerInfo.launcherRank < 0 ? "" : text("launcher rank {}, ", peerInfo.launcherRank),
              peerInfo.pid, peerInfo.hostLabel());
}

}  // namespace

std::string withRankLocations(std::string message, std::span<const PeerInfo> peerInfos) {
  if (std::ranges::none_of(peerInfos, &PeerInfo::inSubgroup)) return message;
  std::string legend;
  for (const std::size_t rank : ranksNamedIn(message, peerInfos.size())) {
    legend += text("{}rank {} is {}", legend.empty() ? "" : "; ", rank, locationOf(peerInfos[rank]));
  }
  return legend.empty() ? message : text("{} [in this subgroup, {}]", message, legend);
}

}  // namespace tutti
