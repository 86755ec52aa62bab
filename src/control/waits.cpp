#include "control/waits.h"

namespace tutti {
namespace {

class Inquiry {
 public:
  Inquiry(const Records& records, int rank, Clock::time_point now)
      : records_(records),
        rank_(rank),
        own_(records.ranks[rank]),
        now_(now),
        onStream_(own_.streamWaitsIn != 0),
        kinds_(onStream_ ? own_.streamWaitsIn : own_.inCall) {}

  // Peers that have not got as far come first. Failing those, any that is not taking part.
  WaitView run() const {
    if (onStream_ && (kinds_ == kInKernel || own_.signaller >= 0)) return forSignal();
    WaitView wait;
    if ((kinds_ & kInExchange) != 0) {
      wait = {"making a communicator or a window", {}, peersThat([&](int peer) {
                return record(peer).exchanges < own_.exchanges;
              })};
    }
    if (wait.awaited.empty() && (kinds_ & (kInCollective | kInGraph)) == kInCollective) wait = inCollective();
    if (wait.awaited.empty() && (kinds_ & (kInTransfer | kInGraph)) == kInTransfer) wait = inTransfer();
    if (!wait.awaited.empty() || kinds_ == 0) return wait;
    if ((kinds_ & kInGraph) != 0) wait.what = "a replayed graph";
    wait.awaited = peersThat([&](int peer) { return isStopped(record(peer), now_); });
    if (!onStream_) return wait;
    // A rank that has left may well have done its part, so the others come first.
    if (wait.awaited.empty())
      wait.awaited =
          peersThat([&](int peer) { return !isGone(record(peer).presence) && record(peer).streamWaitsIn == 0; });
    if (wait.awaited.empty()) wait.awaited = peersThat([&](int peer) { return mayHaveLeftTooSoon(peer); });
    // Their streams wait too, but evidently in other calls.
    if (wait.awaited.empty()) wait.awaited = peersThat([&](int peer) { return !isGone(record(peer).presence); });
    return wait;
  }

 private:
  const RankRecord& record(int rank) const { return records_.ranks[rank]; }

  template <class Condition>
  std::vector<int> peersThat(Condition condition) const {
    std::vector<int> peers;
    for (int peer = 0; peer < records_.rankCount(); ++peer) {
      const bool involved = !onStream_ || (own_.streamPeers >> peer % 64 & 1) != 0;
      if (peer != rank_ && involved && condition(peer)) peers.push_back(peer);
    }
    return peers;
  }

  bool mayHaveLeftTooSoon(int peer) const {
    return isGone(record(peer).presence) && (record(peer).leftUnannounced || (kinds_ & kInGraph) != 0);
  }

  std::uint64_t collectivesReached(int rank) const {
    const std::uint64_t issued = record(rank).collectives;
    return onStream_ && !isGone(record(rank).presence)
               ? std::min<std::uint64_t>(issued, record(rank).collectivesReached)
               : issued;
  }

  // What a rank on another host said before this wait began does not show that it is late.
  bool isUpToDate(int peer) const {
    const RankRecord& theirs = record(peer);
    return !records_.isRemote(peer) || theirs.mirroredAt.load() >= own_.waitingSince.load() ||
           isGone(theirs.presence) || isStopped(theirs, now_);
  }

  WaitView inCollective() const {
    const std::uint64_t reached = collectivesReached(rank_);
    std::uint64_t number = reached;
    for (int peer = 0; peer < records_.rankCount(); ++peer) {
      if (isUpToDate(peer)) number = std::min(number, collectivesReached(peer) + 1);
    }
    const std::optional<LoggedCall> call = records_.collectiveLog(rank_).read(number);
    return {call ? describeNumbered(number, call->shape) : text("collective {}", number), {}, peersThat([&](int peer) {
              return isUpToDate(peer) && collectivesReached(peer) < number;
            })};
  }

  // Any rank could raise the signal that a kernel waits for, so one that has gone counts only if all have.
  WaitView forSignal() const {
    WaitView wait{kinds_ == kInKernel ? "a kernel that uses the device API"
                  : kinds_ == kInPut  ? "PutSignal"
                                      : "WaitSignal",
                  {},
                  {},
                  kinds_ != kInPut};
    if (const int signaller = own_.signaller; signaller >= 0) wait.awaited = {signaller};
    for (const bool gone : {false, true}) {
      if (!wait.awaited.empty()) break;
      for (int peer = 0; peer < records_.rankCount(); ++peer) {
        if (peer != rank_ && isGone(record(peer).presence) == gone) wait.awaited.push_back(peer);
      }
    }
    return wait;
  }

  WaitView inTransfer() const {
    WaitView wait{"a transfer", {}, peersThat([&](int peer) { return records_.owesTransfer(peer, rank_); })};
    // A stream may be far behind the latest call.
    std::uint64_t number = onStream_ ? own_.streamTransfer.load() : own_.transfers.load();
    for (; const auto call = records_.transferLog(rank_).read(number); number += onStream_ ? 1 : -1) {
      if (!wait.awaited.empty() && call->shape.peer != wait.awaited[0]) continue;
      wait.what = describeNumbered(number, call->shape);
      break;
    }
    return wait;
  }

  const Records& records_;
  int rank_;
  const RankRecord& own_;
  Clock::time_point now_;
  bool onStream_;
  CallKinds kinds_;
};

WaitView viewOf(WaitSummary summary, int ranks) {
  summary.what.back() = '\0';
  WaitView wait{summary.what.data(), {}, {}, summary.needsTheirCalls != 0};
  for (int index = 0; index < std::min<int>(summary.awaitedCount, summary.awaited.size()); ++index) {
    if (summary.awaited[index] >= 0 && summary.awaited[index] < ranks) wait.awaited.push_back(summary.awaited[index]);
  }
  return wait;
}

}  // namespace

WaitSummary summarize(const WaitView& wait) {
  WaitSummary summary{};
  wait.what.copy(summary.what.data(), summary.what.size() - 1);
  summary.awaitedCount = static_cast<std::uint8_t>(std::min(wait.awaited.size(), summary.awaited.size()));
  summary.needsTheirCalls = wait.needsTheirCalls ? 1 : 0;
  std::copy_n(wait.awaited.begin(), summary.awaitedCount, summary.awaited.begin());
  return summary;
}

bool isStopped(const RankRecord& record, Clock::time_point now) {
  const Clock::time_point heartbeat = record.heartbeat;
  return !isGone(record.presence) && heartbeat != Clock::time_point() &&
         now - heartbeat > std::chrono::milliseconds(400);
}

std::optional<WaitView> waitOf(const Records& records, int rank, Clock::time_point now) {
  const RankRecord& record = records.ranks[rank];
  const Clock::time_point since = record.waitingSince;
  if (since == Clock::time_point() || isGone(record.presence)) return std::nullopt;
  WaitView wait = records.isRemote(rank) ? viewOf(record.mirroredWait.load(), records.rankCount())
                                         : Inquiry(records, rank, now).run();
  wait.waited = std::max(now - since, Duration::zero());
  return wait.awaited.empty() ? std::nullopt : std::optional(std::move(wait));
}

}  // namespace tutti
