#include "bootstrap/host_leader.h"

#include <algorithm>

#include "bootstrap/relays.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;
using net::Frame;

constexpr Duration kLookInterval = 10ms;
// Ranks that are all on one host have usually met by then.
constexpr Duration kTimeAlone = 5ms;
// A maker that is not told listens for as long as it lives.
constexpr Duration kTimeToTellMaker = 1s;
constexpr Duration kTimeToAnswer = 500ms;

std::string doubtAbout(const Absentees& absentees) {
  if (absentees.silentConveners.empty()) return "";
  return text("some may be held up behind a convener that has fallen silent: {}", nameRanks(absentees.silentConveners));
}

}  // namespace

bool Delegate::mayBeAlone() const {
  return route_.back().kind == JobId::Kind::Fixed ? hasRankZero_ : route_.back().host == host_;
}

std::optional<JobId> Delegate::volunteer() {
  if (static_cast<std::size_t>(ranks_) <= kRelaysUnderEach || mayBeAlone()) return std::nullopt;
  const JobId id = route_[0].renamed(text("volunteer {}", randomWord()));
  try {
    volunteer_ = std::make_unique<Convener>(id, Settings(), rank_);
  } catch (const Error&) {  // If the job spans hosts, the rank will say why when it needs the port for itself.
    return std::nullopt;
  }
  return id.convenedAt(JobId::Kind::Volunteer, volunteer_->contact());
}

void Delegate::noteRoute(std::vector<JobId> route, int rank) {
  hasRankZero_ |= rank == 0;
  if (!route_.empty() || route.back().isLocal()) return;
  route_ = std::move(route);
  callAt_ = Clock::now() + (mayBeAlone() ? kTimeAlone : Duration());
}

void Delegate::noteAllHere(bool makerIsHere) noexcept {
  try {
    const bool mustTell =
        !route_.empty() && route_.back().kind == JobId::Kind::Issued && !makerIsHere && trouble_.empty();
    if (mustTell && !uplink_) uplink_.emplace(route_, host_);
    if (!uplink_) return;
    uplink_->send(Frame(Motion::AllHere));
    net::Poller poller;
    for (const auto deadline = Clock::now() + kTimeToTellMaker; mustTell && Clock::now() < deadline; poller.wait(1ms)) {
      uplink_->advance();
      if (uplink_->welcomed() || uplink_->wasTurnedAway()) return;
      uplink_->watch(poller);
    }
  } catch (const std::exception&) {  // The maker has gone, which is as good.
  }
}

void Delegate::noteFailure(const Error& error) noexcept {
  try {
    if (volunteer_) volunteer_->setLastWord(error);
    if (route_.empty() || !trouble_.empty() || std::exchange(toldOfFailure_, true)) return;
    if (!uplink_) uplink_.emplace(route_, host_);
    uplink_->send(Frame(Motion::Failure).putError(error));
  } catch (const std::exception&) {  // The other hosts then see this one leave.
  }
}

void Delegate::watch(net::Poller& poller) const {
  if (uplink_) uplink_->watch(poller);
}

Duration Delegate::longestWait() const {
  if (uplink_) return uplink_->welcomed() ? kLookInterval : 1ms;
  return std::clamp<Duration>(callAt_ - Clock::now(), 0ms, kLookInterval);
}

std::optional<std::vector<Place>> Delegate::advance() {
  if (!uplink_ && Clock::now() >= callAt_) uplink_.emplace(route_, host_);
  if (!uplink_) return std::nullopt;
  if (!unreported_.empty()) uplink_->send(Frame(Motion::Arrivals).put(ranks_).putAll(std::exchange(unreported_, {})));
  std::optional<Frame> frame;
  try {
    frame = uplink_->advance([this] { return volunteer(); });
    if (frame && !uplink_->welcomed()) throw frame->takeError();  // The convener could not start.
  } catch (const Error& error) {
    const bool hasCompany = uplink_->wasReferred() || !mayBeAlone();
    uplink_.reset();
    callAt_ = Clock::time_point::max();
    trouble_ = error.what();
    if (hasCompany) throw;
    return std::nullopt;
  }
  if (!frame || frame->kind<Motion>() == Motion::AllHere) return std::nullopt;
  if (frame->kind<Motion>() != Motion::Roll) {
    toldOfFailure_ = true;
    throw frame->takeError();
  }
  std::vector<Place> places = frame->takeRest<Place>();
  if (std::ssize(places) != ranks_) fail(Status::RemoteError, "the roll has {} ranks, not {}", places.size(), ranks_);
  return places;
}

std::optional<std::vector<int>> Delegate::whoIsLate(const std::function<bool(int)>& isSeenHere) {
  // The convener may have sent its last word and closed. A question that reached it first would reset the connection.
  if (uplink_ && uplink_->isSilent()) {
    doubt_ = uplink_->nameOfAsked() + " is out of reach";
  } else if (uplink_ && uplink_->welcomed()) {
    if (!answerDue_) {
      uplink_->askWhoIsLate();
      answerDue_ = Clock::now() + kTimeToAnswer;
    }
    const std::optional<Absentees> answer = uplink_->takeAbsentees();
    if (!answer && Clock::now() < *answerDue_) return std::nullopt;
    answerDue_.reset();
    doubt_ =
        answer ? doubtAbout(*answer) : uplink_->nameOfAsked() + " does not say which ranks of other hosts have come";
    if (answer && !answer->ranks.empty()) return answer->ranks;
  }
  std::vector<int> unseen;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!isSeenHere(rank)) unseen.push_back(rank);
  }
  return unseen;
}

std::string Delegate::trouble() const {
  if (!uplink_) return trouble_;
  return uplink_->welcomed() ? doubt_ : uplink_->account();
}

void Delegate::exchangeListings(const Commons& commons, const Invitation& invitation,
                                const Interruption& interruption) {
  Frame listings(Motion::Listings);
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!commons.isRemote(rank)) listings.put(RankListing{rank, commons.directory[rank]});
  }
  uplink_->send(listings);
  answerDue_.reset();
  const Clock::time_point deadline = invitation.deadlineFromNow();
  StallReport stall(invitation);
  std::optional<Frame> frame;
  for (net::Poller poller; !(frame = uplink_->advance()); poller.wait(kLookInterval)) {
    interruption();
    const bool overdue = Clock::now() > deadline;
    const auto isHere = [&](int rank) { return !commons.isRemote(rank); };
    if (const auto late = overdue || stall.isDue() ? whoIsLate(isHere) : std::nullopt) {
      if (overdue) throw invitation.absenceOf(*late, trouble());
      stall.print(invitation.nameAsKnown(*late), trouble());
    }
    uplink_->watch(poller);
  }
  if (frame->kind<Motion>() != Motion::Directory) throw frame->takeError();
  for (int rank = 0; rank < ranks_; ++rank) {
    const auto listing = frame->take<net::Listing>();
    if (commons.isRemote(rank)) commons.directory[rank] = listing;
  }
  uplink_.reset();
  route_.clear();
}

}  // namespace tutti
