// When a waiting rank yields and when it sleeps. The policy is given made-up times, so nothing here is timed.
#include "base/waiting.h"

#include <gtest/gtest.h>

#include <array>
#include <thread>

#include "base/yield_policy.h"

namespace tutti {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSlice = 3ms;

// Ranks 0 and 1 share core 0, and rank 2 has core 1. All have just come back from a wait.
class Yields : public testing::Test {
 protected:
  Yields() {
    for (int rank = 0; rank < 3; ++rank) comeBack(rank);
  }

  YieldPolicy policyOf(int rank) { return {bells_.at(rank).yieldRecord(), bells_}; }
  YieldPolicy::Moment moment(int rank) const { return {now_, rank / 2}; }
  void leave(int rank) { policyOf(rank).noteLeaving(moment(rank)); }
  void comeBack(int rank) { policyOf(rank).noteReturn(moment(rank)); }
  void pass(Duration time) { now_ += time; }

  template <class Meanwhile>
  void yieldWhile(Meanwhile meanwhile) {
    const Clock::time_point previousWait = policyOf(0).lastOnCore();
    const YieldPolicy::Moment start = moment(0);
    leave(0);
    meanwhile();
    comeBack(0);
    policyOf(0).judgeYield(start, moment(0), previousWait);
  }

  // Rank 1 runs for a moment and yields too, and then `otherWork` has the core.
  void yieldFor(Duration otherWork) {
    yieldWhile([&] {
      comeBack(1);
      pass(2us);
      leave(1);
      pass(otherWork);
    });
  }

  // Lets the time pass until rank 0 may yield again.
  Duration backoff() {
    const Clock::time_point start = now_;
    while (!mayYield(0)) pass(1ms);
    return now_ - start;
  }

  bool mayYield(int rank) { return policyOf(rank).mayYield(now_); }

 private:
  std::array<Doorbell, 3> bells_{};
  Clock::time_point now_{1h};
};

TEST_F(Yields, StopForLongerEachTimeThatOtherWorkTakesTheCore) {
  for (const Duration expected : {0ms, 4ms, 32ms, 256ms, 256ms}) {
    yieldFor(0us);
    yieldFor(kSlice);
    EXPECT_EQ(backoff(), expected);
  }
}

TEST_F(Yields, StopForAllRanksOnThatCoreAndNoOthers) {
  yieldFor(kSlice);
  yieldFor(kSlice);
  EXPECT_FALSE(mayYield(1));
  EXPECT_TRUE(mayYield(2));
}

TEST_F(Yields, GoOnWhileSlowOnesAreRareEvenAfterABusySpell) {
  for (int slice = 0; slice < 5; ++slice) yieldFor(kSlice);
  EXPECT_EQ(backoff(), YieldPolicy::kLongestBackoff);
  for (int slice = 0; slice < 5; ++slice) {
    for (int quick = 0; quick < YieldPolicy::kYieldsWorthASlice; ++quick) yieldFor(0us);
    yieldFor(kSlice);
    EXPECT_TRUE(mayYield(0));
  }
}

TEST_F(Yields, GoOnWhenAPeerWorksUntilItWaits) {
  for (int round = 0; round < 10; ++round) {
    yieldWhile([&] {
      comeBack(1);
      pass(kSlice);
      leave(1);
    });
    EXPECT_TRUE(mayYield(0));
  }
}

TEST_F(Yields, GoOnWhenAPeerIsPreemptedInALongComputation) {
  const Clock::time_point previousWait = policyOf(0).lastOnCore();
  pass(1s);
  for (int round = 0; round < 10; ++round) {
    const YieldPolicy::Moment start = moment(0);
    pass(kSlice);
    policyOf(0).judgeYield(start, moment(0), previousWait);
    EXPECT_TRUE(mayYield(0));
  }
}

TEST_F(Yields, StopThoughAPeerThatTakesNoPartSeemsToHaveTheCore) {
  pass(2 * YieldPolicy::kLongestAbsence);
  comeBack(0);
  for (int slice = 0; slice < 2; ++slice) yieldWhile([&] { pass(kSlice); });
  EXPECT_FALSE(mayYield(0));
}

TEST(Waiter, ThatMayNotYieldArmsItsBellAndLetsTheCallerPollBeforeItSleeps) {
  std::array<Doorbell, 1> bells{};
  bells[0].yieldRecord().noYieldsUntil = Clock::time_point::max();
  for (const Crowding crowding : {Crowding::SharedCores, Crowding::OverQuota}) {
    Waiter waiter(bells, 0, crowding);
    EXPECT_EQ(waiter.waited(), Duration::zero());
    waiter.pause();
    EXPECT_TRUE(bells[0].isArmed());
    EXPECT_GT(waiter.waited(), Duration::zero());  // The cluster engine watches its sockets only then.
    waiter.pause();
    EXPECT_EQ(bells[0].yieldRecord().changedAt.load(), Clock::time_point()) << "it has left the core";
    bells[0].notify();
    EXPECT_FALSE(bells[0].isArmed());
  }
}

TEST(Waiter, OverAQuotaStopsYieldingLongBeforeOneThatOnlySharesCores) {
  for (const Crowding crowding : {Crowding::SharedCores, Crowding::OverQuota}) {
    std::array<Doorbell, 1> bells{};
    Waiter waiter(bells, 0, crowding);
    waiter.pause();
    std::this_thread::sleep_for(100us);  // A slow poll.
    waiter.pause();
    EXPECT_EQ(bells[0].isArmed(), crowding == Crowding::OverQuota);
  }
}

}  // namespace
}  // namespace tutti
