// Meetings of so many hosts that later ones report through earlier ones. Each process is a host, and all use loopback.
#include <sys/mman.h>

#include <cstdio>
#include <numeric>

#include "harness/hosts.h"

namespace faults {
namespace {

constexpr int kDirect = 16;  // The hosts that report to the id's maker.
constexpr int kHosts = kDirect + 4;
constexpr int kVolunteer = 0;
constexpr int kReferred = kDirect + 1;
constexpr int kWitness = kHosts - 2;
constexpr int kLast = kHosts - 1;

Job jobOfHosts(int hosts) {
  Job job(hosts);
  job.set("NCCL_SOCKET_IFNAME", "lo");
  giveEachAPretendHost(job);
  return job;
}

// The ranks come in order, so that the first is the volunteer for those after the direct ones.
struct Meeting {
  explicit Meeting(int hosts = kHosts) : job(jobOfHosts(hosts)) {}

  void bringDirectHosts() const {
    job[kVolunteer].start([id = id, ranks = job.size(), blocking = !volunteerMayAbort](Rank& rank) {
      if (blocking) return rank.join(id, ranks, kVolunteer);
      rank.startJoining(id, ranks, kVolunteer);
      return Outcome{};
    });
    CHECK_SOON(!listeningPorts(job[kVolunteer]).empty());
    sleepFor(kMoment);
    bring(kVolunteer + 1, kDirect);
  }

  // A host listens from just before it enrols.
  void bring(int first, int end) const {
    for (int rank = first; rank < end; ++rank) job.startJoining(rank, id);
    for (int rank = first; rank < end; ++rank) CHECK_SOON(!listeningPorts(job[rank]).empty());
    sleepFor(kMoment);
  }

  void bringUpTo(int end) const {
    bringDirectHosts();
    const int64_t sockets = socketsOf(job[kVolunteer]);
    bring(kDirect, end);
    CHECK_SOON(socketsOf(job[kVolunteer]) > sockets);
    sleepFor(kTimeToStart);
  }

  void bringAllButTheLast() const { bringUpTo(job.size() - 1); }

