#include "comm/progress.h"

#include <algorithm>

namespace tutti {
namespace {

class Driver {
 public:
  Driver(std::span<Submission> submissions, std::optional<Error>& failure)
      : submissions_(submissions), pending_(submissions.size()), failure_(failure) {}

  void run() {
    for (Submission& submission : submissions_) {
      attempt(submission, [&] {
        // A lone small call is sent at once, and logged while its message is on its way.
        const Commons& commons = submission.connection->commons();
        submission.calls[0].number = commons.own().collectives + 1;
        submission.connection->executor().begin(submission.calls);
        commons.enter(submission.calls);
      });
    }
    advanceAll(Duration::zero());
    tookTime_ = true;
    while (pending_ > 0) runUntilOneEnds();
  }

 private:
  // A thread can sleep on only one rank's doorbell, and neither a stream nor a timeout rings it. Naps are short where
  // that matters.
  void runUntilOneEnds() {
    const Submission& first = *std::find_if(submissions_.begin(), submissions_.end(),
                                            [](const Submission& submission) { return !submission.done; });
    const Commons& commons = first.connection->commons();
    const bool bellSuffices = pending_ == 1 && !first.connection->onGpu();
    const Duration longestNap = bellSuffices ? Waiter::kLongestNap : std::chrono::milliseconds(2);
    Waiter waiter(commons.doorbells, commons.rank(), first.connection->layout().crowdingOf(commons.rank()));
    while (!first.done) {
      const Duration stalled = waiter.waited();
      if (advanceAll(stalled)) {
        waiter.reset();
      } else {
        waiter.pause(bellSuffices ? longestNap
                                  : std::min<Duration>(longestNap, stalled / 8 + std::chrono::microseconds(20)));
      }
    }
  }

  bool advanceAll(Duration stalled) {
    bool moved = false;
    for (Submission& submission : submissions_) {
      if (submission.done) continue;
      attempt(submission, [&] {
        const Progress progress = submission.connection->executor().advance(moved ? Duration::zero() : stalled);
        submission.connection->commons().notePoll(progress != Progress::Blocked);
        if (progress == Progress::Done) return finish(submission);
        submission.connection->health().check();
        moved |= progress == Progress::Moved;
      });
      moved |= submission.done;
    }
    return moved;
  }

  template <class Action>
  void attempt(Submission& submission, Action action) {
    try {
      action();
    } catch (...) {
      giveUp(submission);
    }
  }

  [[gnu::cold, gnu::noinline]] void giveUp(Submission& submission) {
    submission.connection->executor().abandon();
    // The peers are counting on this call, so they must hear that it failed.
    const Error error = submission.connection->failCall(currentError());
    if (!failure_) failure_ = error;
    const Commons& commons = submission.connection->commons();
    if (!submission.connection->onGpu()) spoilOutputs(submission.calls, commons.rank(), commons.rankCount());
    finish(submission);
  }

  void finish(Submission& submission) {
    if (tookTime_) submission.connection->commons().noteEnd(submission.calls);
    submission.connection->commons().exit();
    submission.done = true;
    --pending_;
  }

  std::span<Submission> submissions_;
  std::size_t pending_;
  bool tookTime_ = false;  // A call that ends at once is not worth a second look at the clock.
  std::optional<Error>& failure_;
};

}  // namespace

// Communicators that share a stream run one after another on it, so every rank must take them in the same order,
// whatever order its program named them in. Host calls need no order, and all progress together.
void drive(std::span<Submission> submissions) {
  const auto turnOf = [](const Submission& submission) {
    return submission.connection->onGpu() ? submission.connection->name() : 0;
  };
  std::optional<Error> failure;
  if (submissions.size() > 1) {
    std::sort(submissions.begin(), submissions.end(),
              [&](const Submission& left, const Submission& right) { return turnOf(left) < turnOf(right); });
  }
  while (!submissions.empty()) {
    std::size_t count = 1;
    while (count < submissions.size() && turnOf(submissions[count]) == turnOf(submissions[0])) ++count;
    Driver(submissions.first(count), failure).run();
    submissions = submissions.subspan(count);
  }
  if (failure) throw Error(*failure);
}

}  // namespace tutti
