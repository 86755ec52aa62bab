// Links that fail for a while and heal. With thorough(), the timeout is the default one.
#include <netinet/in.h>
#include <netinet/tcp.h>

#include <cstdio>
#include <functional>

#include "harness/hosts.h"

namespace faults {
namespace {

constexpr size_t kWindowFillingCount = 1 << 22;
constexpr size_t kPutBytes = 4096;

void* putMemory = nullptr;
ncclWindow_t putWindow = nullptr;

Outcome transferFromRankOne(Rank& rank, size_t count) {
  rank.prepare(count);
  const Outcome outcome =
      rank.finish(rank.index == 1 ? ncclSend(rank.send, count, ncclInt32, 0, rank.comm, rank.stream)
                                  : ncclRecv(rank.recv, count, ncclInt32, 1, rank.comm, rank.stream));
  CHECK(outcome.failed() || rank.index == 1 || rank.holdsPattern(rank.recv, count, 2));
  return outcome;
}

Outcome putFromRankOne(Rank& rank, char value) {
  auto* bytes = static_cast<char*>(putMemory);
  if (rank.index == 1) {
    std::memset(bytes, value, kPutBytes);
    return rank.finish(ncclPutSignal(bytes, kPutBytes, ncclInt8, 0, putWindow, 0, 0, 0, 0, rank.comm, rank.stream));
  }
  ncclWaitSignalDesc_t wanted{.opCnt = 1, .peer = 1, .sigIdx = 0, .ctx = 0};
  const Outcome outcome = rank.finish(ncclWaitSignal(1, &wanted, rank.comm, rank.stream));
  CHECK(outcome.failed() || (bytes[0] == value && bytes[kPutBytes - 1] == value));
  return outcome;
}

constexpr auto kSmallTransfer = [](Rank& rank) { return transferFromRankOne(rank, 100); };
constexpr auto kLargeTransfer = [](Rank& rank) { return transferFromRankOne(rank, kWindowFillingCount); };
constexpr auto kSendAndLeave = [](Rank& rank) {
  MUST(transferFromRankOne(rank, 100).result);
  rank.destroy();
};

// One outage serves many jobs, each with a rank on either host and in another state.
void checkOutageCostsNothing(const std::function<void(Cluster&)>& cut, const std::function<void(Cluster&)>& heal) {
  constexpr int kJobs = 10;
  const double length = thorough() ? 57 : 6.6;
  Cluster cluster(2, kJobs);
  cluster.mountOwnSys();
  if (!thorough()) cluster.job.set("TUTTI_LINK_TIMEOUT", "8");
  cluster.job.set("TUTTI_INIT_TIMEOUT", "200");
  cluster.job.set("TUTTI_TIMEOUT", "0");
  int made = 0;
  const auto pair = [&] {
    ++made;
    return cluster.job.only({made - 1, kJobs + made - 1});
  };
  const Job idle = pair(), busy = pair(), late = pair(), connecting = pair(), leaving = pair(), putting = pair();
  const Job ucx = pair(), leavingUcx = pair(), starting = pair(), joining = pair();
  for (const Job& job : {ucx, leavingUcx}) {
    job.set("NCCL_NET", "UCX");
    job.set("UCX_TLS", "tcp");
  }
  for (const Job& job : {idle, busy, late, connecting, leaving, putting, ucx, leavingUcx}) job.join();
  for (const Job& job : {idle, busy, ucx}) job.checkWorks();
  for (const Job& job : {leaving, leavingUcx}) CHECK_ALL(job.run(kSmallTransfer), ncclSuccess);
  putting.run([](Rank& rank) {
    MUST(ncclMemAlloc(&putMemory, kPutBytes));
    MUST(ncclCommWindowRegister(rank.comm, putMemory, kPutBytes, &putWindow, 0));
    MUST(putFromRankOne(rank, 1).result);
  });
  late[1].start(kLargeTransfer);
  const ncclUniqueId startingId = starting.newId();
  const ncclUniqueId joiningId = joining.newId();
  joining.startJoining(1, joiningId);
  CHECK(!late[1].repliesWithin(kTimeToStart));

  const double start = now();
  cut(cluster);
  busy.start([](Rank& rank) { return rank.sum(100000); });
  connecting.start(kSum);
  for (const Job& job : {leaving, leavingUcx}) {
    job[0].start(kSmallTransfer);
    job[1].start(kSendAndLeave);
  }
  putting.start([](Rank& rank) { return putFromRankOne(rank, 2); });
  for (const int rank : {0, 1}) starting.startJoining(rank, startingId);
  joining.startJoining(0, joiningId);
  sleepFor(start + length - now());
  CHECK(!busy[0].repliesWithin(0) && !connecting[0].repliesWithin(0) && !starting[1].repliesWithin(0));
  heal(cluster);
  const double healed = now();

  late[0].start(kLargeTransfer);
  ucx.start(kSum);
  for (const Job& job : {busy, late, connecting, leaving, putting, ucx, leavingUcx, starting, joining}) {
    for (const int rank : {0, 1}) CHECK(job[rank].repliesWithin(length + kHangSeconds));
    const Outcomes outcomes = job.finish();
    CHECK_ALL(outcomes, ncclSuccess);
    if (thorough()) std::printf("Done %.1f s after the link healed\n", latest(outcomes) - healed);
  }
  for (const Job& job : {idle, busy, late, connecting, putting, ucx, starting, joining}) job.checkWorks();
  for (const Job& job : {leaving, leavingUcx}) CHECK_ALL({job[0].run(kState)}, ncclSuccess);
  for (const Job& job : {idle, busy}) {
    CHECK_EQUAL(occurrences(job[0].errors(), "rank 0 has had no answer from rank 1 on "), 1);
    CHECK_CONTAINS(job[1].errors(), thorough() ? "for 15 s; the link is given up after 60 s" : "for 4 s");
  }
}

FAULT_TEST(Network, ThatDropsAllPacketsForAWhileCostsNothing) {
  checkOutageCostsNothing([](Cluster& cluster) { cluster.cutOff(1); }, [](Cluster& cluster) { cluster.reconnect(1); });
}

// One host then has no route, and the other gets no answer to ARP.
FAULT_TEST(Network, WhoseInterfaceIsDownForAWhileCostsNothing) {
  checkOutageCostsNothing(
      [](Cluster& cluster) {
        runIn(cluster.job[cluster.job.size() / 2], "ip link set eth0 down");
        runIn(cluster.job[0], "ip neighbour flush all");
      },
      [](Cluster& cluster) { runIn(cluster.job[cluster.job.size() / 2], "ip link set eth0 up"); });
}

// A short outage cannot show this of UCX's connections, whose own limit would be 28 s.
FAULT_TEST(Network, HasNoConnectionWhoseKeepaliveEndsBeforeTheTimeout) {
  Cluster cluster(2, 1);
  const Job& job = cluster.job;
  cluster.mountOwnSys();
  job.set("NCCL_NET", "UCX");
  job.set("UCX_TLS", "tcp");
  job.join();
  job.checkWorks();
  job.run([](Rank&) {
    int checked = 0;
    for (const std::string& name : namesIn("/proc/self/fd")) {
      const auto option = [&](int level, int which) {
        int value = 0;
        socklen_t size = sizeof value;
        getsockopt(std::stoi(name), level, which, &value, &size);
        return value;
      };
      if (option(SOL_SOCKET, SO_KEEPALIVE) == 0) continue;
      CHECK((option(IPPROTO_TCP, TCP_KEEPCNT) - 1) * option(IPPROTO_TCP, TCP_KEEPINTVL) >= 60);
      ++checked;
    }
    CHECK(checked > 4);  // Tutti's own are the listener, two control connections and one beside UCX's.
  });
}

FAULT_TEST(Network, ThatNeverHealsHoldsUpNeitherDestroyNorInitForEver) {
  Cluster cluster(2, 2);
  cluster.job.set("TUTTI_LINK_TIMEOUT", "2");
  const Job leaving = cluster.job.only({0, 2});
  const Job starting = cluster.job.only({1, 3});
  leaving.join();
  const ncclUniqueId id = starting.newId();
  const double cut = now();
  cluster.cutOff(1);
  leaving[1].start([](Rank& rank) { rank.destroy(); });
  starting.startJoining(1, id);
  const Outcomes outcomes = {leaving[0].run(kAwaitError), starting[1].finish()};
  CHECK_ALL({outcomes[0]}, ncclRemoteError, "rank 1", "unreachable");
  CHECK_ALL({outcomes[1]}, ncclRemoteError, "cannot reach the process that made the unique id");
  for (const Outcome& outcome : outcomes) CHECK(outcome.at - cut >= 2);
  leaving[1].finish();
}

}  // namespace
}  // namespace faults
