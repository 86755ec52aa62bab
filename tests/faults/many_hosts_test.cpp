// Meetings of so many hosts that later ones report through earlier ones. Each process is a host, and all use loopback.
#include "hosts.h"

namespace faults {
namespace {

constexpr int kDirect = 16;  // The hosts that report to the id's maker.
constexpr int kHosts = kDirect + 4;
constexpr int kVolunteer = 0;
constexpr int kReferred = kDirect + 1;
constexpr int kLast = kHosts - 1;

Job jobOfHosts(int hosts) {
  Job job(hosts);
  job.set("NCCL_SOCKET_IFNAME", "lo");
  for (int rank = 0; rank < hosts; ++rank) setIn(job[rank], "NCCL_HOSTID", std::to_string(rank));
  return job;
}

// The ranks come in order, so that the first is the volunteer for those after the direct ones.
struct Meeting {
  explicit Meeting(int hosts = kHosts) : job(jobOfHosts(hosts)) {}

  void bringDirectHosts() const {
    job.startJoining(kVolunteer, id);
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

  void bringAllButTheLast() const {
    bringDirectHosts();
    bring(kDirect, job.size() - 1);
    sleepFor(kTimeToMeet);
  }

  Job maker{1};
  ncclUniqueId id = maker.newId();
  Job job;
};

FAULT_TEST(Network, OfManyHostsLeavesTheIdsMakerFewLines) {
  skipUnless(!kSanitized, "a sanitizer makes so many processes too slow");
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

FAULT_TEST(Network, OfManyHostsPassesOverAStoppedVolunteer) {
  const Meeting meeting;
  const Job& job = meeting.job;
  meeting.bringDirectHosts();
  job[kVolunteer].stop();
  job.only({kReferred}).set("TUTTI_STALL_REPORT", "2.5");
  meeting.bring(kDirect, kLast);
  CHECK_SOON(contains(job[kReferred].errors(), " s for " + rankName(kLast) + " in Init\n"));
  job[kVolunteer].resume();
  job.startJoining(kLast, meeting.id);
  CHECK_ALL(job.finish(), ncclSuccess);
  job.checkWorks();
}

FAULT_TEST(Network, OfManyHostsBlamesOnlyTheOneThatStoppedAfterItCame) {
  const Meeting meeting;
  const Job& job = meeting.job;
  meeting.bringAllButTheLast();
  job[kReferred].stop();
  job.only({kLast}).set("TUTTI_INIT_TIMEOUT", kSanitized ? "6" : "2");
  job.startJoining(kLast, meeting.id);
  CHECK_ALL(job.without(kReferred).finish(), ncclRemoteError, rankName(kReferred) + " did not come");
  job[kReferred].resume();
  CHECK_ALL({job[kReferred].finish()}, ncclRemoteError);
}

FAULT_TEST(Network, OfManyHostsBlamesAStoppedVolunteerAndNotTheHostsBehindIt) {
  const Meeting meeting;
  const Job& job = meeting.job;
  meeting.bringAllButTheLast();
  job[kVolunteer].stop();
  job.only({kLast}).set("TUTTI_STALL_REPORT", "2.5");
  job.startJoining(kLast, meeting.id);
  CHECK_SOON(contains(job[kLast].errors(), " s for " + rankName(kVolunteer) + " in Init\n"));
  job[kVolunteer].resume();
  CHECK_ALL(job.finish(), ncclSuccess);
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
  sleepFor(kTimeToMeet);
  job.startJoining(0, id);
  CHECK_ALL(job.finish(), ncclSuccess);
  job.checkWorks();
}

}  // namespace
}  // namespace faults
