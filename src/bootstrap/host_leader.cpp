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

std::string doubtAbout(const MissingRanks& missing) {
  if (missing.silentBootstrapRoots.empty()) return "";
  return text("some may be held up behind a convener that has fallen silent: {}",
              nameRanks(missing.silentBootstrapRoots));
}

}  // namespace

bool HostLeader::mayBeAlone() const {
  return route_.back().kind == JobId::Kind::Fixed ? hasRankZero_ : route_.back().host == host_;
}

std::optional<JobId> HostLeader::dynamicRelay() {
  if (static_cast<std::size_t>(ranks_) <= kRelayFanOut || mayBeAlone()) return std::nullopt;
  const JobId id = route_[0].renamed(text("volunteer {}", randomWord()));
  try {
    dynamicRelay_ = std::make_unique<BootstrapRoot>(id, Settings(), rank_);
  } catch (const Error&) {  // If the job spans hosts, the rank will say why when it needs the port for itself.
    return std::nullopt;
  }
  return id.withRootAt(JobId::Kind::DynamicRelay, dynamicRelay_->addressList());
}

void HostLeader::noteRoute(std::vector<JobId> route, int rank) {
  hasRankZero_ |= rank == 0;
  if (!route_.empty() || route.back().isLocal()) return;
  route_ = std::move(route);
  callAt_ = Clock::now() + (mayBeAlone() ? kTimeAlone : Duration());
}

void HostLeader::noteAllHere(bool makerIsHere) noexcept {
  try {
    const bool mustTell =
        !route_.empty() && route_.back().kind == JobId::Kind::Issued && !makerIsHere && trouble_.empty();
    if (mustTell && !bootstrapClient_) bootstrapClient_.emplace(route_, host_);
    if (!bootstrapClient_) return;
    bootstrapClient_->send(Frame(BootstrapMessage::AllHere));
    net::Poller poller;
    for (const auto deadline = Clock::now() + kTimeToTellMaker; mustTell && Clock::now() < deadline; poller.wait(1ms)) {
      bootstrapClient_->advance();
      if (bootstrapClient_->welcomed() || bootstrapClient_->wasTurnedAway()) return;
      bootstrapClient_->watch(poller);
    }
  } catch (const std::exception&) {  // The maker has gone, which is as good.
  }
}

void HostLeader::noteFailure(const Error& error) noexcept {
  try {
    if (dynamicRelay_) dynamicRelay_->setFinalError(error);
    if (route_.empty() || !trouble_.empty() || std::exchange(toldOfFailure_, true)) return;
    if (!bootstrapClient_) bootstrapClient_.emplace(route_, host_);
    bootstrapClient_->send(Frame(BootstrapMessage::Failure).putError(error));
  } catch (const std::exception&) {  // The other hosts then see this one leave.
  }
}

void HostLeader::watch(net::Poller& poller) const {
  if (bootstrapClient_) bootstrapClient_->watch(poller);
}

Duration HostLeader::longestWait() const {
  if (bootstrapClient_) return bootstrapClient_->welcomed() ? kLookInterval : 1ms;
  return std::clamp<Duration>(callAt_ - Clock::now(), 0ms, kLookInterval);
}

std::optional<std::vector<PeerInfo>> HostLeader::advance() {
  if (!bootstrapClient_ && Clock::now() >= callAt_) bootstrapClient_.emplace(route_, host_);
  if (!bootstrapClient_) return std::nullopt;
  if (!unreported_.empty())
    bootstrapClient_->send(Frame(BootstrapMessage::JoinedRanks).put(ranks_).putAll(std::exchange(unreported_, {})));
  std::optional<Frame> frame;
  try {
    frame = bootstrapClient_->advance([this] { return dynamicRelay(); });
    if (frame && !bootstrapClient_->welcomed()) throw frame->takeError();  // The bootstrap root could not start.
  } catch (const Error& error) {
    const bool hasCompany = bootstrapClient_->wasRedirected() || !mayBeAlone();
    bootstrapClient_.reset();
    callAt_ = Clock::time_point::max();
    trouble_ = error.what();
    if (hasCompany) throw;
    return std::nullopt;
  }
  if (!frame || frame->kind<BootstrapMessage>() == BootstrapMessage::AllHere) return std::nullopt;
  if (frame->kind<BootstrapMessage>() != BootstrapMessage::PeerTable) {
    toldOfFailure_ = true;
    throw frame->takeError();
  }
  std::vector<PeerInfo> peerInfos = frame->takeRest<PeerInfo>();
  if (std::ssize(peerInfos) != ranks_)
    fail(Status::RemoteError, "the roll has {} ranks, not {}", peerInfos.size(), ranks_);
  return peerInfos;
}

std::optional<std::vector<int>> HostLeader::whoIsLate(const std::function<bool(int)>& isSeenHere) {
  // The bootstrap root may have sent its last word and closed. A question that reached it first would reset the
  // connection.
  if (bootstrapClient_ && bootstrapClient_->isSilent()) {
    doubt_ = bootstrapClient_->nameOfAsked() + " is out of reach";
  } else if (bootstrapClient_ && bootstrapClient_->welcomed()) {
    if (!answerDue_) {
      bootstrapClient_->askWhoIsLate();
      answerDue_ = Clock::now() + kTimeToAnswer;
    }
    const std::optional<MissingRanks> answer = bootstrapClient_->takeMissingRanks();
    if (!answer && Clock::now() < *answerDue_) return std::nullopt;
    answerDue_.reset();
    doubt_ = answer ? doubtAbout(*answer)
                    : bootstrapClient_->nameOfAsked() + " does not say which ranks of other hosts have come";
    if (answer && !answer->ranks.empty()) return answer->ranks;
  }
  std::vector<int> unseen;
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!isSeenHere(rank)) unseen.push_back(rank);
  }
  return unseen;
}

std::string HostLeader::trouble() const {
  if (!bootstrapClient_) return trouble_;
  return bootstrapClient_->welcomed() ? doubt_ : bootstrapClient_->account();
}

void HostLeader::exchangeConnectHandles(const RankControl& control, const InitArgs& initArgs,
                                        const Interruption& interruption) {
  Frame connectHandles(BootstrapMessage::ConnectHandles);
  for (int rank = 0; rank < ranks_; ++rank) {
    if (!control.isRemote(rank)) connectHandles.put(RankConnectHandle{rank, control.directory[rank]});
  }
  bootstrapClient_->send(connectHandles);
  answerDue_.reset();
  const Clock::time_point deadline = initArgs.deadlineFromNow();
  StallReport stall(initArgs);
  std::optional<Frame> frame;
  for (net::Poller poller; !(frame = bootstrapClient_->advance()); poller.wait(kLookInterval)) {
    interruption();
    const bool overdue = Clock::now() > deadline;
    const auto isHere = [&](int rank) { return !control.isRemote(rank); };
    if (const auto late = overdue || stall.isDue() ? whoIsLate(isHere) : std::nullopt) {
      if (overdue) throw initArgs.absenceOf(*late, trouble());
      stall.print(initArgs.nameAsKnown(*late), trouble());
    }
    bootstrapClient_->watch(poller);
  }
  if (frame->kind<BootstrapMessage>() != BootstrapMessage::Directory) throw frame->takeError();
  for (int rank = 0; rank < ranks_; ++rank) {
    const auto connectHandle = frame->take<net::ConnectHandle>();
    if (control.isRemote(rank)) control.directory[rank] = connectHandle;
  }
  bootstrapClient_.reset();
  route_.clear();
}

}  // namespace tutti
