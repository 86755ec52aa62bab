#include "comm/comm_resources.h"

#include <future>

#include "base/log.h"
#include "cluster/executor.h"
#include "cpu/executor.h"
#include "gpu/executor.h"
#include "monitor/disagreement.h"
#include "monitor/final_calls.h"
#include "state/rank_locations.h"

namespace tutti {
namespace {

// Added to the time that ranks get to come, for what they do once they have.
constexpr Duration kDeviceStartUp = std::chrono::seconds(2);

constexpr std::uint64_t kCallsComparedOnLeaving = 64;

std::size_t executorBytes(const Layout& layout, int rank) {
  if (!layout.isUniform()) return cluster::sharedBytes(layout, rank);
  return layout.onGpu() ? gpu::sharedBytes(layout) : host::sharedBytes(layout);
}

}  // namespace

Connection::Connection(const Invitation& invitation, const std::function<Place()>& locate)
    : Connection(meet(invitation, locate, executorBytes), invitation) {}

Connection::Connection(Meeting meeting, const Invitation& invitation)
    : commons_(std::move(meeting.commons)), id_(invitation.id.afterMeeting(commons_.places[0].nonce)) {
  try {
    join(invitation, meeting.delegate);
  } catch (...) {
    watched_.reset();
    // Reporting may itself fail for lack of memory, and the peers must see this rank go even then.
    const auto abort = [](RankRecord* record) { record->setPresence(Presence::Aborted); };
    const std::unique_ptr<RankRecord, decltype(abort)> abortAfterwards(&commons_.own(), abort);
    const Error error = currentError();
    const bool namesRank = error.status() == Status::RemoteError || std::string_view(error.what()).starts_with("rank ");
    commons_.report(namesRank ? error : Error(error.status(), text("rank {}: {}", invitation.rank, error.what())));
    if (meeting.delegate) meeting.delegate->noteFailure(health().failure());
    throw FailedAfterMeeting(health().failure());
  }
}

void Connection::join(const Invitation& invitation, std::optional<Delegate>& delegate) {
  layout_.emplace(commons_.places);
  onGpu_ = commons_.places[invitation.rank].onGpu;
  liveness_.emplace(commons_);
  if (layout_->ranks() > 1) {
    const auto inspect = [this] { return hasExecutor_ ? executor_->inspect() : StreamPosition{}; };
    watched_.emplace(commons_, *liveness_, invitation.policy, WatchHooks{inspect, [this] { onFailure(); }});
  }
  const Interruption interruption = [&, deadline = invitation.deadlineFromNow(kDeviceStartUp)] {
    health().check();
    invitation.occasion.checkNotCancelled();
    if (Clock::now() < deadline) return;
    std::vector<int> late;
    for (int rank = 0; rank < commons_.rankCount(); ++rank) {
      if (!commons_.isRemote(rank) && commons_.ranks[rank].exchanges < commons_.own().exchanges) late.push_back(rank);
    }
    if (!late.empty()) throw invitation.absenceOf(late);
  };
  const Barrier barrier = [&] { commons_.exchange(0, interruption); };
  if (layout_->hosts() > 1) courier_.emplace(commons_, id_.secret);
  executor_ = makeExecutor(barrier, invitation.network);
  hasExecutor_ = true;
  if (executor_->memoryUse().stagesThroughHost) commons_.preamble->stagesThroughHost = true;
  if (courier_) barrier();
  if (delegate) delegate->exchangeListings(commons_, invitation, interruption);
  commons_.form(interruption);
  if (courier_) awaitNeighbours(invitation);
  formed_ = true;
}

std::unique_ptr<Executor> Connection::makeExecutor(const Barrier& barrier, Network network) {
  const Membership member{commons_.rank(),           *layout_,          health(), commons_.doorbells,
                          commons_.executorMemory(), &commons_.memory()};
  if (layout_->isUniform()) return onGpu_ ? gpu::makeExecutor(member, barrier) : host::makeExecutor(member);
  return onGpu_ ? gpu::makeClusterExecutor(member, liaison(network)) : cluster::makeExecutor(member, liaison(network));
}

cluster::Liaison Connection::liaison(Network network) {
  return {.switchboard = courier_ ? &courier_->switchboard() : nullptr,
          .network = network,
          .hasWithdrawn = [this](int rank) { return commons_.ranks[rank].presence > Presence::Present; },
          .isGone = [this](int rank) { return isGone(commons_.ranks[rank].presence); },
          .hasDied = [this](int rank) { return commons_.ranks[rank].presence >= Presence::Died; },
          .absenceOf = [this](int rank) { return commons_.absenceOf(rank); },
          .noteTransferDone =
              [this](const Shape& shape) {
                TransferCounts& theirs = commons_.transfers(shape.peer, commons_.rank());
                increment(shape.collective == Collective::Send ? theirs.receives : theirs.sends);
              }};
}

// A rank that left before its lines were made would look dead. The communicator already stands on some hosts, so a
// death or a disagreement now is its first failure, and not a failure to make it.
void Connection::awaitNeighbours(const Invitation& invitation) {
  courier_->start(invitation.policy);
  commons_.setPublisher([this] { courier_->switchboard().wake(); });
  const Clock::time_point deadline = invitation.deadlineFromNow();
  StallReport stall(invitation);
  for (Waiter waiter(commons_.doorbells[commons_.rank()], true); !courier_->hasAllNeighbours() && !health().failed();) {
    invitation.occasion.checkNotCancelled();
    if (Clock::now() > deadline) throw invitation.absenceOf(courier_->missingNeighbours());
    if (stall.isDue()) stall.print(invitation.nameAsKnown(courier_->missingNeighbours()));
    waiter.pause(std::chrono::milliseconds(10));
  }
  if (health().status() == Status::SystemError) throw health().failure();
}

Connection::~Connection() {
  commons_.own().setPresence(Presence::Left);
  if (health().failed()) executor_->finishFailing();
}

void Connection::onFailure() {
  if (!formed_) return;  // The call that makes the communicator returns the error.
  {
    // The message comes first: once a stream moves on, the program may end.
    const std::lock_guard lock(announcing_);
    if (!announced_ && commons_.own().presence == Presence::Present) {
      log::alert(
          withRankLocations(text("rank {} of {}: {}", commons_.rank(), commons_.rankCount(), health().failure().what()),
                            commons_.places));
    }
    announced_ = true;
  }
  executor_->release();
}

Error Connection::failure() const { return withRankLocations(health().failure(), commons_.places); }

void Connection::report(const Error& error) {
  commons_.report(error);
  if (courier_) courier_->switchboard().wake();
  onFailure();
}

Error Connection::breakDown(const Error& error) {
  report(error);
  noteFailureIsKnown();
  return failure();
}

bool Connection::failedByMismatch() const {
  const auto wasMissed = [](const RankRecord& record) { return record.missed.load(); };
  return health().status() == Status::InvalidUsage ||
         (health().failed() && std::ranges::any_of(commons_.ranks, wasMissed));
}

Error Connection::failCall(const Error& error) {
  if (error.status() == Status::InvalidUsage) return breakDown(traceBack(commons_, error));
  if (error.status() == Status::RemoteError && std::string_view(error.what()).starts_with("rank "))
    return breakDown(error);
  // Reaching for the memory of a dying peer fails a moment before the death shows.
  for (int look = 0; look < 50 && !health().failed(); ++look) {
    const RankSet gone = goneRanks();
    for (int rank = 0; rank < commons_.rankCount(); ++rank) {
      if (gone[rank] && commons_.ranks[rank].presence != Presence::Left) return breakDown(commons_.absenceOf(rank));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return breakDown({error.status(), text("rank {}: {}", commons_.rank(), error.what())});
}

void Connection::drain(const std::atomic<bool>& cancelled) {
  Waiter waiter(commons_.doorbells[commons_.rank()], true);
  while (!cancelled && !executor_->idle()) {
    checkHealth();
    waiter.pause(std::chrono::milliseconds(1));
  }
}

// The driver may be locked by a thread that waits for our stuck stream, so the question is put from another thread.
// That one gets its answer once the stream has been released.
Connection::Activity Connection::askDriver() {
  if (!onGpu_) return Activity::Idle;
  std::packaged_task<bool()> question([this] { return executor_->idle(); });
  std::future<bool> answer = question.get_future();
  asker_ = std::jthread(std::move(question));
  if (answer.wait_for(std::chrono::milliseconds(300)) != std::future_status::ready) return Activity::Unknown;
  asker_.join();
  try {
    return answer.get() ? Activity::Idle : Activity::InCall;
  } catch (const Error&) {
    return Activity::InCall;
  }
}

// The program may end before the control thread looks again.
void Connection::compareCalls() {
  if (health().failed()) return;
  std::optional<Error> found = findRecentDisagreement(commons_, kCallsComparedOnLeaving);
  if (!found && commons_.own().finished) found = findUnmatchedCall(commons_);
  if (found) report(traceBack(commons_, *found));
}

void Connection::finish(Duration patience, const std::atomic<bool>& cancelled) {
  if (commons_.own().presence != Presence::Present || commons_.own().inCall != 0 || health().failed()) return;
  commons_.own().capturedGraphs = executor_->memoryUse().heldByGraphs;
  commons_.own().finished = true;
  if (courier_) courier_->switchboard().wake();
  const Clock::time_point deadline = Clock::now() + patience;
  Waiter waiter(commons_.doorbells[commons_.rank()], true);
  for (int peer = 0; peer < commons_.rankCount(); ++peer) {
    while (isUnconfirmedBy(commons_, peer) && !cancelled && !health().failed() && Clock::now() < deadline) {
      waiter.pause(std::chrono::milliseconds(1));
    }
  }
  compareCalls();
  // After a failure the rank stays, since the program may want to shrink the communicator.
  if (!health().failed()) withdraw(Presence::Left, Activity::Idle);
}

void Connection::withdraw(Presence how, Activity activity) {
  const std::lock_guard lock(withdrawing_);
  RankRecord& own = commons_.own();
  const Presence before = own.presence;
  if (isGone(before)) return;
  const bool wasWorking = before == Presence::Present && !health().failed();
  if (wasWorking && activity == Activity::Unknown) activity = askDriver();
  // The driver can also be slow to answer because other processes are starting or ending. So if no stream is seen
  // waiting, a rank that leaves in good order fails nobody: its peers fail only if they turn out to wait for it.
  if (activity == Activity::Unknown && how == Presence::Left && own.streamWaitsIn == 0) {
    own.leftUnannounced = wasWorking;
    activity = Activity::Idle;
  }
  own.capturedGraphs = executor_->memoryUse().heldByGraphs;
  if (wasWorking && activity == Activity::Idle && how == Presence::Left) own.finished = true;
  compareCalls();
  if (health().failed()) {
    onFailure();
  } else if (wasWorking && activity != Activity::Idle) {
    if (how != Presence::Left) {
      const std::lock_guard announcement(announcing_);
      announced_ = true;  // The program knows.
    }
    own.missed = how == Presence::Left;
    report({Status::RemoteError, text("rank {} {} with a call under way", commons_.rank(), nameOf(how))});
  }
  if (!health().failed()) executor_->flush();
  own.setPresence(how);
  if (courier_) courier_->announce();
}

RankSet Connection::goneRanks() const {
  RankSet gone;
  for (int rank = 0; rank < commons_.rankCount(); ++rank) {
    liveness_->check(rank);
    gone[rank] = isGone(commons_.ranks[rank].presence);
  }
  return gone;
}

}  // namespace tutti
