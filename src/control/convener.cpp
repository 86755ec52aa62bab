#include "control/convener.h"

#include <algorithm>
#include <map>

#include "base/immortal.h"
#include "base/log.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;
using net::Frame;

// A convener that reports to another gathers arrivals for this long.
constexpr Duration kBatchTime = 5ms;
constexpr Duration kTimeForLatecomers = 1s;
constexpr Duration kTimeToFlush = 5s;

struct IssuedIds {
  std::mutex mutex;
  std::map<std::pair<std::uint64_t, std::uint64_t>, std::unique_ptr<Convener>> conveners;  // By process and name.
};

Error asConveners(const Error& fault) {
  return {fault.status(), text("the process that convenes the hosts: {}", fault.what())};
}

}  // namespace

class Convener::Assembly {
 public:
  explicit Assembly(const JobId& id) : id_(id) {}

  void admit(net::Line line, Frame enrolment) {
    const auto host = enrolment.take<std::uint64_t>();
    // A host that has heard the outcome is trying again under the same id, which is not this assembly's business.
    const bool isNew = hosts_.insert(host).second;
    if (!isNew && (outcome_ || rolled_)) return;
    if (!isNew)
      breakOff({Status::InvalidUsage, "the ranks of one host have different addresses for rank 0; give them the same"});
    if (auto route = takeIds(enrolment, id_.secret); !route.empty() && !above_)
      above_.emplace(std::move(route), randomWord());
    line.send(Frame(Motion::Welcome));
    if (ownRank_) line.send(*ownRank_);
    if (outcome_) line.send(*outcome_);
    members_.push_back({std::move(line)});
  }

  void watch(net::Poller& poller) const {
    for (const Member& member : members_) member.line.watch(poller);
    if (above_) above_->watch(poller);
  }

  void advance(const net::Poller& poller) {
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

  void breakOff(const Error& error) {
    if (!outcome_) conclude(Frame(Motion::Failure).putError(error), true);
  }

  Duration longestWait() const { return above_ ? kBatchTime : 100ms; }

  bool isFlushed() const {
    return std::all_of(members_.begin(), members_.end(),
                       [](const Member& member) { return member.line.backlog() == 0; });
  }
  bool hasRolled() const { return rolled_; }
  bool canStop() const { return isFlushed() && (outcome_ || !rolled_); }
  bool isOver() const { return outcome_ && isFlushed() && (rolled_ || Clock::now() > latecomersUntil_); }

 private:
  struct Member {
    net::Line line;
    int firstRank = -1;
    bool asksWhoIsLate = false;
  };

  bool hear(Member& member) {
    member.line.flush();
    while (std::optional<Frame> frame = member.line.receive()) {
      if (outcome_) continue;
      switch (frame->kind<Motion>()) {
        case Motion::Arrivals:
          noteArrivals(member, *frame);
          break;
        case Motion::Listings:
          for (const RankListing& entry : frame->takeRest<RankListing>()) listings_.emplace(entry.rank, entry);
          break;
        case Motion::AllHere:
          rolled_ = true;
          conclude(*frame, true);
          break;
        case Motion::WhoIsLate:
          member.asksWhoIsLate = true;
          if (above_) above_->send(*frame);
          break;
        default:
          throw frame->takeError();
      }
    }
    if (!member.line.ended()) return true;
    if (outcome_ || member.firstRank < 0) return false;
    fail(Status::RemoteError, "rank {} {} before all ranks had come", member.firstRank,
         member.line.socket().isCutOff() ? "became unreachable" : "left");
  }

  void noteArrivals(Member& member, Frame& frame) {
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
      if (member.firstRank < 0) member.firstRank = arrival.rank;
      if (!ownRank_ && arrival.place.process == processToken())
        tellAll(ownRank_.emplace(Motion::Convener).put(arrival.rank));
      if (above_) unreported_.push_back(arrival);
    }
  }

  std::vector<int> absent() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < ranks_; ++rank) {
      if (rolled_ ? !listings_.contains(rank) : !places_.contains(rank)) ranks.push_back(rank);
    }
    return ranks;
  }

  void answerWhoIsLate() {
    std::optional<std::vector<int>> absentees = above_ ? above_->takeAbsentees() : std::nullopt;
    for (Member& member : members_) {
      if (!member.asksWhoIsLate) continue;
      if (!above_ && !absentees) absentees = absent();
      if (!absentees) return;
      member.asksWhoIsLate = false;
      member.line.send(Frame(Motion::Absentees).putAll(*absentees));
    }
  }

  void decide() {
    if (!rolled_ && std::ssize(places_) == ranks_) {
      Frame roll(Motion::Roll);
      for (const auto& [rank, place] : places_) roll.put(place);
      rolled_ = true;
      tellAll(roll);
    }
    if (!rolled_ || std::ssize(listings_) < ranks_) return;
    Frame directory(Motion::Directory);
    for (const auto& [rank, entry] : listings_) directory.put(entry.listing);
    conclude(directory, false);
  }

  void relay() {
    if (!unreported_.empty() && Clock::now() > nextReport_) {
      above_->send(Frame(Motion::Arrivals).put(ranks_).putAll(std::exchange(unreported_, {})));
      nextReport_ = Clock::now() + kBatchTime;
    }
    if (rolled_ && !listings_.empty() && listings_.size() == places_.size()) {
      Frame listings(Motion::Listings);
      for (const auto& [rank, entry] : std::exchange(listings_, {})) listings.put(entry);
      above_->send(listings);
    }
    while (const std::optional<Frame> frame = above_->advance()) {
      if (outcome_) continue;
      rolled_ |= frame->kind<Motion>() == Motion::Roll;
      frame->kind<Motion>() == Motion::Roll ? tellAll(*frame) : conclude(*frame, false);
    }
  }

  void conclude(const Frame& outcome, bool isNewsAbove) {
    outcome_ = outcome;
    latecomersUntil_ = Clock::now() + kTimeForLatecomers;
    tellAll(outcome);
    if (above_ && isNewsAbove) above_->send(outcome);
  }

  void tellAll(const Frame& frame) {
    for (Member& member : members_) member.line.send(frame);
  }

  const JobId& id_;
  std::list<Member> members_;
  std::set<std::uint64_t> hosts_;
  std::optional<Uplink> above_;
  int ranks_ = -1;
  std::map<int, Place> places_;
  std::map<int, RankListing> listings_;
  std::vector<Arrival> unreported_;
  Clock::time_point nextReport_;
  bool rolled_ = false;
  std::optional<Frame> ownRank_;
  std::optional<Frame> outcome_;
  Clock::time_point latecomersUntil_;
};

