// The thread that sends a GPU rank's large messages over TCP.
#include <cstdlib>

#include "harness/suite.h"

namespace faults {
namespace {

// More than the sockets can hold.
constexpr size_t kSentCount = size_t{12} << 20;

// Nothing if the process has no such thread.
std::optional<double> secondsRunByWriters(const Process& process) {
  const std::string tasks = "/proc/" + std::to_string(process.pid()) + "/task/";
  std::optional<double> seconds;
  for (const std::string& task : namesIn(tasks)) {
    if (linesOf(tasks + task + "/comm") != std::vector<std::string>{"tutti-writer"}) continue;
    seconds = seconds.value_or(0) + std::stod(linesOf(tasks + task + "/schedstat").at(0)) / 1e9;
  }
  return seconds;
}

constexpr auto kSendToLastRank = [](Rank& rank) {
  return rank.finish(ncclSend(rank.send, kSentCount, ncclInt32, rank.size - 1, rank.comm, rank.stream));
};

constexpr auto kReceiveAndCheck = [](Rank& rank) {
  rank.prepare(kSentCount);
  MUST(rank.finish(ncclRecv(rank.recv, kSentCount, ncclInt32, 0, rank.comm, rank.stream)).result);
  CHECK(rank.holdsPattern(rank.recv, kSentCount, 1));
};

FAULT_TEST(WriterThread, SleepsWhileTheReceiverIsLateAndShowsItsDeath) {
  skipUnless(options().gpu() && options().processesPerHost != 0 && std::getenv("NCCL_NET") == nullptr,
             "it needs GPU ranks that use TCP");
  for (const char* encrypts : {"0", "1"}) {
    const Job job = Job::joined(options().processesPerHost + 1, "TUTTI_ENCRYPT", encrypts);
    Process& sender = job[0];
    Process& receiver = job[job.size() - 1];
    sender.run([](Rank& rank) { rank.prepare(kSentCount); });
    for (int tries = 0; !secondsRunByWriters(sender); ++tries) {
      CHECK_AT_MOST(tries, 5);
      sender.start(kSendToLastRank);
      receiver.run(kReceiveAndCheck);
      CHECK_ALL({sender.finish()}, ncclSuccess);
    }

    sender.start(kSendToLastRank);
    CHECK_SOON([&] {
      const std::optional<double> before = secondsRunByWriters(sender);
      sleepFor(0.2);
      return secondsRunByWriters(sender).value_or(1) - before.value_or(0) < 0.002;
    }());
    receiver.run(kReceiveAndCheck);
    CHECK_ALL({sender.finish()}, ncclSuccess);

    sender.start(kSendToLastRank);
    CHECK(!sender.repliesWithin(0.1));
    receiver.kill();
    CHECK_ALL({sender.finish()}, ncclRemoteError, rankName(job.size() - 1), "died");
    sender.run([](Rank& rank) { rank.abort(); });
    CHECK_SOON(!secondsRunByWriters(sender));
  }
}

}  // namespace
}  // namespace faults
