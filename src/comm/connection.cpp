#include "comm/connection.h"

#include <future>

#include "base/log.h"
#include "gpu/executor.h"
#include "host/executor.h"

namespace tutti {
namespace {

std::size_t executorBytes(const Layout& layout) {
  return layout.onGpu() ? gpu::sharedBytes(layout) : host::sharedBytes(layout);
}

}  // namespace

Connection::Connection(const Invitation& invitation, const std::function<Place()>& locate)
    : name_(invitation.id.name),
      commons_(meet(invitation, locate, executorBytes)),
      layout_({commons_.places().begin(), commons_.places().end()}) {
  try {
    if (layout_.ranks() > 1) watched_.emplace(commons_, [this] { inspect(); });
    const Membership member{invitation.rank, layout_, commons_.health(), commons_.doorbells(),
                            commons_.executorMemory()};
    const Barrier barrier = [&] { commons_.exchange(0, invitation.cancelled); };
    executor_ = layout_.onGpu() ? gpu::makeExecutor(member, barrier) : host::makeExecutor(member);
    hasExecutor_ = true;
    barrier();
  } catch (...) {
    const Error error = currentError();
    announced_ = true;
    commons_.report({error.status(), text("rank {}: {}", invitation.rank, error.what())});
    throw commons_.health().failure();
  }
}

Connection::~Connection() {
  Presence present = Presence::Present;
  record().presence.compare_exchange_strong(present, Presence::Left);
}

void Connection::inspect() {
  try {
    if (hasExecutor_) executor_->inspect();
  } catch (...) {
    commons_.report(currentError());
  }
  if (commons_.health().failed()) onFailure();
}

void Connection::onFailure() {
  // The message comes first: once a stream moves on, the program may end.
  if (!announced_.exchange(true)) {
    log::alert(text("rank {} of {}: {}", commons_.rank(), commons_.ranks(), commons_.health().failure().what()));
  }
  if (hasExecutor_) executor_->release();
}

Error Connection::breakDown(const Error& error) {
  commons_.report(error);
  onFailure();
  return commons_.health().failure();
}

void Connection::drain(const std::atomic<bool>& cancelled) {
  Waiter waiter(commons_.doorbells()[commons_.rank()], true);
  while (!cancelled && !executor_->idle()) {
    commons_.health().check();
    waiter.pause(std::chrono::milliseconds(1));
  }
}

// The driver may be locked by a thread that waits for our stuck stream, so the question is put from another thread.
// That one gets its answer once the stream has been released.
bool Connection::provablyIdle() {
  if (!layout_.onGpu()) return true;
  std::packaged_task<bool()> question([this] { return executor_->idle(); });
  std::future<bool> answer = question.get_future();
  asker_ = std::jthread(std::move(question));
  try {
    return answer.wait_for(std::chrono::milliseconds(300)) == std::future_status::ready && answer.get();
  } catch (const Error&) {
    return false;
  }
}

void Connection::leave(Presence how, bool inCall) {
  if (leaving_.exchange(true)) return;
  if (inCall || !provablyIdle()) {
    if (how == Presence::Aborted && !commons_.health().failed()) announced_ = true;  // The program knows.
    const char* deed = how == Presence::Aborted ? "aborted" : "left";
    breakDown({Status::RemoteError, text("rank {} {} with a call under way", commons_.rank(), deed)});
  } else {
    record().busy = false;
  }
  record().presence = how;
}

}  // namespace tutti
