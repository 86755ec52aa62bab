#include "comm/connection.h"

#include <future>

#include "base/log.h"
#include "control/disagreement.h"
#include "gpu/executor.h"
#include "host/executor.h"

namespace tutti {
namespace {

// Added to the time that ranks get to come, for what they do once they have.
constexpr Duration kDeviceStartUp = std::chrono::seconds(2);

constexpr std::uint64_t kCallsComparedOnLeaving = 64;

std::size_t executorBytes(const Layout& layout) {
  return layout.onGpu() ? gpu::sharedBytes(layout) : host::sharedBytes(layout);
}

}  // namespace

Connection::Connection(const Invitation& invitation, StallPolicy policy, const std::function<Place()>& locate)
    : commons_(meet(invitation, locate, executorBytes)) {
  try {
    join(invitation, policy);
  } catch (...) {
    watched_.reset();
    // Reporting may itself fail for lack of memory, and the peers must see this rank go even then.
    const auto abort = [](RankRecord* record) { record->presence = Presence::Aborted; };
    const std::unique_ptr<RankRecord, decltype(abort)> abortAfterwards(&commons_.own(), abort);
    const Error error = currentError();
    const bool namesRank = error.status() == Status::RemoteError;
    commons_.report(namesRank ? error : Error(error.status(), text("rank {}: {}", invitation.rank, error.what())));
    throw health().failure();
  }
}

void Connection::join(const Invitation& invitation, StallPolicy policy) {
  layout_.emplace(std::vector(commons_.places.begin(), commons_.places.end()));
  liveness_.emplace(commons_);
  if (layout_->ranks() > 1) {
    const auto inspect = [this] { return hasExecutor_ ? executor_->inspect() : StreamPosition{}; };
    watched_.emplace(commons_, *liveness_, policy, WatchHooks{inspect, [this] { onFailure(); }});
  }
  const Interruption interruption = [&, deadline = invitation.deadlineFromNow(kDeviceStartUp)] {
    health().check();
    invitation.checkNotCancelled();
    if (Clock::now() < deadline) return;
    std::vector<int> late;
    for (int rank = 0; rank < commons_.rankCount(); ++rank) {
      if (commons_.ranks[rank].exchanges < commons_.own().exchanges) late.push_back(rank);
    }
    if (!late.empty()) throw invitation.absenceOf(late);
  };
  const Membership member{invitation.rank, *layout_, health(), commons_.doorbells, commons_.executorMemory()};
  const Barrier barrier = [&] { commons_.exchange(0, interruption); };
  executor_ = layout_->onGpu() ? gpu::makeExecutor(member, barrier) : host::makeExecutor(member);
  hasExecutor_ = true;
  if (executor_->memoryUse().stagesThroughHost) commons_.preamble->stagesThroughHost = true;
  commons_.form(interruption);
  formed_ = true;
}

Connection::~Connection() {
  if (!isGone(commons_.own().presence)) commons_.own().presence = Presence::Left;
  if (health().failed()) executor_->finishFailing(true);
}

void Connection::onFailure() {
  if (!formed_) return;  // The call that makes the communicator returns the error.
  {
    // The message comes first: once a stream moves on, the program may end.
    const std::lock_guard lock(announcing_);
    if (!announced_ && commons_.own().presence == Presence::Present) {
      log::alert(text("rank {} of {}: {}", commons_.rank(), commons_.rankCount(), health().failure().what()));
    }
    announced_ = true;
  }
  executor_->release();
}

Error Connection::breakDown(const Error& error) {
  commons_.report(error);
  onFailure();
  return health().failure();
}

Error Connection::failCall(const Error& error) {
  if (error.status() == Status::InvalidUsage) return breakDown(traceBack(commons_, error));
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
bool Connection::provablyIdle() {
  if (!layout_->onGpu()) return true;
  std::packaged_task<bool()> question([this] { return executor_->idle(); });
  std::future<bool> answer = question.get_future();
  asker_ = std::jthread(std::move(question));
  if (answer.wait_for(std::chrono::milliseconds(300)) != std::future_status::ready) return false;
  asker_.join();
  try {
    return answer.get();
  } catch (const Error&) {
    return false;
  }
}

void Connection::withdraw(Presence how, bool inCall) {
  const std::lock_guard lock(withdrawing_);
  const Presence before = commons_.own().presence;
  if (isGone(before)) return;
  // The program may end before the control thread looks again.
  if (const std::optional<Error> found = findRecentDisagreement(commons_, kCallsComparedOnLeaving))
    commons_.report(*found);
  if (health().failed()) {
    onFailure();
  } else if (before == Presence::Present && (inCall || !provablyIdle())) {
    if (how != Presence::Left) {
      const std::lock_guard announcement(announcing_);
      announced_ = true;  // The program knows.
    }
    commons_.own().missed = how == Presence::Left;
    breakDown({Status::RemoteError, text("rank {} {} with a call under way", commons_.rank(), nameOf(how))});
  }
  commons_.own().presence = how;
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
