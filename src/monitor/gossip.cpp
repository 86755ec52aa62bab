#include "monitor/gossip.h"

#include "base/timeouts.h"
#include "monitor/waits.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;
using net::Frame;

enum class Item { PeerReport, Failure, Inquiry, Calls };

// Whoever tells of a rank that is gone uses these, which outrank all that it said itself.
constexpr std::uint32_t kGoneVersion = UINT32_MAX - 1;
constexpr std::uint32_t kMissedVersion = UINT32_MAX;

constexpr Duration kShortestInquiryInterval = timeouts::statusRound(1);
constexpr std::size_t kMostUncompared = 4096;

std::uint32_t finalVersionOf(const RankRecord& record) {
  return !isGone(record.presence) ? 0 : record.missed ? kMissedVersion : kGoneVersion;
}

// A report or a timeout needs the answers.
Duration inquiryInterval(int ranks, StallPolicy policy) {
  Duration interval = timeouts::statusRound(ranks);
  for (const Duration limit : {policy.report, policy.timeout}) {
    if (limit != Duration::zero()) interval = std::clamp(limit / 2, kShortestInquiryInterval, interval);
  }
  return interval;
}

// The ranks of a host all write its mirrors. One that dies or is stopped while it writes must not hold up the rest.
class MirrorLock {
 public:
  explicit MirrorLock(std::atomic<bool>& held) : held_(held) {
    for (const auto deadline = Clock::now() + 200ms; held.exchange(true) && Clock::now() < deadline;) {
      yieldOrNap();
    }
  }
  MirrorLock(const MirrorLock&) = delete;
  MirrorLock& operator=(const MirrorLock&) = delete;
  ~MirrorLock() { held_ = false; }

 private:
  std::atomic<bool>& held_;
};

// The counts of a finished rank's transfers with each peer from `firstPeer` up to the next run's. An all-to-all gives
// all peers the same counts, so even a rank that has had transfers with thousands needs few of these.
struct TransferRun {
  std::int64_t firstPeer;
  std::uint64_t sends;
  std::uint64_t receives;
};

std::vector<TransferRun> transferRunsOf(const ControlBlock& block, int rank) {
  std::vector<TransferRun> runs;
  TransferRun last{};
  for (int peer = 0; peer < block.rankCount() && block.ranks[rank].transfers != 0; ++peer) {
    const TransferCounts& counts = block.transfers(rank, peer);
    if (counts.sends == last.sends && counts.receives == last.receives) continue;
    last = runs.emplace_back(TransferRun{peer, counts.sends, counts.receives});
  }
  return runs;
}

// A writer that was stopped may come back with a smaller value than another has stored meanwhile.
template <class T>
void raiseTo(std::atomic<T>& shared, T value) {
  for (T now = shared; now < value && !shared.compare_exchange_weak(now, value);) {
  }
}

}  // namespace

// In a frame, the TransferRuns of a finished rank follow it.
struct Gossip::PeerReport {
  int rank;
  std::uint32_t version;
  std::uint32_t inquiry;  // The last that it has answered.
  Presence presence;
  bool unannounced;
  bool finished;
  bool capturedGraphs;
  bool stuck;
  bool shrankPartition;
  CallKinds inCall;
  CallKinds streamWaitsIn;
  int thread;
  std::uint64_t exchanges;
  std::array<std::uint64_t, 2> exchanged;
  std::uint64_t collectives;
  std::uint64_t collectivesReached;
  std::uint64_t transfers;
  std::uint64_t digest;
  Shape lastCollective;
  Duration waited;
  WaitSummary wait;
};

Gossip::Gossip(const RankControl& control, StallPolicy policy)
    : control_(control),
      inquiryInterval_(inquiryInterval(control.rankCount(), policy)),
      passedOn_(control.rankCount()),
      told_(Presence::Present, control.own().exchanges, 0, false) {
  for (int rank = 0; rank < control.rankCount(); ++rank) {
    if (!control.isRemote(rank)) hostMates_.push_back(rank);
  }
}

