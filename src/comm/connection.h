// A rank's live tie to its peers: the shared memory, the executor, and the watch over both.
#pragma once

#include <optional>

#include "control/rendezvous.h"
#include "control/watch.h"
#include "link/executor.h"

namespace tutti {

class Connection {
 public:
  // Returns once every rank is ready for calls. If any rank fails, all do.
  Connection(const Invitation& invitation, const std::function<Place()>& locate);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  std::uint64_t name() const { return name_; }  // The same on every rank.
  const Layout& layout() const { return layout_; }
  const Commons& commons() const { return commons_; }
  Executor& executor() const { return *executor_; }

  // A failure here concerns this rank alone, and leaves the communicator as it was.
  void check(std::span<const Call> calls) const {
    commons_.health().check();
    if (layout_.onGpu()) executor_->check(calls);
  }

  void begin(std::span<Call> calls) {
    record().busy.store(true, std::memory_order_relaxed);
    for (const Call& call : calls) commons_.note(call.shape);
    executor_->begin(calls);
  }

  // A GPU rank stays busy, since its stream may still be at work.
  void end() const { record().busy.store(layout_.onGpu(), std::memory_order_release); }

  // Ends all work on the communicator, on every rank. Returns its first failure, which may not be this one.
  Error breakDown(const Error& error);
  // Waits for this rank's streams. Fails if the communicator has.
  void drain(const std::atomic<bool>& cancelled);
  // Tells the peers that no more calls will come. With work under way, that is a failure.
  void leave(Presence how, bool inCall);

 private:
  RankRecord& record() const { return commons_.record(commons_.rank()); }
  void inspect();
  void onFailure();
  bool provablyIdle();

  std::uint64_t name_;
  Commons commons_;
  Layout layout_;
  std::unique_ptr<Executor> executor_;
  std::atomic<bool> hasExecutor_ = false;
  std::atomic<bool> announced_ = false;
  std::atomic<bool> leaving_ = false;
  std::optional<Watched> watched_;
  std::jthread asker_;
};

}  // namespace tutti
