// Making communicators with the wrong ranks, among strangers, or short of resources.
#include <sched.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <list>
#include <utility>

#include "hosts.h"

namespace faults {
namespace {

constexpr auto kAbort = [](Rank& rank) { rank.abort(); };

struct Claim {
  int rank;
  int ranks;
};

void checkInitFails(const std::vector<Claim>& claims, ncclResult_t expected, const std::vector<std::string>& parts) {
  const Job job(4);
  job.set("TUTTI_INIT_TIMEOUT", expected == ncclRemoteError ? "1" : "10");
  const ncclUniqueId id = job.newId();
  const double start = now();
  Outcomes outcomes;
  for (size_t i = 0; i < claims.size(); ++i) {
    job[i].start([id, claim = claims[i]](Rank& rank) { return rank.join(id, claim.ranks, claim.rank); });
  }
  for (size_t i = 0; i < claims.size(); ++i) outcomes.push_back(job[i].finish());
  checkAll(outcomes, expected, parts, FAULTS_HERE "the init");
  CHECK_PROMPT(latest(outcomes) - start, 4);
  job.set("TUTTI_INIT_TIMEOUT", "10");
  job.join();
  job.checkWorks();
}

FAULT_TEST(Init, NamesTheRankThatNeverCame) { checkInitFails({{0, 4}, {1, 4}, {3, 4}}, ncclRemoteError, {"rank 2"}); }

FAULT_TEST(Init, ReportsWhoIsLateAndGoesOnWaiting) {
  const Job job(4);
  job.set("TUTTI_STALL_REPORT", kSanitized || options().realGpu() ? "1" : "0.2");
  const ncclUniqueId id = job.newId();
  for (const int rank : {0, 1, 3}) job.startJoining(rank, id);
  CHECK_SOON(contains(job[0].errors() + job[1].errors() + job[3].errors(), " s for rank 2 in Init\n"));
  job.startJoining(2, id);
  CHECK_ALL(job.finish(), ncclSuccess);
}

// An address of the wrong family fails the look-up as an unknown name does, and asks no name server.
Job jobAtUnknownAddress() {
  skipUnless(options().processesPerHost == 0, "it makes hosts of its own");
  Job job(2);
  const int port = Probe::listen().port();
  for (const int rank : {0, 1}) {
    setIn(job[rank], "NCCL_COMM_ID", "127.0.0.1:" + std::to_string(port));
    setIn(job[rank], "NCCL_HOSTID", std::to_string(rank));
  }
  job.set("NCCL_SOCKET_IFNAME", "lo");
  job.set("NCCL_SOCKET_FAMILY", "AF_INET6");
  return job;
}

FAULT_TEST(Init, AtAnAddressGivesTheCauseThatKeptHostsApart) {
  const Job job = jobAtUnknownAddress().only({1});
  job.set("TUTTI_INIT_TIMEOUT", "0.05");
  job.set("HOME", "/dev/null");
  const auto join = [&job] { return job.run([id = job.newId()](Rank& rank) { return rank.join(id, 2, 1); }); };
  CHECK_ALL(join(), ncclRemoteError, "rank 0 did not come", "/dev/null/.tutti/key", "TUTTI_SECRET");
  job.set("TUTTI_SECRET", "only for this test");
  CHECK_ALL(join(), ncclRemoteError, "rank 0 did not come", "cannot find the host 127.0.0.1");
}

FAULT_TEST(Init, AtAnAddressLooksItUpAgain) {
  const Job job = jobAtUnknownAddress();
  job.set("TUTTI_SECRET", "only for this test");
  const std::array ids = {job.newId(), job.only({1}).newId()};
  job.set("NCCL_SOCKET_FAMILY", "AF_INET");
  for (const int rank : {0, 1}) job.startJoining(rank, ids.at(rank));
  CHECK_ALL(job.finish(), ncclSuccess);
  job.checkWorks();
}

FAULT_TEST(Init, NamesARankNumberThatIsTakenTwice) {
  checkInitFails({{0, 4}, {1, 4}, {1, 4}, {3, 4}}, ncclInvalidUsage, {"rank 1"});
}

FAULT_TEST(Init, NamesSizesThatDiffer) {
  checkInitFails({{0, 4}, {1, 4}, {2, 3}, {3, 4}}, ncclInvalidUsage, {"rank 2 counts 3", "counts 4"});
}

// The abstract names on which one of our own ranks listens.
std::set<std::string> listenersOf(const Process& process) {
  const std::string folder = "/proc/" + std::to_string(process.pid()) + "/fd/";
  std::set<std::string> owned;
  for (const std::string& name : namesIn(folder)) owned.insert(linkTarget(folder + name));
  std::set<std::string> names;
  for (const std::string& line : linesOf("/proc/net/unix")) {
    const size_t at = line.find(" @tutti");
    if (at == std::string::npos || !contains(line, " 00010000 ")) continue;
    const size_t inode = line.rfind(' ', at - 1) + 1;
    if (owned.contains("socket:[" + line.substr(inode, at - inode) + "]")) names.insert(line.substr(at + 2));
  }
  return names;
}

int64_t socketsOf(const Process& process) {
  return std::ranges::count_if(process.holdings().descriptors,
                               [](const std::string& target) { return target.starts_with("socket:"); });
}

// Has rank 0 open the rendezvous and rank 1 say hello there. `start` begins a rank's init.
template <class Start>
void letTwoRanksMeet(const Job& job, const Start& start) {
  const size_t listeners = listenersOf(job[0]).size();
  start(0);
  CHECK_SOON(listenersOf(job[0]).size() > listeners);
  const int64_t sockets = socketsOf(job[0]);
  start(1);
  CHECK_SOON(socketsOf(job[0]) > sockets);
  sleepFor(0.2);
}

FAULT_TEST(Init, NamesARankThatStoppedAfterItsHello) {
  const Job job(3);
  job.set("TUTTI_INIT_TIMEOUT", kSanitized || options().realGpu() ? "4" : "1.5");
  const ncclUniqueId id = job.newId();
  letTwoRanksMeet(job, [&](int rank) { job.startJoining(rank, id); });
  job[1].stop();
  job.startJoining(2, id);
  CHECK_ALL(job.without(1).finish(), ncclRemoteError, "rank 1", "TUTTI_INIT_TIMEOUT");
  job[1].resume();
  CHECK_ALL({job[1].finish()}, ncclRemoteError);
}

FAULT_TEST(Init, SeesADeathThoughAForkedChildLivesOn) {
  for (const int victim : {0, 1}) {
    const Job job(2);
    const ncclUniqueId id = job.newId();
    letTwoRanksMeet(job, [&](int number) { job[number].run([=](Rank& rank) { rank.startJoining(id, 3, number); }); });
    const Outcome forked = job[victim].run([](Rank&) { return figureOf(forkLingeringChild()); });
    const Orphan child(job[victim], static_cast<pid_t>(forked.figure));
    job[victim].kill();
    const Outcome waited = job[1 - victim].run([](Rank& rank) {
      CHECK_SOON(stateOf(rank.comm) != ncclInProgress);
      return outcomeOf(stateOf(rank.comm), rank.comm);
    });
    CHECK_ALL({waited}, ncclRemoteError, rankName(victim));
    CHECK(child.lives());
  }
}

FAULT_TEST(Init, ThatStillWaitsInTheBackgroundIsEndedByDestroy) {
  const Job job(1);
  const size_t listeners = listenersOf(job[0]).size();
  job.run([id = job.newId()](Rank& rank) { rank.startJoining(id, 2, 0); });
  CHECK_SOON(listenersOf(job[0]).size() > listeners);
  job.run([](Rank& rank) {
    CHECK_EQUAL(stateOf(rank.comm), ncclInProgress);
    const double start = now();
    rank.destroy();
    CHECK_PROMPT(now() - start, 2);
  });
}

class Stray {
 public:
  Stray(const std::string& name, const std::string& words) : socket_(socket(AF_UNIX, SOCK_SEQPACKET, 0)) {
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    const size_t length = name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
    CHECK(connect(socket_, reinterpret_cast<sockaddr*>(&address), offsetof(sockaddr_un, sun_path) + 1 + length) == 0);
    if (!words.empty()) CHECK(send(socket_, words.data(), words.size(), MSG_NOSIGNAL) > 0);
  }
  Stray(const Stray&) = delete;
  Stray& operator=(const Stray&) = delete;
  ~Stray() { close(socket_); }