Gossip::PeerReport Gossip::peerReportOf(int rank, std::uint32_t version) const {
  const RankRecord& record = control_.ranks[rank];
  PeerReport peerReport{};
  peerReport.rank = rank;
  peerReport.presence = record.presence;  // First, so that the counts of a rank that has gone are its last.
  peerReport.version = std::max(version, isGone(peerReport.presence) ? finalVersionOf(record) : 0);
  // This host has only a part of the final counts of a rank on another.
  peerReport.finished = !control_.isRemote(rank) && control_.hasFinalCounts(rank);
  peerReport.capturedGraphs = record.capturedGraphs;
  peerReport.stuck = record.stuck;
  peerReport.shrankPartition = record.shrankPartition;
  peerReport.inquiry = inquiry_;
  peerReport.unannounced = record.leftUnannounced;
  peerReport.inCall = record.inCall;
  peerReport.streamWaitsIn = record.streamWaitsIn;
  peerReport.thread = record.thread;
  peerReport.exchanges = record.exchanges;
  peerReport.exchanged = {record.exchanged[0], record.exchanged[1]};
  peerReport.collectives = record.collectives;
  peerReport.collectivesReached = record.collectivesReached;
  peerReport.transfers = record.transfers;
  peerReport.digest = record.digest;
  if (peerReport.finished) peerReport.lastCollective = control_.lastCollectiveOf(rank);
  if (waitTold_ != Clock::time_point() && rank == control_.rank()) {
    const Clock::time_point now = Clock::now();
    peerReport.waited = now - waitTold_;
    if (const std::optional<WaitView> wait = waitOf(control_, rank, now)) peerReport.wait = summarize(*wait);
  }
  return peerReport;
}

Frame Gossip::frameOf(const PeerReport& peerReport) const {
  Frame frame(Item::PeerReport);
  frame.put(peerReport);
  return peerReport.finished ? frame.putAll(transferRunsOf(control_, peerReport.rank)) : frame;
}

// Every report of a rank's final counts is the same, so it does not matter in what order the ranks of a host store
// them.
void Gossip::mirrorFinalCounts(const PeerReport& peerReport, Frame& frame) const {
  RankRecord& record = control_.ranks[peerReport.rank];
  if (!peerReport.finished || record.finished) return;
  const std::vector<TransferRun> runs = frame.takeRest<TransferRun>();
  for (const int mate : hostMates_) {
    const auto after = std::ranges::upper_bound(runs, mate, {}, &TransferRun::firstPeer);
    if (after == runs.begin()) continue;
    TransferCounts& counts = control_.finalTransfers(peerReport.rank, mate);
    counts.sends = std::prev(after)->sends;
    counts.receives = std::prev(after)->receives;
  }
  raiseTo(record.collectives, peerReport.collectives);
  raiseTo(record.transfers, peerReport.transfers);
  record.digest = peerReport.digest;
  record.mirroredLastCollective.store(peerReport.lastCollective);
  record.capturedGraphs = peerReport.capturedGraphs;
  record.finished = true;
  for (const int mate : hostMates_) control_.doorbells[mate].notify();
}

