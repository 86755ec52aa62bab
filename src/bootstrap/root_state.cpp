#include "bootstrap/root_state.h"

#include <algorithm>

namespace tutti {
namespace {

using namespace std::chrono_literals;
using net::Frame;

// A bootstrap root that reports to another gathers what it hears for this long.
constexpr Duration kBatchTime = 5ms;
constexpr Duration kTimeForLatecomers = 1s;
constexpr Duration kHeartbeatInterval = 200ms;
constexpr Duration kLongestWithoutHeartbeat = 1s;

}  // namespace

void RootState::admit(net::FrameSocket line, Frame join) {
  const auto host = join.take<std::uint64_t>();
  const auto joinKind = join.take<JoinKind>();
  std::vector<JobId> route = takeIds(join, secret_);
  std::optional<JobId> dynamicRelay;
  if (joinKind == JoinKind::OffersRelay && !route.empty()) {
    dynamicRelay = route.back();
    route.pop_back();
  }
  // A host that has heard the outcome is trying again under the same id, which is not this assembly's business.
  const bool isNew = hosts_.insert(host).second || joinKind == JoinKind::Redirected;
  if (!isNew && (outcome_ || sentPeerTable_)) return;
  if (!isNew)
    breakOff({Status::InvalidUsage, "the ranks of one host have different addresses for rank 0; give them the same"});
  if (!route.empty() && !above_) above_.emplace(std::move(route), randomWord());
  if (dynamicRelay && redirect(line, *dynamicRelay)) return;
  line.send(Frame(BootstrapMessage::Welcome));
  if (ownRank_) line.send(introduction());
  if (outcome_) line.send(*outcome_);
  members_.push_back({std::move(line)});
}

bool RootState::redirect(net::FrameSocket& line, const JobId& dynamicRelay) {
  if (outcome_ || sentPeerTable_) return false;
  const std::vector<JobId> route = dynamicRelays_.enlist(dynamicRelay);
  if (route.empty()) return false;
  Frame redirect(BootstrapMessage::Redirect);
  line.send(putIds(redirect, route, secret_));
  return true;
}

Frame RootState::introduction() const { return Frame(BootstrapMessage::BootstrapRoot).put(*ownRank_); }

void RootState::watch(net::Poller& poller) const {
  for (const Member& member : members_) member.line.watch(poller);
  if (above_) above_->watch(poller);
}

Duration RootState::longestWait() const { return above_ ? kBatchTime : 100ms; }

void RootState::advance(const net::Poller& poller) {
  try {
    for (auto member = members_.begin(); member != members_.end();) {
      const bool stays = !poller.mayBeReady(member->line.socket().descriptor()) || hear(*member);
      member = stays ? std::next(member) : members_.erase(member);
    }
    if (above_) {
      relay();
    } else if (!outcome_) {
      decide();
    }
    answerWhoIsLate();
  } catch (const std::exception&) {
    breakOff(currentError());
    if (above_ && above_->welcomed()) above_.reset();
  }
}

void RootState::breakOff(const Error& error) {
  if (!outcome_) conclude(Frame(BootstrapMessage::Failure).putError(error), true);
}

bool RootState::isFlushed() const {
  return std::all_of(members_.begin(), members_.end(), [](const Member& member) { return member.line.backlog() == 0; });
}

bool RootState::hear(Member& member) {
  member.line.flush();
  while (std::optional<Frame> frame = member.line.receive()) {
    if (outcome_) continue;
    switch (frame->kind<BootstrapMessage>()) {
      case BootstrapMessage::Heartbeat:
        noteHeartbeat(member, *frame);
        break;
      case BootstrapMessage::JoinedRanks:
        noteArrivals(member, *frame);
        break;
      case BootstrapMessage::ConnectHandles:
        noteConnectHandles(member, *frame);
        break;
      case BootstrapMessage::AllHere:
        sentPeerTable_ = true;
        conclude(*frame, true);
        break;
      case BootstrapMessage::WhoIsLate:
        noteQuestion(member);
        break;
      default:
        throw frame->takeError();
    }
  }
  if (!member.line.ended()) return true;
  if (outcome_ || member.speaker < 0) return false;
  fail(Status::RemoteError, "rank {} {} before all ranks had come", member.speaker,
       member.line.socket().isCutOff() ? "became unreachable" : "left");
}

void RootState::noteArrivals(Member& member, Frame& frame) {
  const int ranks = frame.take<int>();
  for (const JoinedRank& joined : frame.takeRest<JoinedRank>()) {
    if (peerInfos_.empty()) ranks_ = ranks;
    if (ranks != ranks_) {
      fail(Status::InvalidUsage, "rank {} counts {} ranks but rank {} counts {}", peerInfos_.begin()->first, ranks_,
           joined.rank, ranks);
    }
    if (ranks > kMaxRanks || joined.rank < 0 || joined.rank >= ranks) {
      fail(Status::InvalidUsage, "a caller claims to be rank {} of {}", joined.rank, ranks);
    }
    if (!peerInfos_.emplace(joined.rank, joined.peerInfo).second) {
      fail(Status::InvalidUsage, "two callers both claim to be rank {}", joined.rank);
    }
    if (member.speaker < 0) member.speaker = joined.rank;
    if (!ownRank_ && joined.peerInfo.process == processToken()) {
      ownRank_ = joined.rank;
      tellAll(net::SharedFrame(introduction()));
      nextHeartbeat_ = {};
    }
    if (above_) unreportedArrivals_.push_back(joined);
  }
}

void RootState::noteConnectHandles(Member& member, Frame& frame) {
  member.heartbeatDue = Clock::time_point::max();  // They may be its last.
  member.silentBelow.clear();
  for (const RankConnectHandle& entry : frame.takeRest<RankConnectHandle>()) {
    connectHandles_.emplace(entry.rank, entry.connectHandle);
    if (above_) unreportedConnectHandles_.push_back(entry);
  }
}

void RootState::noteHeartbeat(Member& member, Frame& frame) {
  if (const int rank = frame.take<int>(); rank >= 0) {
    member.speaker = rank;
    member.heartbeatDue = Clock::now() + kLongestWithoutHeartbeat;
  }
  member.silentBelow = frame.takeRest<int>();
}

// One answer from above serves all who are waiting for one.
void RootState::noteQuestion(Member& member) {
  if (above_ && std::ranges::none_of(members_, &Member::asksWhoIsLate)) above_->askWhoIsLate();
  member.asksWhoIsLate = true;
  member.toldOfAsked.clear();
}

std::vector<int> RootState::silentBootstrapRoots() const {
  std::set<int> ranks;
  for (const Member& member : members_) {
    if (Clock::now() > member.heartbeatDue) ranks.insert(member.speaker);
    ranks.insert(member.silentBelow.begin(), member.silentBelow.end());
  }
  return {ranks.begin(), ranks.end()};
}

MissingRanks RootState::absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (sentPeerTable_ ? !connectHandles_.contains(rank) : !peerInfos_.contains(rank)) ranks.push_back(rank);
  }
  return {std::move(ranks), silentBootstrapRoots()};
}

