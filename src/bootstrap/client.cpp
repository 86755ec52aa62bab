#include "bootstrap/client.h"

#include <algorithm>

namespace tutti {
namespace {

using namespace std::chrono_literals;

// At a port that the user chose, an earlier job may still be closing.
constexpr Duration kPatienceWithRejection = 2s;
// Spares the name server, which every host is asking.
constexpr Duration kPauseAfterUnknownName = 500ms;
// It can be short: passing over a volunteer only gives the bootstrap root above it one more line.
constexpr Duration kPatienceWithVolunteer = 1s;

JobId masked(JobId id, const net::Secret& key) {
  id.secret = id.secret.maskedBy(key, id.name);
  return id;
}

}  // namespace

MissingRanks MissingRanks::from(net::Frame& frame) {
  MissingRanks missing;
  for (auto count = frame.take<std::size_t>(); count > 0; --count) missing.ranks.push_back(frame.take<int>());
  missing.silentBootstrapRoots = frame.takeRest<int>();
  return missing;
}

net::Frame MissingRanks::asFrame() const {
  return net::Frame(BootstrapMessage::MissingRanks).put(ranks.size()).putAll(ranks).putAll(silentBootstrapRoots);
}

net::Frame& putIds(net::Frame& frame, std::span<const JobId> ids, const net::Secret& key) {
  for (const JobId& id : ids) frame.put(masked(id, key));
  return frame;
}

std::vector<JobId> takeIds(net::Frame& frame, const net::Secret& key) {
  std::vector<JobId> ids = frame.takeRest<JobId>();
  for (JobId& id : ids) id = masked(id, key);
  return ids;
}

BootstrapClient::BootstrapClient(std::vector<JobId> route, std::uint64_t host) : route_(std::move(route)), host_(host) {
  const Settings settings;
  timeout_ = net::LinkTimeout::from(settings);
  retriesLeft_ = settings.number("NCCL_SOCKET_RETRY_CNT");
  pause_ = settings.duration("NCCL_SOCKET_RETRY_SLEEP_MSEC");
}

void BootstrapClient::send(const net::Frame& frame) { welcomed_ ? line_.send(frame) : held_.push_back(frame); }

void BootstrapClient::watch(net::Poller& poller) const {
  if (line_) line_.watch(poller);
  if (connector_) connector_->watch(poller);
}

void BootstrapClient::askWhoIsLate() {
  missing_.reset();  // Too late for an earlier question.
  passedOnTo_.clear();
  send(net::Frame(BootstrapMessage::WhoIsLate));
}

// Returns whether the frame is only for the uplink itself.
bool BootstrapClient::digest(net::Frame& frame) {
  switch (frame.kind<BootstrapMessage>()) {
    case BootstrapMessage::Welcome:
      welcomed_ = true;
      for (const net::Frame& early : std::exchange(held_, {})) line_.queue(early);
      return true;
    case BootstrapMessage::Redirect: {
      std::vector<JobId> route = takeIds(frame, route_[0].secret);
      route.insert(route.end(), route_.begin(), route_.end());
      wasRedirected_ = true;
      turnTo(std::move(route));
      return true;
    }
    case BootstrapMessage::BootstrapRoot:
      bootstrapRootsRank_ = frame.take<int>();
      return true;
    case BootstrapMessage::PassedOn:
      passedOnTo_ = frame.takeText();
      return true;
    case BootstrapMessage::MissingRanks:
      missing_ = MissingRanks::from(frame);
      return true;
    default:
      return false;
  }
}

// A host that has failed does not stay long enough to wait.
bool BootstrapClient::isDoneWaitingForVolunteer() const {
  const auto isFailure = [](const net::Frame& frame) {
    return frame.kind<BootstrapMessage>() == BootstrapMessage::Failure;
  };
  return !welcomed_ && route_[0].kind == JobId::Kind::DynamicRelay &&
         (Clock::now() > turnedAt_ + kPatienceWithVolunteer || std::ranges::any_of(held_, isFailure));
}

std::optional<net::Frame> BootstrapClient::advance(const Offer& offer) {
  while (isDoneWaitingForVolunteer()) passOverVolunteer();
  if (!line_) advanceDial(offer);
  if (!line_) return std::nullopt;
  line_.flush();
  std::optional<net::Frame> frame = line_.receive();
  if (frame && digest(*frame)) return advance();
  line_.socket().checkSilence();
  if (frame || !line_.ended()) return frame;
  if (welcomed_) {
    fail(Status::RemoteError, "{} {} before all ranks had come", nameOfBootstrapRoot(),
         line_.socket().isCutOff() ? "became unreachable" : "left");
  }
  line_ = {};
  retryLater(net::Connector::Failure::NoRoom, "it is not expecting this job's ranks");
  return std::nullopt;
}

void BootstrapClient::startDial() {
  try {
    route_[0].findAddresses();
  } catch (const Error& error) {
    lastTry_ = error.what();
    nextTry_ = Clock::now() + kPauseAfterUnknownName;
    return;
  }
  connector_.emplace(route_[0].addressList, route_[0].secret, route_[0].name, timeout_);
}

void BootstrapClient::advanceDial(const Offer& offer) {
  if (Clock::now() < nextTry_) return;
  if (!connector_) startDial();
  if (!connector_) return;
  line_ = net::FrameSocket(connector_->advance());
  if (line_) {
    connector_.reset();
    line_.socket().describeSilenceAs("this host has had no answer from " + nameOfBootstrapRoot());
    sendJoin(offer);
  } else if (const auto failure = connector_->failure()) {
    retryLater(*failure, connector_->account());
  }
}

// The offer waits until now, since before the bootstrap root listens a volunteer on its host could take its port.
void BootstrapClient::sendJoin(const Offer& offer) {
  std::vector<JobId> ids(route_.begin() + 1, route_.end());
  const std::optional<JobId> dynamicRelay = offer && !wasRedirected_ ? offer() : std::nullopt;
  if (dynamicRelay) ids.push_back(*dynamicRelay);
  const JoinKind joinKind = wasRedirected_ ? JoinKind::Redirected
                            : dynamicRelay ? JoinKind::OffersRelay
                                           : JoinKind::Plain;
  net::Frame join(BootstrapMessage::Join);
  line_.queue(putIds(join.put(host_).put(joinKind), ids, route_[0].secret));
}

void BootstrapClient::turnTo(std::vector<JobId> route) {
  route_ = std::move(route);
  connector_.reset();
  line_ = {};
  lastTry_.clear();
  turnedAt_ = Clock::now();
}

void BootstrapClient::passOverVolunteer() { turnTo({route_.begin() + 1, route_.end()}); }

void BootstrapClient::retryLater(net::Connector::Failure failure, std::string account) {
  using Failure = net::Connector::Failure;
  if (route_[0].kind == JobId::Kind::DynamicRelay) return passOverVolunteer();
  connector_.reset();
  lastTry_ = std::move(account);
  const Clock::time_point now = Clock::now();
  rejectedSince_ = failure == Failure::Rejected ? std::min(rejectedSince_, now) : Clock::time_point::max();
  // The process is there, and a rank that is to convene may take as long to come as any other.
  if (failure == Failure::NoRoom && route_[0].kind == JobId::Kind::Derived) ++retriesLeft_;
  const bool mayYetListen = failure == Failure::Refused || failure == Failure::NoRoom;
  const bool hopeless = route_[0].kind == JobId::Kind::Fixed
                            ? failure == Failure::NoResources || now - kPatienceWithRejection > rejectedSince_
                            : !mayYetListen || retriesLeft_-- <= 0;
  const bool misconfigured = failure == Failure::Rejected && route_[0].kind == JobId::Kind::Fixed;
  if (hopeless)
    throw Error(misconfigured                     ? Status::InvalidUsage
                : failure == Failure::NoResources ? Status::SystemError
                                                  : Status::RemoteError,
                this->account());
  nextTry_ = now + std::min<Duration>(pause_, 1ms * (1 << std::min(tries_++, 20)));
}

std::string BootstrapClient::nameOfBootstrapRoot() const {
  if (bootstrapRootsRank_) return text("rank {}", *bootstrapRootsRank_);
  if (route_[0].kind == JobId::Kind::Issued) return "the process that made the unique id";
  return route_.size() == 1 ? "rank 0" : "a rank that convenes hosts";
}

std::string BootstrapClient::account() const {
  const std::string tried =
      connector_ && (lastTry_.empty() || Clock::now() > nextTry_ + pause_) ? connector_->account() : lastTry_;

  const bool wrongSecret = route_[0].kind == JobId::Kind::Fixed && tried.find("secret") != std::string::npos;
  return text("cannot reach {}: {}{}", nameOfBootstrapRoot(), tried,
              wrongSecret ? ". Hosts that share no home folder must all set TUTTI_SECRET to the same value" : "");
}

}  // namespace tutti