void Gossip::mirror(const PeerReport& peerReport) const {
  RankRecord& record = control_.ranks[peerReport.rank];
  const MirrorLock lock(record.mirroring);
  if (peerReport.inquiry >= inquiry_) record.heartbeat = Clock::time_point();
  if (peerReport.version <= record.mirroredVersion) return;
  raiseTo(record.mirroredVersion, peerReport.version);
  record.mirroredInquiry = peerReport.inquiry;
  if (peerReport.version == kMissedVersion) record.missed = true;
  if (peerReport.shrankPartition) record.shrankPartition = true;
  if (isGone(record.presence)) return;
  const bool mayEndAWait = peerReport.presence != record.presence || peerReport.exchanges > record.exchanges;
  record.leftUnannounced = peerReport.unannounced;
  record.inCall = peerReport.inCall;
  record.streamWaitsIn = peerReport.streamWaitsIn;
  record.stuck = peerReport.stuck;
  record.thread = peerReport.thread;
  if (peerReport.exchanges > record.exchanges) {
    for (const std::size_t parity : {0, 1}) record.exchanged.at(parity) = peerReport.exchanged.at(parity);
    raiseTo(record.exchanges, peerReport.exchanges);
  }
  raiseTo(record.collectives, peerReport.collectives);
  record.collectivesReached = peerReport.collectivesReached;
  raiseTo(record.transfers, peerReport.transfers);
  record.mirroredAt = Clock::now();
  record.mirroredWait.store(peerReport.wait);
  record.waitingSince = peerReport.waited == Duration() ? Clock::time_point() : Clock::now() - peerReport.waited;
  record.setPresence(peerReport.presence);
  if (!mayEndAWait) return;
  for (const int mate : hostMates_) control_.doorbells[mate].notify();
}

bool Gossip::hear(int from, Frame frame) {
  switch (frame.kind<Item>()) {
    case Item::PeerReport: {
      const auto peerReport = frame.take<PeerReport>();
      if (peerReport.presence > Presence::Lost)
        fail(Status::RemoteError, "rank {} sent news that makes no sense", from);
      if (peerReport.rank == control_.rank() && peerReport.presence >= Presence::Died) control_.own().givenUp = true;
      if (peerReport.version <= passedOn_.at(peerReport.rank) || peerReport.rank == control_.rank()) return false;
      if (control_.isRemote(peerReport.rank)) {
        mirrorFinalCounts(peerReport, frame);  // First, since a rank stops waiting for these once their owner is gone.
        mirror(peerReport);
      } else if (isGone(peerReport.presence) && !isGone(control_.ranks[peerReport.rank].presence)) {
        return false;  // This host knows better.
      } else if (peerReport.version == kMissedVersion) {
        control_.ranks[peerReport.rank].missed = true;
      }
      passedOn_[peerReport.rank] = peerReport.version;
      return true;
    }
    case Item::Failure:
      control_.report(frame.takeError());
      return false;
    case Item::Inquiry: {
      const auto inquiry = frame.take<std::uint32_t>();
      if (inquiry <= inquiry_) return false;
      noteInquiry(inquiry);
      return true;
    }
    default: {
      auto& calls = uncompared_[from];
      auto number = frame.take<std::uint64_t>();
      for (const Shape& shape : frame.takeRest<Shape>()) {
        if (calls.size() < kMostUncompared) calls.emplace_back(number++, shape);
      }
      compareCalls();
      return false;
    }
  }
}

// A mirror's heartbeat is when an answer that has not come was due, which is how a stopped rank shows.
void Gossip::noteInquiry(std::uint32_t inquiry) {
  inquiry_ = inquiry;
  inquiredAt_ = Clock::now();
  const Clock::time_point due = inquiredAt_ + timeouts::statusRound(control_.rankCount()) / 4;
  for (int rank = 0; rank < control_.rankCount(); ++rank) {
    RankRecord& record = control_.ranks[rank];
    Clock::time_point unasked;
    if (control_.isRemote(rank) && record.mirroredInquiry < inquiry) {
      record.heartbeat.compare_exchange_strong(unasked, due);
    }
  }
}

// Inquiries grow rarer as a wait goes on.
bool Gossip::shouldInquire() const {
  const Clock::time_point since = control_.own().waitingSince;
  const Clock::time_point now = Clock::now();
  if (control_.own().wantsStatus) return now - inquiredAt_ > inquiryInterval_;
  if (since == Clock::time_point() || control_.health->failed()) return false;
  return now - since > inquiryInterval_ &&
         now - inquiredAt_ > std::max(inquiryInterval_, std::min<Duration>((now - since) / 2, 2s));
}

