// The verdicts on a silent link, against a model of TCP's retransmissions.
#include "net/link_timeout.h"

#include <gtest/gtest.h>

namespace tutti::net {
namespace {

using namespace std::chrono_literals;
using Verdict = SilenceTimer::Verdict;

constexpr LinkTimeout kDefault{60s};

struct Fate {
  std::vector<Duration> reports;
  std::optional<Duration> givenUp;
};

// The outage begins at time 0, long after the last acknowledgement. The first packet is lost then, and the pause
// between packets doubles from `pause` up to `longestPause`.
Fate fateOf(Duration outage, Duration pause, Duration longestPause, Duration checkInterval) {
  const Clock::time_point zero = Clock::time_point() + 1h;
  SilenceTimer timer;
  Fate fate;
  Clock::time_point lastAck = zero - 120s;
  int unacked = 1;
  for (Duration now{}, nextPacket = pause; now < 10min && !fate.givenUp; now += checkInterval) {
    for (; nextPacket <= now; nextPacket += pause = std::min(2 * pause, longestPause)) {
      unacked = nextPacket < outage ? unacked + 1 : 0;
      if (unacked == 0) lastAck = zero + nextPacket;
    }
    const Verdict verdict = timer.observe(zero + now, lastAck, unacked, kDefault);
    if (verdict == Verdict::Report) fate.reports.push_back(now);
    if (verdict == Verdict::GiveUp) fate.givenUp = now;
  }
  return fate;
}

TEST(LinkTimeout, OutlastsEveryShorterOutageWhateverTheBackoff) {
  for (const Duration longestPause : {5s, 10s, 120s}) {
    for (const Duration pause : {Duration(200ms), Duration(3s), longestPause}) {
      for (Duration outage = 1ms; outage < 60s; outage += 1999ms) {
        for (const Duration checkInterval : {50ms, 1000ms}) {
          const Fate fate = fateOf(outage, pause, longestPause, checkInterval);
          ASSERT_FALSE(fate.givenUp) << Seconds(outage).count();
          ASSERT_LE(fate.reports.size(), 1U);
        }
      }
    }
  }
}

TEST(LinkTimeout, SaysNothingOfOneLostProbe) { EXPECT_TRUE(fateOf(1ms, 120s, 120s, 1s).reports.empty()); }

TEST(LinkTimeout, ReportsALostLinkOnceAndGivesItUpAtTheFirstTryAfterTheTimeout) {
  for (const Duration longestPause : {kDefault.keepaliveInterval(), kDefault.longestBackoff(), 120s}) {
    const Fate fate = fateOf(1h, 200ms, longestPause, 1s);
    EXPECT_EQ(fate.reports, std::vector<Duration>{15s});
    EXPECT_GT(fate.givenUp, 60s);
    EXPECT_LE(fate.givenUp, std::min<Duration>(62s + longestPause, kDefault.longestRecovery()));
  }
}

}  // namespace
}  // namespace tutti::net