 private:
  int socket_;
};

FAULT_TEST(Init, TakesNoNoticeOfStrayClientsOrAnOldId) {
  const Job job(3);
  const Job latecomer(1);
  const ncclUniqueId old = job.newId();
  for (int rank = 0; rank < job.size(); ++rank) job.startJoining(rank, old);
  CHECK_ALL(job.finish(), ncclSuccess);
  const std::set<std::string> lasting = listenersOf(job[0]);

  const ncclUniqueId id = job.newId();
  job.startJoining(0, id);
  CHECK_SOON(listenersOf(job[0]).size() > lasting.size());
  std::list<Stray> strays;
  for (const std::string& name : listenersOf(job[0])) {
    if (lasting.contains(name)) continue;
    for (const char* words : {"", "abc", "GET / HTTP/1.1\r\n\r\n", ""}) strays.emplace_back(name, words);
    strays.pop_back();
  }
  latecomer.set("TUTTI_INIT_TIMEOUT", "1");
  latecomer.start([old](Rank& rank) { return rank.join(old, 3, 1); });
  sleepFor(0.1);
  for (const int rank : {1, 2}) job.startJoining(rank, id);
  CHECK_ALL(job.finish(), ncclSuccess);
  job.checkWorks();
  CHECK_ALL(latecomer.finish(), ncclRemoteError);
}

// Joins and sums as a program does that aborts at any error. The figure is 1 if the allocation was reached.
Outcome joinAndSum(Rank& rank, const ncclUniqueId& id, int number, int failing) {
  rank.index = number;
  rank.prepare(1000);
  ncclComm_t comm = nullptr;
  failAllocation(failing);
  ncclResult_t result = ncclCommInitRank(&comm, 2, id, number);
  const bool joined = result == ncclSuccess;
  if (joined) result = rank.enqueueSum(1000, comm);
  const bool reached = failAllocation(0) == 0;
  // A rank may fail when its peer has all it needs for the first sum, but then the second finds it out.
  if (result == ncclSuccess) result = rank.enqueueSum(1000, comm);
  if (result == ncclSuccess) CHECK(rank.holdsPattern(rank.recv, 1000, 3));
  if (joined) MUST(result == ncclSuccess ? ncclCommDestroy(comm) : ncclCommAbort(comm));
  return {.result = result, .figure = reached ? 1.0 : 0.0};
}

FAULT_TEST(Shortage, OfAnyOneAllocationFailsAllRanksAndLeaksNothing) {
  skipUnless(!options().gpu(), "a driver's own allocations would fail too");
  skipUnless(options().processesPerHost == 0, "across hosts, a helper thread can fail after the peer has finished");
  // A rank that fails before it meets its peer costs a whole timeout, so many pairs go at once.
  const int pairs = kSanitized ? 4 : 12;
  const int stride = kSanitized && !thorough() ? 13 : 1;
  const Job job(2 * pairs);
  std::vector<Holdings> before(job.size());
  for (int pair = 0; pair < pairs; ++pair) job.only({2 * pair, 2 * pair + 1}).join();
  job.run(kAbort);
  for (int i = 0; i < job.size(); ++i) before[i] = job[i].holdings();
  job.set("TUTTI_INIT_TIMEOUT", "1");

  int failures = 0;
  for (int first = 1, reached = 1; reached > 0; first += pairs * stride) {
    for (int pair = 0; pair < pairs; ++pair) {
      const ncclUniqueId id = job.only({2 * pair}).newId();
      const int failing = first + pair * stride;
      const int unlucky = randomUpTo(2) < 1 ? 0 : 1;
      for (const int number : {0, 1}) {
        job[2 * pair + number].start(
            [=](Rank& rank) { return joinAndSum(rank, id, number, number == unlucky ? failing : 0); });
      }
    }
    reached = 0;
    for (int pair = 0; pair < pairs; ++pair) {
      const Outcomes outcomes = job.only({2 * pair, 2 * pair + 1}).finish();
      const std::string check = "that both ranks or none fail at allocation " + std::to_string(first + pair * stride);
      checkTrue(outcomes[0].failed() == outcomes[1].failed(), check.c_str());
      reached += outcomes[0].figure + outcomes[1].figure == 2 ? 1 : 0;
      failures += outcomes[0].failed() ? 1 : 0;
    }
  }
  CHECK(failures > 0);
  for (int i = 0; i < job.size(); ++i) job[i].checkHoldsNoMoreThan(before[i]);
}

void limitDescriptors(const Job& job, rlim_t most) {
  job.run([most](Rank&) {
    rlimit limit{};
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = most;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
  });
}

void killAll(const Job& job) {
  for (int rank = 0; rank < job.size(); ++rank) job[rank].kill();
}

double residentKiB(pid_t pid) {
  for (const std::string& line : linesOf("/proc/" + std::to_string(pid) + "/status")) {
    if (line.starts_with("VmRSS:")) return std::stod(line.substr(6));
  }
  fail("the kernel does not say how much memory a process has");
}

FAULT_TEST(Shortage, OfDescriptorsAllowsChurnAndThenIsAClearError) {
  skipUnless(!options().gpu(), "a GPU's driver needs many descriptors of its own");
  const Job job(16);
  limitDescriptors(job, 256);
  const auto churn = [&job](int rounds) {
    for (int round = 0; round < rounds; ++round) {
      job.join();
      job.run([](Rank& rank) {
        ncclComm_t half = nullptr;
        MUST(ncclCommSplit(rank.comm, rank.index % 2, 0, &half, nullptr));
        rank.adopt(ncclSuccess, half);
        MUST(rank.sum().result);
        rank.destroy();
      });
    }
  };
  churn(3);
  const Holdings held = job[0].holdings();
  const double resident = residentKiB(job[0].pid());
  churn(thorough() ? 1000 : kSanitized ? 3 : 40);
  job[0].checkHoldsNoMoreThan(held);
  // A sanitizer keeps what was freed.
  if (!kSanitized) CHECK_AT_MOST(residentKiB(job[0].pid()) - resident, options().processesPerHost == 0 ? 1024 : 3072);

  // A sanitizer also needs descriptors for its checks.
  if (!kSanitized) {
    limitDescriptors(job, 16);
    job.set("TUTTI_INIT_TIMEOUT", "1");
    const ncclUniqueId id = job.newId();
    for (int rank = 0; rank < job.size(); ++rank) job.startJoining(rank, id);
    std::string texts;
    for (const Outcome& outcome : job.finish()) {
      CHECK(outcome.failed());
      texts += outcome.text() + "\n";
    }
    CHECK_CONTAINS(texts, "open files");
  }
  killAll(job);
}

FAULT_TEST(Shortage, IsNotCausedByManyCommunicators) {
  skipUnless(!options().gpu() && !kSanitized, "it measures a plain host process");
  Job::joined(2).run([](Rank& rank) {
    const auto kiBEach = [&rank](int color) {
      std::array<ncclComm_t, 64> comms{};
      rank.prepare(100'000);
      const double before = residentKiB(getpid());
      for (ncclComm_t& comm : comms) {
        MUST(ncclCommSplit(rank.comm, color, 0, &comm, nullptr));
        MUST(rank.enqueueSum(100'000, comm));
      }
      const double used = residentKiB(getpid()) - before;
      for (ncclComm_t comm : comms) MUST(ncclCommDestroy(comm));
      return used / comms.size();
    };
    const double alone = kiBEach(rank.index);
    const double together = kiBEach(0);
    CHECK_AT_MOST(alone, 256);
    CHECK_AT_MOST(together, 32 * 1024);
  });
}

bool writeFile(const char* path, const std::string& words) {
  const std::unique_ptr<FILE, int (*)(FILE*)> file(std::fopen(path, "w"), std::fclose);
  return file && std::fputs(words.c_str(), file.get()) >= 0 && std::fflush(file.get()) == 0;
}

// Afterwards, what this process mounts is seen by no other.
bool makeMountsPrivate() {
  const std::string user = std::to_string(geteuid());
  const bool separate = unshare(CLONE_NEWNS) == 0 || (unshare(CLONE_NEWUSER | CLONE_NEWNS) == 0 &&
                                                      writeFile("/proc/self/uid_map", user + " " + user + " 1"));
  return separate && mount("none", "/", nullptr, MS_REC | MS_PRIVATE, nullptr) == 0;
}

FAULT_TEST(Shortage, OfRoomInDevShmDoesNotMatter) {
  skipUnless(!options().gpu(), "a GPU's driver needs its devices");
  struct Cover {
    const char* folder;
    unsigned long flags;
  };
  for (const Cover cover : {Cover{"/dev/shm", 0}, Cover{"/dev/shm", MS_RDONLY}, Cover{"/dev", MS_RDONLY}}) {
    closePool();
    const Job job(3);
    const Outcomes covered = job.run([cover](Rank&) {
      return figureOf(makeMountsPrivate() && mount("none", cover.folder, "tmpfs", cover.flags, "size=4k") == 0 ? 1 : 0);
    });
    const bool allowed = covered[0].figure == 1;
    if (allowed) {
      job.join();
      CHECK_ALL(job.run([](Rank& rank) { return rank.sum(100'000); }), ncclSuccess);
    }
    killAll(job);
    skipUnless(allowed, "this user may not have a mount namespace");
  }
}

FAULT_TEST(Death, OfAllRanksAtAnyMomentLeavesNoFile) {
  skipUnless(!options().realGpu(), "it takes too many processes");
  closePool();
  const FileWatch files;
  for (int round = 0; round < (kSanitized ? 3 : 12); ++round) {
    const Job job(3);
    const ncclUniqueId id = job.newId();
    for (int number = 0; number < job.size(); ++number) {
      job[number].start([id, number](Rank& rank) {
        for (Outcome outcome = rank.join(id, 3, number); !outcome.failed();) outcome = rank.sum();
      });
    }
    sleepFor(randomUpTo(0.001 * round));
    killAll(job);
    files.checkNothingIsLeft();
  }
}

FAULT_TEST(Init, NoticesThatWritesToAPeerAreLostAndGoesRound) {
  skipUnless(options().memory == "sim", "only the simulated GPU can lose writes");
  closePool();
  const Job job(3);
  job.set("SIMULATE_DROPPED_WRITES", "1");
  job.set("TUTTI_GPU_PATH", "peer");
  job.join();
  job.checkWorks();
  CHECK_ALL(job.run([](Rank& rank) { return rank.sum(100'000); }), ncclSuccess);
  CHECK_CONTAINS(job[0].errors() + job[1].errors() + job[2].errors(), "staging through host memory");
  killAll(job);
}

}  // namespace
}  // namespace faults
