#include "monitor/gossip.h"

#include "monitor/waits.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;
using net::Frame;

enum class Item { Standing, Failure, Inquiry, Calls };

// Whoever tells of a rank that is gone uses these, which outrank all that it said itself.
constexpr std::uint32_t kGoneVersion = UINT32_MAX - 1;
constexpr std::uint32_t kMissedVersion = UINT32_MAX;

constexpr Duration kShortestInquiryInterval = 100ms;
constexpr std::size_t kMostUncompared = 4096;

std::uint32_t finalVersionOf(const RankRecord& record) {
  return !isGone(record.presence) ? 0 : record.missed ? kMissedVersion : kGoneVersion;
}

// Everyone answers to everyone. In a large job that takes long enough to cause the wait that starts the next inquiry.
Duration affordableInterval(int ranks) { return std::clamp<Duration>(ranks * 10ms, kShortestInquiryInterval, 10s); }

// A report or a timeout needs the answers.
Duration inquiryInterval(int ranks, StallPolicy policy) {
  Duration interval = affordableInterval(ranks);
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

std::vector<TransferRun> transferRunsOf(const Records& records, int rank) {
  std::vector<TransferRun> runs;
  TransferRun last{};
  for (int peer = 0; peer < records.rankCount() && records.ranks[rank].transfers != 0; ++peer) {
    const TransferCounts& counts = records.transfers(rank, peer);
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
struct News::Standing {
  int rank;
  std::uint32_t version;
  std::uint32_t inquiry;  // The last that it has answered.
  Presence presence;
  bool unannounced;
  bool finished;
  bool capturedGraphs;
  bool stuck;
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

News::News(const Commons& commons, StallPolicy policy)
    : commons_(commons),
      inquiryInterval_(inquiryInterval(commons.rankCount(), policy)),
      passedOn_(commons.rankCount()),
      told_(Presence::Present, commons.own().exchanges, 0, false) {
  for (int rank = 0; rank < commons.rankCount(); ++rank) {
    if (!commons.isRemote(rank)) hostMates_.push_back(rank);
  }
}

News::Standing News::standingOf(int rank, std::uint32_t version) const {
  const RankRecord& record = commons_.ranks[rank];
  Standing standing{};
  standing.rank = rank;
  standing.presence = record.presence;  // First, so that the counts of a rank that has gone are its last.
  standing.version = std::max(version, isGone(standing.presence) ? finalVersionOf(record) : 0);
  // This host has only a part of the final counts of a rank on another.
  standing.finished = !commons_.isRemote(rank) && commons_.hasFinalCounts(rank);
  standing.capturedGraphs = record.capturedGraphs;
  standing.stuck = record.stuck;
  standing.inquiry = inquiry_;
  standing.unannounced = record.leftUnannounced;
  standing.inCall = record.inCall;
  standing.streamWaitsIn = record.streamWaitsIn;
  standing.thread = record.thread;
  standing.exchanges = record.exchanges;
  standing.exchanged = {record.exchanged[0], record.exchanged[1]};
  standing.collectives = record.collectives;
  standing.collectivesReached = record.collectivesReached;
  standing.transfers = record.transfers;
  standing.digest = record.digest;
  if (standing.finished) standing.lastCollective = commons_.lastCollectiveOf(rank);
  if (waitTold_ != Clock::time_point() && rank == commons_.rank()) {
    const Clock::time_point now = Clock::now();
    standing.waited = now - waitTold_;
    if (const std::optional<WaitView> wait = waitOf(commons_, rank, now)) standing.wait = summarize(*wait);
  }
  return standing;
}

Frame News::frameOf(const Standing& standing) const {
  Frame frame(Item::Standing);
  frame.put(standing);
  return standing.finished ? frame.putAll(transferRunsOf(commons_, standing.rank)) : frame;
}

// Every report of a rank's final counts is the same, so it does not matter in what order the ranks of a host store
// them.
void News::mirrorFinalCounts(const Standing& standing, Frame& frame) const {
  RankRecord& record = commons_.ranks[standing.rank];
  if (!standing.finished || record.finished) return;
  const std::vector<TransferRun> runs = frame.takeRest<TransferRun>();
  for (const int mate : hostMates_) {
    const auto after = std::ranges::upper_bound(runs, mate, {}, &TransferRun::firstPeer);
    if (after == runs.begin()) continue;
    TransferCounts& counts = commons_.finalTransfers(standing.rank, mate);
    counts.sends = std::prev(after)->sends;
    counts.receives = std::prev(after)->receives;
  }
  raiseTo(record.collectives, standing.collectives);
  raiseTo(record.transfers, standing.transfers);
  record.digest = standing.digest;
  record.mirroredLastCollective.store(standing.lastCollective);
  record.capturedGraphs = standing.capturedGraphs;
  record.finished = true;
  for (const int mate : hostMates_) commons_.doorbells[mate].ring();
}

void News::mirror(const Standing& standing) const {
  RankRecord& record = commons_.ranks[standing.rank];
  const MirrorLock lock(record.mirroring);
  if (standing.inquiry >= inquiry_) record.heartbeat = Clock::time_point();
  if (standing.version <= record.mirroredVersion) return;
  raiseTo(record.mirroredVersion, standing.version);
  record.mirroredInquiry = standing.inquiry;
  if (standing.version == kMissedVersion) record.missed = true;
  if (isGone(record.presence)) return;
  const bool mayEndAWait = standing.presence != record.presence || standing.exchanges > record.exchanges;
  record.leftUnannounced = standing.unannounced;
  record.inCall = standing.inCall;
  record.streamWaitsIn = standing.streamWaitsIn;
  record.stuck = standing.stuck;
  record.thread = standing.thread;
  if (standing.exchanges > record.exchanges) {
    for (const std::size_t parity : {0, 1}) record.exchanged.at(parity) = standing.exchanged.at(parity);
    raiseTo(record.exchanges, standing.exchanges);
  }
  raiseTo(record.collectives, standing.collectives);
  record.collectivesReached = standing.collectivesReached;
  raiseTo(record.transfers, standing.transfers);
  record.mirroredAt = Clock::now();
  record.mirroredWait.store(standing.wait);
  record.waitingSince = standing.waited == Duration() ? Clock::time_point() : Clock::now() - standing.waited;
  record.setPresence(standing.presence);
  if (!mayEndAWait) return;
  for (const int mate : hostMates_) commons_.doorbells[mate].ring();
}

bool News::hear(int from, Frame frame) {
  switch (frame.kind<Item>()) {
    case Item::Standing: {
      const auto standing = frame.take<Standing>();
      if (standing.presence > Presence::Lost) fail(Status::RemoteError, "rank {} sent news that makes no sense", from);
      if (standing.rank == commons_.rank() && standing.presence >= Presence::Died) commons_.own().givenUp = true;
      if (standing.version <= passedOn_.at(standing.rank) || standing.rank == commons_.rank()) return false;
      if (commons_.isRemote(standing.rank)) {
        mirrorFinalCounts(standing, frame);  // First, since a rank stops waiting for these once their owner is gone.
        mirror(standing);
      } else if (isGone(standing.presence) && !isGone(commons_.ranks[standing.rank].presence)) {
        return false;  // This host knows better.
      } else if (standing.version == kMissedVersion) {
        commons_.ranks[standing.rank].missed = true;
      }
      passedOn_[standing.rank] = standing.version;
      return true;
    }
    case Item::Failure:
      commons_.report(frame.takeError());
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
void News::noteInquiry(std::uint32_t inquiry) {
  inquiry_ = inquiry;
  inquiredAt_ = Clock::now();
  const Clock::time_point due = inquiredAt_ + affordableInterval(commons_.rankCount()) / 4;
  for (int rank = 0; rank < commons_.rankCount(); ++rank) {
    RankRecord& record = commons_.ranks[rank];
    Clock::time_point unasked;
    if (commons_.isRemote(rank) && record.mirroredInquiry < inquiry) {
      record.heartbeat.compare_exchange_strong(unasked, due);
    }
  }
}

// Inquiries grow rarer as a wait goes on.
bool News::shouldInquire() const {
  const Clock::time_point since = commons_.own().waitingSince;
  if (since == Clock::time_point() || commons_.health->failed()) return false;
  const Clock::time_point now = Clock::now();
  return now - since > inquiryInterval_ &&
         now - inquiredAt_ > std::max(inquiryInterval_, std::min<Duration>((now - since) / 2, 2s));
}

void News::compareCalls() {
  const auto ours = commons_.collectiveLog(commons_.rank());
  for (auto& [peer, calls] : uncompared_) {
    for (; !calls.empty() && calls.front().first <= ours.count(); calls.pop_front()) {
      const auto& [number, theirs] = calls.front();
      const std::optional<LoggedCall> own = ours.read(number);
      if (own && own->shape != theirs) commons_.report(mismatch(number, commons_.rank(), own->shape, peer, theirs));
    }
  }
}

void News::pronounce(int rank, Presence presence, bool unannounced) {
  Standing standing = standingOf(rank, kGoneVersion);
  if (isGone(standing.presence)) return;
  standing.presence = presence;
  standing.unannounced = unannounced;
  standing.inCall = 0;
  mirror(standing);
  pronounced_.push_back(rank);
}

std::vector<Frame> News::gather() {
  std::vector<Frame> frames;
  compareCalls();
  const auto tell = [&](int rank, std::uint32_t version) {
    const Standing standing = standingOf(rank, version);
    frames.push_back(frameOf(standing));
    passedOn_[rank] = standing.version;
  };
  const auto tellIfGone = [&](int rank) {
    if (finalVersionOf(commons_.ranks[rank]) > passedOn_[rank]) tell(rank, 0);
  };
  // Who is gone comes before the failure that it caused, and that before the leaving that it causes.
  const bool goesNow = isGone(commons_.own().presence);
  if (commons_.health->failed() && !failureTold_) {
    for (int rank = 0; rank < commons_.rankCount(); ++rank) {
      if (rank != commons_.rank() && (commons_.ranks[rank].missed || commons_.ranks[rank].presence > Presence::Left)) {
        tellIfGone(rank);
      }
    }
    frames.push_back(Frame(Item::Failure).putError(commons_.health->failure()));
    failureTold_ = true;
  }
  for (const int rank : std::exchange(pronounced_, {})) tellIfGone(rank);
  for (const int mate : hostMates_) {
    if (mate != commons_.rank() || goesNow) tellIfGone(mate);
  }
  if (shouldInquire()) {
    noteInquiry(inquiry_ + 1);
    frames.push_back(Frame(Item::Inquiry).put(inquiry_));
  }
  const decltype(told_) state(commons_.own().presence, commons_.own().exchanges, inquiry_, commons_.own().finished);
  const Clock::time_point waitingSince = commons_.own().waitingSince;
  const bool waitIsOver = waitTold_ != Clock::time_point() && waitTold_ != waitingSince;
  if (!isGone(std::get<0>(state)) && (std::exchange(told_, state) != state || waitIsOver)) {
    waitTold_ = Clock::now() - waitingSince > kShortestInquiryInterval / 2 ? waitingSince : Clock::time_point();
    tell(commons_.rank(), passedOn_[commons_.rank()] + 1);
  }
  return frames;
}

std::vector<Frame> News::catchUp() {
  std::vector<Frame> frames;
  for (int rank = 0; rank < commons_.rankCount(); ++rank) {
    if (passedOn_[rank] >= kGoneVersion || (rank == commons_.rank() && passedOn_[rank] != 0)) {
      frames.push_back(frameOf(standingOf(rank, passedOn_[rank])));
    }
  }
  if (failureTold_) frames.push_back(Frame(Item::Failure).putError(commons_.health->failure()));
  return frames;
}

std::optional<Frame> News::recentCalls() {
  const auto log = commons_.collectiveLog(commons_.rank());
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