  Job maker{1};
  ncclUniqueId id = maker.newId();
  Job job;
  bool volunteerMayAbort = false;
};

FAULT_TEST(Network, OfManyHostsLeavesTheIdsMakerFewLines) {
  const Meeting meeting(3 * kDirect);
  const Job& job = meeting.job;
  const int64_t listeners = socketsOf(meeting.maker[0]);
  meeting.bringAllButTheLast();
  CHECK_AT_MOST(socketsOf(meeting.maker[0]) - listeners, 2 * kDirect);
  job.startJoining(job.size() - 1, meeting.id);
  CHECK_ALL(job.finish(), ncclSuccess);
  job.checkWorks();
  CHECK_EQUAL(listeningPorts(job[kVolunteer]).size(), 1U);
  job.run([](Rank& rank) { rank.destroy(); });
  CHECK(listeningPorts(job[kVolunteer]).empty());
  CHECK_SOON(listeningPorts(meeting.maker[0]).empty());
}

FAULT_TEST(Network, OfManyHostsNamesOneThatDiesAsTheyMeet) {
  for (const int victim : {kVolunteer, kReferred}) {
    const Meeting meeting;
    meeting.bringAllButTheLast();
    meeting.job[victim].kill();
    CHECK_ALL(meeting.job.without(kLast).without(victim).finish(), ncclRemoteError, rankName(victim) + " left");
  }
}

FAULT_TEST(Network, OfManyHostsNamesARankThatIsTakenTwice) {
  const Meeting meeting;
  meeting.bringAllButTheLast();
  meeting.job[kLast].start([id = meeting.id](Rank& rank) { return rank.join(id, kHosts, 1); });
  CHECK_ALL(meeting.job.finish(), ncclInvalidUsage, "two callers both claim to be rank 1");
}

FAULT_TEST(Network, OfManyHostsBlamesOnlyTheOneThatStoppedAfterItCame) {
  const Meeting meeting;
  const Job& job = meeting.job;
  meeting.bringAllButTheLast();
  job[kReferred].stop();
  job.only({kLast}).set("TUTTI_INIT_TIMEOUT", "3");
  job.startJoining(kLast, meeting.id);
  CHECK_ALL(job.without(kReferred).finish(), ncclRemoteError, rankName(kReferred) + " did not come");
  job[kReferred].resume();
  CHECK_ALL({job[kReferred].finish()}, ncclRemoteError);
}

// Gives the witness's stall report, and then lets the meeting end.
std::string reportAndResume(const Meeting& meeting, const Process& stopped) {
  const Job& job = meeting.job;
  CHECK_SOON(contains(job[kWitness].errors(), " in Init"));
  stopped.resume();
  job.startJoining(kLast, meeting.id);
  CHECK_ALL(job.finish(), ncclSuccess);
  job.checkWorks();
  return job[kWitness].errors();
}

FAULT_TEST(Network, OfManyHostsPassesOverAStoppedVolunteerAndNamesIt) {
  const Meeting meeting;
  const Job& job = meeting.job;
  meeting.bringUpTo(kWitness);
  job[kVolunteer].stop();
  job.only({kWitness}).set("TUTTI_STALL_REPORT", "3");
  job.startJoining(kWitness, meeting.id);
  CHECK_CONTAINS(reportAndResume(meeting, job[kVolunteer]),
                 "for rank 19 in Init; some may be held up behind a convener that has fallen silent: rank 0");
}

FAULT_TEST(Network, OfManyHostsNamesAStoppedMakerAndNotTheVolunteer) {
  const Meeting meeting;
  meeting.bringUpTo(kWitness);
  meeting.job.only({kWitness}).set("TUTTI_STALL_REPORT", "3");
  const int64_t sockets = socketsOf(meeting.job[kVolunteer]);
  meeting.bring(kWitness, kLast);
  CHECK_SOON(socketsOf(meeting.job[kVolunteer]) > sockets);
  meeting.maker[0].stop();
  CHECK_CONTAINS(reportAndResume(meeting, meeting.maker[0]), "; the process that made the unique id does not say");
}

FAULT_TEST(Network, OfManyHostsHearsAFailurePastAStoppedVolunteer) {
  const Meeting meeting;
  const Job& job = meeting.job;
  meeting.bringDirectHosts();
  job[kVolunteer].stop();
  job[kDirect].run([](Rank& rank) {
    const int file = memfd_create("a machine with no CPU", 0);
    CHECK(dprintf(file, "<system version='1'/>") > 0);
    rank.set("NCCL_TOPO_FILE", ("/proc/self/fd/" + std::to_string(file)).c_str());
  });
  job.startJoining(kDirect, meeting.id);
  for (const Outcome& outcome : job.only({kDirect, 1}).finish()) CHECK_CONTAINS(outcome.text(), "has no <cpu>");
  job.killAll();
}

FAULT_TEST(Network, OfManyHostsLetsAVolunteerAbortThoughTheMakerIsStopped) {
  Meeting meeting;
  const Job& job = meeting.job;
  meeting.volunteerMayAbort = true;
  meeting.bringAllButTheLast();
  job[kVolunteer].finish();
  job[1].stop();  // So that the roll is called, but the meeting does not end.
  job.startJoining(kLast, meeting.id);
  sleepFor(kTimeToStart);
  meeting.maker[0].stop();
  job[kVolunteer].run([](Rank& rank) { rank.abort(); });
  CHECK_ALL({job[kReferred].finish()}, ncclRemoteError, "rank 0 aborted");
  job.killAll();
  meeting.maker.killAll();
}

FAULT_TEST(Network, OfManyHostsSplitsAndGrows) {
  const Job hosts = jobOfHosts(2 * kHosts);
  std::vector<int> ranks(kHosts);
  std::iota(ranks.begin(), ranks.end(), 0);
  Job job = hosts.only(ranks);
  job.join();
  std::iota(ranks.begin(), ranks.end(), kHosts);
  job.grow(hosts.only(ranks));
  CHECK_ALL(job.run(kSplitWhole), ncclSuccess);
  job.checkWorks();
}

FAULT_TEST(Network, OfManyHostsLeavesRankZeroItsPort) {
  const Job job = jobOfHosts(kHosts);
  const int port = Probe::listen().port();
  job.set("TUTTI_SECRET", "only for this test");
  for (int rank = 0; rank < kHosts; ++rank) {
    setIn(job[rank], "NCCL_COMM_ID", "127.0.0.1:" + std::to_string(port));
    setIn(job[rank], "TUTTI_PORT_RANGE", std::to_string(port) + "-65535");
  }
  const ncclUniqueId id = job.newId();
  for (int rank = 1; rank < kHosts; ++rank) job.startJoining(rank, id);
  sleepFor(kTimeToStart);
  job.startJoining(0, id);
  CHECK_ALL(job.finish(), ncclSuccess);
  job.checkWorks();
}

}  // namespace
}  // namespace faults