Convener::Convener(const JobId& id, const Settings& settings, std::function<void()> onEnd)
    : id_(id), onEnd_(std::move(onEnd)) {
  room_.emplace(settings, id.kind == JobId::Kind::Fixed ? id.contact : net::Contact{}, id.secret, id.name, hooks());
}

Convener::Convener(const JobId& id, const net::Room& neighbour) : id_(id) {
  room_.emplace(neighbour, id.name, hooks());
}

Convener::~Convener() { room_.reset(); }

void Convener::setLastWord(const Error& error) {
  const std::lock_guard lock(mutex_);
  lastWord_ = error;
}

void Convener::admit(net::Line line, Frame enrolment) {
  const std::lock_guard lock(mutex_);
  try {
    if (!buzzer_) {
      raiseDescriptorLimit();  // Each host takes one.
      buzzer_.emplace();
    }
    if (!thread_.joinable())
      thread_ = startThread("tutti-convener", [this](const std::stop_token& stop) { run(stop); });
  } catch (const std::exception&) {
    return line.send(Frame(Motion::Failure).putError(asConveners(currentError())));
  }
  callers_.emplace_back(std::move(line), std::move(enrolment));
  buzzer_->press();
}

net::Room::Hooks Convener::hooks() {
  return {[this](net::Line line, Frame enrolment) { admit(std::move(line), std::move(enrolment)); },
          [this](const Error& error) {
            const std::lock_guard lock(mutex_);
            if (thread_.joinable()) fault_ = error;
          }};
}

void Convener::run(const std::stop_token& stop) {
  const std::stop_callback wake(stop, [this] { buzzer_->press(); });
  try {
    Assembly assembly(id_);
    net::Poller poller;
    for (auto deadline = Clock::time_point::max(); !assembly.isOver() && Clock::now() < deadline;) {
      // This process's own rank may be through before the other hosts have been told.
      const bool stopping = stop.stop_requested();
      poller.add(buzzer_->descriptor());
      assembly.watch(poller);
      poller.wait(stopping && assembly.canStop() ? 0ms : assembly.longestWait());
      buzzer_->clear();
      std::unique_lock lock(mutex_);
      auto callers = std::exchange(callers_, {});
      if (fault_) assembly.breakOff(asConveners(*fault_));
      if (lastWord_ && !assembly.hasRolled()) assembly.breakOff(*lastWord_);
      lock.unlock();
      for (auto& [line, enrolment] : callers) assembly.admit(std::move(line), std::move(enrolment));
      assembly.advance(poller);
      if (stopping && assembly.canStop()) return;
      if (stopping) deadline = std::min(deadline, Clock::now() + kTimeToFlush);
    }
    if (!stop.stop_requested()) onEnd_();
  } catch (const std::exception&) {  // The hosts see their lines end.
  }
}

JobId issue(const JobId& id) {
  const Settings settings;
  try {
    // A convener cannot wait for the end of its own thread.
    auto convener = std::make_unique<Convener>(id, settings, [id] { std::thread(retire, id).detach(); });
    JobId issued = id.convenedAt(JobId::Kind::Issued, convener->contact());
    issued.host = hostToken(settings);
    auto& ids = immortal<IssuedIds>();
    const std::lock_guard lock(ids.mutex);
    ids.conveners.try_emplace({processToken(), id.name}, std::move(convener));
    return issued;
  } catch (const Error& error) {
    if (error.status() == Status::InvalidArgument) throw;
    log::warn(text("this unique id is good only on this host: {}", error.what()));
    return id.confined(JobId::Kind::Unheard, error.what());
  }
}

bool wasIssuedHere(const JobId& id) {
  auto& ids = immortal<IssuedIds>();
  const std::lock_guard lock(ids.mutex);
  return ids.conveners.contains({processToken(), id.name});
}

void retire(const JobId& id) {
  auto& ids = immortal<IssuedIds>();
  decltype(ids.conveners)::node_type destroyedOutsideTheLock;
  const std::lock_guard lock(ids.mutex);
  destroyedOutsideTheLock = ids.conveners.extract({processToken(), id.name});
}

}  // namespace tutti