void Gossip::compareCalls() {
  const auto ours = control_.collectiveLog(control_.rank());
  for (auto& [peer, calls] : uncompared_) {
    for (; !calls.empty() && calls.front().first <= ours.count(); calls.pop_front()) {
      const auto& [number, theirs] = calls.front();
      const std::optional<LoggedCall> own = ours.read(number);
      if (own && own->shape != theirs) control_.report(mismatch(number, control_.rank(), own->shape, peer, theirs));
    }
  }
}

void Gossip::declareGone(int rank, Presence presence, bool unannounced) {
  PeerReport peerReport = peerReportOf(rank, kGoneVersion);
  if (isGone(peerReport.presence)) return;
  peerReport.presence = presence;
  peerReport.unannounced = unannounced;
  peerReport.inCall = 0;
  mirror(peerReport);
  declaredGone_.push_back(rank);
}

std::vector<Frame> Gossip::gather() {
  std::vector<Frame> frames;
  compareCalls();
  const auto tell = [&](int rank, std::uint32_t version) {
    const PeerReport peerReport = peerReportOf(rank, version);
    frames.push_back(frameOf(peerReport));
    passedOn_[rank] = peerReport.version;
  };
  const auto tellIfGone = [&](int rank) {
    if (finalVersionOf(control_.ranks[rank]) > passedOn_[rank]) tell(rank, 0);
  };
  // Who is gone comes before the failure that it caused, and that before the leaving that it causes.
  const bool goesNow = isGone(control_.own().presence);
  if (control_.health->failed() && !failureTold_) {
    for (int rank = 0; rank < control_.rankCount(); ++rank) {
      if (rank != control_.rank() && (control_.ranks[rank].missed || control_.ranks[rank].presence > Presence::Left)) {
        tellIfGone(rank);
      }
    }
    frames.push_back(Frame(Item::Failure).putError(control_.health->failure()));
    failureTold_ = true;
  }
  for (const int rank : std::exchange(declaredGone_, {})) tellIfGone(rank);
  for (const int mate : hostMates_) {
    if (mate != control_.rank() || goesNow) tellIfGone(mate);
  }
  if (shouldInquire()) {
    noteInquiry(inquiry_ + 1);
    frames.push_back(Frame(Item::Inquiry).put(inquiry_));
  }
  const decltype(told_) state(control_.own().presence, control_.own().exchanges, inquiry_, control_.own().finished);
  const Clock::time_point waitingSince = control_.own().waitingSince;
  const bool waitIsOver = waitTold_ != Clock::time_point() && waitTold_ != waitingSince;
  if (!isGone(std::get<0>(state)) && (std::exchange(told_, state) != state || waitIsOver)) {
    waitTold_ = Clock::now() - waitingSince > kShortestInquiryInterval / 2 ? waitingSince : Clock::time_point();
    tell(control_.rank(), passedOn_[control_.rank()] + 1);
  }
  return frames;
}

std::vector<Frame> Gossip::catchUp() {
  std::vector<Frame> frames;
  for (int rank = 0; rank < control_.rankCount(); ++rank) {
    if (passedOn_[rank] >= kGoneVersion || (rank == control_.rank() && passedOn_[rank] != 0)) {
      frames.push_back(frameOf(peerReportOf(rank, passedOn_[rank])));
    }
  }
  if (failureTold_) frames.push_back(Frame(Item::Failure).putError(control_.health->failure()));
  return frames;
}

std::optional<Frame> Gossip::recentCalls() {
  const auto log = control_.collectiveLog(control_.rank());
  const std::uint64_t last = log.count();
  if (callsTold_ == last) return std::nullopt;
  std::vector<Shape> shapes;
  for (std::optional<LoggedCall> call; last - shapes.size() > callsTold_ && (call = log.read(last - shapes.size()));) {
    shapes.push_back(call->shape);
  }
  std::reverse(shapes.begin(), shapes.end());
  callsTold_ = last;
  return Frame(Item::Calls).put(last + 1 - shapes.size()).putAll(shapes);
}

}  // namespace tutti
