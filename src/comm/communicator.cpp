#include "comm/communicator.h"

#include <algorithm>

#include "base/log.h"
#include "base/os/library_scope.h"
#include "comm/link_log.h"
#include "comm/topology.h"

namespace tutti {
namespace {

// Between the built-in reductions and the bitwise ones.
constexpr int kFirstOperatorId = 16;
constexpr int kOperatorIds = 0x7f000000;

// How long a rank waits for peers to confirm its last calls. Either is far longer than news takes between hosts. Ranks
// may destroy their communicators in different orders and then wait in vain for each, so Destroy waits less.
constexpr Duration kFinalizePatience = std::chrono::seconds(1);
constexpr Duration kDestroyPatience = std::chrono::milliseconds(200);

// A GPU rank that is in no call may still have work on its streams.
Connection::Activity activityOf(bool inCall) {
  return inCall ? Connection::Activity::InCall : Connection::Activity::Unknown;
}

// Jobs on one host work without the port, so lacking it is only a handicap.
std::unique_ptr<Convener> conveneAtFixedPort(Invitation& invitation, const Settings& settings) {
  if (invitation.id.kind != JobId::Kind::Fixed || invitation.rank != 0) return nullptr;
  try {
    return std::make_unique<Convener>(invitation.id, settings);
  } catch (const Error& error) {
    const std::string message = text("ranks on other hosts will not find rank 0: {}", error.what());
    log::alert(message);
    invitation.handicap.emplace(error.status(), message);
    return nullptr;
  }
}

void retireIds(const Seat* seat) {
  retire(seat->id);
  for (const JobId& id : seat->otherIds) retire(id);
}

}  // namespace

Communicator::~Communicator() {
  if (lineage_.growthId) retire(*lineage_.growthId);
}

void Communicator::connect(const Seat& seat) {
  connect(seat, {[this] {
            LibraryScope::actOnCancellation();
            checkNotCancelled();
          }});
}

void Communicator::connect(const Seat& seat, Occasion occasion) {
  const std::unique_ptr<const Seat, void (*)(const Seat*)> retireAfterwards(&seat, retireIds);
  seat_ = seat;
  log::setDevice(device_.number());
  log::announceVersion();
  const Settings settings;
  if (settings.number("TUTTI_ALLOW_MINORITY") != 0) allowsMinority_ = true;
  Invitation invitation{.id = seat.id,
                        .relays = seat.relays,
                        .rank = seat.rank,
                        .ranks = seat.ranks,
                        .initTimeout = settings.duration("TUTTI_INIT_TIMEOUT"),
                        .policy = {settings.duration("TUTTI_STALL_REPORT"), settings.duration("TUTTI_TIMEOUT")},
                        .occasion = std::move(occasion),
                        .handicap = seat.id.handicap(),
                        .launcherRank = seat.launcherRank,
                        .inSubgroup = seat.inSubgroup,
                        .network = config_.network};
  const std::unique_ptr<Convener> convener = conveneAtFixedPort(invitation, settings);
  auto connection = std::make_shared<Connection>(
      invitation, [&] { return applyTopology(device_.locate(settings, config_.mostBlocks), settings, rank()); });
  seat_.id = connection->id();
  memoryUse_ = connection->executor().memoryUse();
  {
    const std::lock_guard lock(mutex_);
    connection_ = std::move(connection);
  }
  open_ = true;
  connected_ = true;
  if (log::enabled(log::Topic::Init) || log::enabled(log::Topic::Alloc)) logConnected();
}

void Communicator::logConnected() const {
  const void* self = this;
  const PathAccount path = accountOfPath(connection_->layout(), memoryUse_.stagesThroughHost);
  log::info(log::Topic::Init, text("comm {} rank {} path: {}, because {}", self, rank(), path.name, path.reason));
  log::info(log::Topic::Alloc, text("comm {} rank {} holds at most {} bytes of device and {} of host memory", self,
                                    rank(), memoryUse_.deviceBytes, memoryUse_.hostBytes));
  log::info(log::Topic::Init, text("comm {} rank {} nranks {} cudaDev {} nvmlDev {} commId {:#x} - Init COMPLETE", self,
                                   rank(), ranks(), device_.number(), device_.realNumber(), seat_.id.name));
  logLinks(self, rank(), connection_->layout(), connection_->commons().directory, memoryUse_.stagesThroughHost);
}

Connection& Communicator::anyConnection() const {
  if (!connection_) failClosed();
  return *connection_;
}

std::vector<int> Communicator::failedRanks() const {
  const std::shared_ptr<Connection> connection = sharedConnection();
  if (!connection) failClosed();
  connection->noteFailureIsKnown();
  const RankSet gone = connection->goneRanks();
  std::vector<int> failed;
  for (int rank = 0; rank < ranks(); ++rank) {
    const RankRecord& record = connection->commons().ranks[rank];
    if (gone[rank] && (record.presence != Presence::Left || record.missed)) failed.push_back(rank);
  }
  return failed;
}

std::unique_ptr<Communicator> Communicator::makeChild(const std::function<std::unique_ptr<Communicator>()>& make) {
  anyConnection().noteFailureIsKnown();
  descent_ = Descent::UnderWay;
  const std::unique_ptr<Communicator, void (*)(Communicator*)> endAfterwards(
      this, [](Communicator* self) { self->descent_ = Descent::None; });
  try {
    return make();
  } catch (const Error&) {
    if (descent_ == Descent::Revoked) failClosed();
    throw;
  }
}

// The other ranks get these errors too.
void Communicator::checkNotCancelled() const {
  if (!cancelled_ && descent_ != Descent::Revoked) return;
  fail(Status::RemoteError, "rank {} {} while the communicator was being made", rank(),
       cancelled_ ? "aborted" : "revoked");
}

void Communicator::revoke(Revoker revoker) {
  Connection& connection = anyConnection();
  // Whatever went wrong with an earlier step no longer matters.
  if (Status failed = state_; failed != Status::InProgress) state_.compare_exchange_strong(failed, Status::Success);
  revoked_ = true;
  if (auto underWay = Descent::UnderWay; revoker == Revoker::Program)
    descent_.compare_exchange_strong(underWay, Descent::Revoked);
  open_ = false;
  const std::lock_guard lock(revoking_);
  const auto& inCall = connection.commons().own().inCall;
  connection.withdraw(Presence::Revoked, activityOf(inCall != 0 || backlog_.pending() || registry_.hasKernelWindows()));
  while ((inCall & ~kInExchange) != 0) std::this_thread::sleep_for(std::chrono::microseconds(100));
  if (connection.health().failed()) connection.executor().finishFailing();
}

void Communicator::checkCanFinalize() const {
  requireNoStep();
  if (finalized_ || revoked_)
    fail(Status::InvalidArgument, "the communicator has already been {}", revoked_ ? "revoked" : "finalized");
}

void Communicator::checkCanRevoke() const { descent_ == Descent::None ? checkCanFinalize() : requireNoStep(); }

void Communicator::finalize() {
  open_ = false;
  finalized_ = true;
  drain();
  const auto connection = sharedConnection();
  if (!connection || cancelled_) return;
  connection->finish(kFinalizePatience, cancelled_);
  connection->checkHealth();
}

std::optional<Error> Communicator::prepareToDestroy(bool inCall) {
  const auto connection = sharedConnection();
  if (!connection) return std::nullopt;
  const bool isNews = !connection->failureIsKnown() && !revoked_ && !inCall;
  try {
    drain();
    if (!inCall && !cancelled_) connection->finish(kDestroyPatience, cancelled_);
  } catch (const Error&) {  // A failure does not keep a communicator from being destroyed.
  }
  return isNews && connection->failedByMismatch() ? std::optional(connection->failure()) : std::nullopt;
}

// Graphs and device communicators hold the addresses of the communicator's memory, and signals wait in it. If any rank
// has one of those, they all keep theirs.
void Communicator::suspend() {
  drain();
  const bool held = connection_->executor().memoryUse().heldByGraphs || registry_.hasKernelWindows() || hasSignalled_;
  const auto pinned = connection_->commons().exchange(held ? 1 : 0, [&] {
    if (cancelled_) fail(Status::RemoteError, "rank {} aborted", rank());
    connection_->checkHealth();
  });
  open_ = false;
  suspended_ = true;
  // Hosts could not find each other again without their connections.
  if (std::count(pinned.begin(), pinned.end(), 1) != 0 || connection_->layout().hosts() > 1) return;
  connection_->withdraw(Presence::Left, Connection::Activity::Idle);
  std::shared_ptr<Connection> destroyedOutsideTheLock;
  const std::lock_guard lock(mutex_);
  destroyedOutsideTheLock = std::move(connection_);
}

void Communicator::resume() {
  if (!connection_) {
    connect({.id = seat_.id.child(text("resume {}", lineage_.resumptions++)),
             .rank = rank(),
             .ranks = ranks(),
             .launcherRank = seat_.launcherRank,
             .inSubgroup = seat_.inSubgroup},
            {.checkNotCancelled = [this] { checkNotCancelled(); }, .callOnParent = "Resume"});
  }
  suspended_ = false;
  open_ = true;
}

MemoryUse Communicator::memoryUse() const {
  const auto connection = sharedConnection();
  return connection ? connection->executor().memoryUse() : memoryUse_;
}

void Communicator::startInBackground(std::function<std::optional<Error>()> steps) {
  if (background_.joinable()) background_.join();
  state_ = Status::InProgress;
  background_ = startThread("tutti-step", [this, steps = std::move(steps)](const std::stop_token&) {
    const std::optional<Error> failure = steps();
    const std::lock_guard lock(mutex_);
    stepFailure_ = failure;
    state_ = failure ? failure->status() : Status::Success;
  });
}

std::shared_ptr<Connection> Communicator::sharedConnection() const {
  const std::lock_guard lock(mutex_);
  return connection_;
}

void Communicator::sayGoodbye(bool inCall) const {
  if (const auto connection = sharedConnection())
    connection->withdraw(Presence::Left, activityOf(inCall || backlog_.pending()));
}

void Communicator::interrupt(Presence how, bool inCall) {
  cancelled_ = true;
  inCall |= how == Presence::Aborted && registry_.hasKernelWindows();  // Only a failure ends a kernel's wait.
  if (const auto connection = sharedConnection()) connection->withdraw(how, activityOf(inCall || backlog_.pending()));
  backlog_.endsWithin(std::chrono::milliseconds(600));  // So that the outputs are filled.
}

void Communicator::awaitBackground() {
  if (background_.joinable()) background_.join();
}

void Communicator::drain() const {
  const auto connection = sharedConnection();
  if (!connection) return;
  while (!cancelled_ && !backlog_.endsWithin(std::chrono::milliseconds(5))) connection->checkHealth();
  connection->drain(cancelled_);
}

Status Communicator::status() const {
  if (const Status steps = state(); steps != Status::Success) return steps;
  const std::lock_guard lock(mutex_);
  if (!connection_ || revoked_ || !connection_->health().failed()) return Status::Success;
  connection_->noteFailureIsKnown();
  return connection_->health().status();
}

std::optional<Error> Communicator::failure() const {
  const std::lock_guard lock(mutex_);
  if (connection_ && connection_->health().failed()) return connection_->failure();
  return stepFailure_;
}

void Communicator::failUnsettled() const {
  if (const std::optional<Error> error = failure()) throw Error(*error);
  fail(Status::InvalidArgument, "the communicator is not ready: poll ncclCommGetAsyncError until it gives ncclSuccess");
}

void Communicator::failClosed() const {
  fail(Status::InvalidUsage, "the communicator has been {}",
       revoked_     ? "revoked"
       : finalized_ ? "finalized"
                    : "suspended");
}

int Communicator::addOperator(const PreMulSum& definition) {
  // Numbers are not shared between communicators, so that using the wrong one is caught.
  static std::atomic<std::uint64_t> made = 0;
  const int id = kFirstOperatorId + static_cast<int>(made++ % kOperatorIds);
  operators_[id] = definition;
  return id;
}

const PreMulSum& Communicator::findOperator(int id) const {
  const auto found = operators_.find(id);
  if (found == operators_.end()) {
    fail(Status::InvalidArgument, "reduction op {} is neither built in nor one of this communicator's", id);
  }
  return found->second;
}

void Communicator::removeOperator(int id) {
  if (operators_.erase(id) == 0) fail(Status::InvalidArgument, "reduction op {} was not made on this communicator", id);
}

}  // namespace tutti
