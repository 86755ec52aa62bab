#include "monitor/disagreement.h"

namespace tutti {

std::optional<Error> findDisagreement(const RankControl& control, int peer, std::uint64_t& compared) {
  if (control.isRemote(peer)) return std::nullopt;  // Gossip covers those.
  const auto ours = control.collectiveLog(control.rank());
  const auto theirs = control.collectiveLog(peer);
  const std::uint64_t common = std::min(ours.count(), theirs.count());
  for (compared = std::max({compared + 1, ours.oldestKept(), theirs.oldestKept()}) - 1; compared < common;) {
    const std::optional<LoggedCall> ourCall = ours.read(++compared);
    const std::optional<LoggedCall> theirCall = theirs.read(compared);
    if (ourCall && theirCall && ourCall->shape != theirCall->shape) {
      return mismatch(compared, control.rank(), ourCall->shape, peer, theirCall->shape);
    }
  }
  return std::nullopt;
}

std::optional<Error> findRecentDisagreement(const RankControl& control, std::uint64_t recent) {
  for (int peer = 0; peer < control.rankCount(); ++peer) {
    std::uint64_t compared = std::max(control.own().collectives.load(), recent) - recent;
    if (std::optional<Error> found = findDisagreement(control, peer, compared)) return found;
  }
  return std::nullopt;
}

Error traceBack(const RankControl& control, const Error& error) {
  return error.status() == Status::InvalidUsage ? findRecentDisagreement(control, UINT64_MAX).value_or(error) : error;
}

}  // namespace tutti
