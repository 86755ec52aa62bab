#include "monitor/disagreement.h"

namespace tutti {

std::optional<Error> findDisagreement(const Commons& commons, int peer, std::uint64_t& compared) {
  if (commons.isRemote(peer)) return std::nullopt;  // The news covers those.
  const auto ours = commons.collectiveLog(commons.rank());
  const auto theirs = commons.collectiveLog(peer);
  const std::uint64_t common = std::min(ours.count(), theirs.count());
  for (compared = std::max({compared + 1, ours.oldestKept(), theirs.oldestKept()}) - 1; compared < common;) {
    const std::optional<LoggedCall> ourCall = ours.read(++compared);
    const std::optional<LoggedCall> theirCall = theirs.read(compared);
    if (ourCall && theirCall && ourCall->shape != theirCall->shape) {
      return mismatch(compared, commons.rank(), ourCall->shape, peer, theirCall->shape);
    }
  }
  return std::nullopt;
}

std::optional<Error> findRecentDisagreement(const Commons& commons, std::uint64_t recent) {
  for (int peer = 0; peer < commons.rankCount(); ++peer) {
    std::uint64_t compared = std::max(commons.own().collectives.load(), recent) - recent;
    if (std::optional<Error> found = findDisagreement(commons, peer, compared)) return found;
  }
  return std::nullopt;
}

Error traceBack(const Commons& commons, const Error& error) {
  return error.status() == Status::InvalidUsage ? findRecentDisagreement(commons, UINT64_MAX).value_or(error) : error;
}

}  // namespace tutti