void RootState::answerWhoIsLate() {
  std::optional<MissingRanks> missing = above_ ? above_->takeMissingRanks() : std::nullopt;
  for (Member& member : members_) {
    if (!member.asksWhoIsLate) continue;
    if (!above_ && !missing) missing = absent();
    if (missing) {
      member.asksWhoIsLate = false;
      member.line.send(missing->asFrame());
    } else if (member.toldOfAsked != above_->nameOfAsked()) {
      member.toldOfAsked = above_->nameOfAsked();
      member.line.send(Frame(BootstrapMessage::PassedOn).putAll(member.toldOfAsked));
    }
  }
}

void RootState::decide() {
  if (!sentPeerTable_ && std::ssize(peerInfos_) == ranks_) {
    Frame peerTable(BootstrapMessage::PeerTable);
    for (const auto& [rank, peerInfo] : peerInfos_) peerTable.put(peerInfo);
    sentPeerTable_ = true;
    tellAll(net::SharedFrame(peerTable));
  }
  if (!sentPeerTable_ || std::ssize(connectHandles_) < ranks_) return;
  Frame directory(BootstrapMessage::Directory);
  for (const auto& [rank, connectHandle] : connectHandles_) directory.put(connectHandle);
  conclude(directory, false);
}

// Listings do not wait for each other, or one late host would make all those beside it look late.
void RootState::relay() {
  const bool hasGossip = !unreportedArrivals_.empty() || !unreportedConnectHandles_.empty();
  if (hasGossip && (Clock::now() > nextReport_ || connectHandles_.size() == peerInfos_.size())) {
    if (!unreportedArrivals_.empty())
      above_->send(Frame(BootstrapMessage::JoinedRanks).put(ranks_).putAll(std::exchange(unreportedArrivals_, {})));
    if (!unreportedConnectHandles_.empty())
      above_->send(Frame(BootstrapMessage::ConnectHandles).putAll(std::exchange(unreportedConnectHandles_, {})));
    nextReport_ = Clock::now() + kBatchTime;
  }
  heartbeat();
  while (const std::optional<Frame> frame = above_->advance()) {
    if (outcome_) continue;
    sentPeerTable_ |= frame->kind<BootstrapMessage>() == BootstrapMessage::PeerTable;
    frame->kind<BootstrapMessage>() == BootstrapMessage::PeerTable ? tellAll(net::SharedFrame(*frame))
                                                                   : conclude(*frame, false);
  }
}

// The bootstrap root above may close the line once it has the last listing. A pulse would then reset it, and lose the
// part of the directory that is still on its way.
void RootState::heartbeat() {
  if (outcome_ || !above_->welcomed() || connectHandles_.size() == peerInfos_.size() || Clock::now() < nextHeartbeat_)
    return;
  above_->send(Frame(BootstrapMessage::Heartbeat).put(ownRank_.value_or(-1)).putAll(silentBootstrapRoots()));
  nextHeartbeat_ = Clock::now() + kHeartbeatInterval;
}

void RootState::conclude(const Frame& outcome, bool isGossipAbove) {
  tellAll(outcome_.emplace(outcome));
  latecomersUntil_ = Clock::now() + kTimeForLatecomers;
  if (above_ && isGossipAbove) above_->send(outcome);
}

void RootState::tellAll(const net::SharedFrame& sharedFrame) {
  for (Member& member : members_) member.line.send(sharedFrame);
}

}  // namespace tutti
