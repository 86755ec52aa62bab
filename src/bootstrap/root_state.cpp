#include "bootstrap/root_state.h"

#include <algorithm>

namespace tutti {
namespace {

using namespace std::chrono_literals;
using net::Frame;

// A convener that reports to another gathers what it hears for this long.
constexpr Duration kBatchTime = 5ms;
constexpr Duration kTimeForLatecomers = 1s;
constexpr Duration kPulseInterval = 200ms;
constexpr Duration kLongestWithoutPulse = 1s;

}  // namespace

void Assembly::admit(net::Line line, Frame enrolment) {
  const auto host = enrolment.take<std::uint64_t>();
  const auto approach = enrolment.take<Approach>();
  std::vector<JobId> route = takeIds(enrolment, secret_);
  std::optional<JobId> volunteer;
  if (approach == Approach::Volunteering && !route.empty()) {
    volunteer = route.back();
    route.pop_back();
  }
  // A host that has heard the outcome is trying again under the same id, which is not this assembly's business.
  const bool isNew = hosts_.insert(host).second || approach == Approach::Referred;
  if (!isNew && (outcome_ || rolled_)) return;
  if (!isNew)
    breakOff({Status::InvalidUsage, "the ranks of one host have different addresses for rank 0; give them the same"});
  if (!route.empty() && !above_) above_.emplace(std::move(route), randomWord());
  if (volunteer && refer(line, *volunteer)) return;
  line.send(Frame(Motion::Welcome));
  if (ownRank_) line.send(introduction());
  if (outcome_) line.send(*outcome_);
  members_.push_back({std::move(line)});
}

bool Assembly::refer(net::Line& line, const JobId& volunteer) {
  if (outcome_ || rolled_) return false;
  const std::vector<JobId> route = volunteers_.enlist(volunteer);
  if (route.empty()) return false;
  Frame referral(Motion::Referral);
  line.send(putIds(referral, route, secret_));
  return true;
}

Frame Assembly::introduction() const { return Frame(Motion::Convener).put(*ownRank_); }

void Assembly::watch(net::Poller& poller) const {
  for (const Member& member : members_) member.line.watch(poller);
  if (above_) above_->watch(poller);
}

Duration Assembly::longestWait() const { return above_ ? kBatchTime : 100ms; }

void Assembly::advance(const net::Poller& poller) {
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

void Assembly::breakOff(const Error& error) {
  if (!outcome_) conclude(Frame(Motion::Failure).putError(error), true);
}

bool Assembly::isFlushed() const {
  return std::all_of(members_.begin(), members_.end(), [](const Member& member) { return member.line.backlog() == 0; });
}

bool Assembly::hear(Member& member) {
  member.line.flush();
  while (std::optional<Frame> frame = member.line.receive()) {
    if (outcome_) continue;
    switch (frame->kind<Motion>()) {
      case Motion::Pulse:
        notePulse(member, *frame);
        break;
      case Motion::Arrivals:
        noteArrivals(member, *frame);
        break;
      case Motion::Listings:
        noteListings(member, *frame);
        break;
      case Motion::AllHere:
        rolled_ = true;
        conclude(*frame, true);
        break;
      case Motion::WhoIsLate:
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

void Assembly::noteArrivals(Member& member, Frame& frame) {
  const int ranks = frame.take<int>();
  for (const Arrival& arrival : frame.takeRest<Arrival>()) {
    if (places_.empty()) ranks_ = ranks;
    if (ranks != ranks_) {
      fail(Status::InvalidUsage, "rank {} counts {} ranks but rank {} counts {}", places_.begin()->first, ranks_,
           arrival.rank, ranks);
    }
    if (ranks > kMaxRanks || arrival.rank < 0 || arrival.rank >= ranks) {
      fail(Status::InvalidUsage, "a caller claims to be rank {} of {}", arrival.rank, ranks);
    }
    if (!places_.emplace(arrival.rank, arrival.place).second) {
      fail(Status::InvalidUsage, "two callers both claim to be rank {}", arrival.rank);
    }
    if (member.speaker < 0) member.speaker = arrival.rank;
    if (!ownRank_ && arrival.place.process == processToken()) {
      ownRank_ = arrival.rank;
      tellAll(net::Circular(introduction()));
      nextPulse_ = {};
    }
    if (above_) unreportedArrivals_.push_back(arrival);
  }
}

void Assembly::noteListings(Member& member, Frame& frame) {
  member.pulseDue = Clock::time_point::max();  // They may be its last.
  member.silentBelow.clear();
  for (const RankListing& entry : frame.takeRest<RankListing>()) {
    listings_.emplace(entry.rank, entry.listing);
    if (above_) unreportedListings_.push_back(entry);
  }
}

void Assembly::notePulse(Member& member, Frame& frame) {
  if (const int rank = frame.take<int>(); rank >= 0) {
    member.speaker = rank;
    member.pulseDue = Clock::now() + kLongestWithoutPulse;
  }
  member.silentBelow = frame.takeRest<int>();
}

// One answer from above serves all who are waiting for one.
void Assembly::noteQuestion(Member& member) {
  if (above_ && std::ranges::none_of(members_, &Member::asksWhoIsLate)) above_->askWhoIsLate();
  member.asksWhoIsLate = true;
  member.toldOfAsked.clear();
}

std::vector<int> Assembly::silentConveners() const {
  std::set<int> ranks;
  for (const Member& member : members_) {
    if (Clock::now() > member.pulseDue) ranks.insert(member.speaker);
    ranks.insert(member.silentBelow.begin(), member.silentBelow.end());
  }
  return {ranks.begin(), ranks.end()};
}

Absentees Assembly::absent() const {
  std::vector<int> ranks;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (rolled_ ? !listings_.contains(rank) : !places_.contains(rank)) ranks.push_back(rank);
  }
  return {std::move(ranks), silentConveners()};
}

void Assembly::answerWhoIsLate() {
  std::optional<Absentees> absentees = above_ ? above_->takeAbsentees() : std::nullopt;
  for (Member& member : members_) {
    if (!member.asksWhoIsLate) continue;
    if (!above_ && !absentees) absentees = absent();
    if (absentees) {
      member.asksWhoIsLate = false;
      member.line.send(absentees->asFrame());
    } else if (member.toldOfAsked != above_->nameOfAsked()) {
      member.toldOfAsked = above_->nameOfAsked();
      member.line.send(Frame(Motion::PassedOn).putAll(member.toldOfAsked));
    }
  }
}

void Assembly::decide() {
  if (!rolled_ && std::ssize(places_) == ranks_) {
    Frame roll(Motion::Roll);
    for (const auto& [rank, place] : places_) roll.put(place);
    rolled_ = true;
    tellAll(net::Circular(roll));
  }
  if (!rolled_ || std::ssize(listings_) < ranks_) return;
  Frame directory(Motion::Directory);
  for (const auto& [rank, listing] : listings_) directory.put(listing);
  conclude(directory, false);
}

// Listings do not wait for each other, or one late host would make all those beside it look late.
void Assembly::relay() {
  const bool hasNews = !unreportedArrivals_.empty() || !unreportedListings_.empty();
  if (hasNews && (Clock::now() > nextReport_ || listings_.size() == places_.size())) {
    if (!unreportedArrivals_.empty())
      above_->send(Frame(Motion::Arrivals).put(ranks_).putAll(std::exchange(unreportedArrivals_, {})));
    if (!unreportedListings_.empty())
      above_->send(Frame(Motion::Listings).putAll(std::exchange(unreportedListings_, {})));
    nextReport_ = Clock::now() + kBatchTime;
  }
  pulse();
  while (const std::optional<Frame> frame = above_->advance()) {
    if (outcome_) continue;
    rolled_ |= frame->kind<Motion>() == Motion::Roll;
    frame->kind<Motion>() == Motion::Roll ? tellAll(net::Circular(*frame)) : conclude(*frame, false);
  }
}

// The convener above may close the line once it has the last listing. A pulse would then reset it, and lose the part of
// the directory that is still on its way.
void Assembly::pulse() {
  if (outcome_ || !above_->welcomed() || listings_.size() == places_.size() || Clock::now() < nextPulse_) return;
  above_->send(Frame(Motion::Pulse).put(ownRank_.value_or(-1)).putAll(silentConveners()));
  nextPulse_ = Clock::now() + kPulseInterval;
}

void Assembly::conclude(const Frame& outcome, bool isNewsAbove) {
  tellAll(outcome_.emplace(outcome));
  latecomersUntil_ = Clock::now() + kTimeForLatecomers;
  if (above_ && isNewsAbove) above_->send(outcome);
}

void Assembly::tellAll(const net::Circular& circular) {
  for (Member& member : members_) member.line.send(circular);
}

}  // namespace tutti
