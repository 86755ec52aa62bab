// Puts one job through random faults, checks how each ends, and heals the job for the next.
#include <algorithm>
#include <cstdio>
#include <map>
#include <utility>

#include "harness/job.h"
#include "harness/traffic.h"

namespace faults {
namespace {

constexpr const char* kUsage = R"(Usage: soak [OPTION...]
  --faults N              how many (1000)
  --seed N                decides the faults and the calls, though not the scheduler's part (1)
  --memory host|sim|cuda  where the ranks run (host)
  --per-host N            spreads the ranks over pretend hosts, which talk over TCP
  --ranks N               from 3 to 32 (4))";

enum Kind { kKill, kStop, kAbort, kMismatch };
enum Phase { kInit, kTraffic, kTeardown };
constexpr std::array kKindNames = {"kill", "stop", "abort", "mismatch"};
constexpr std::array kPhaseNames = {"init", "traffic", "teardown"};

struct Fault {
  Kind kind;
  Phase phase;
  int victim;
  uint32_t seed;
  double moment;  // how far into the phase it strikes, from 0 to 1

  int signal() const { return kind == kKill ? SIGKILL : SIGSTOP; }
  std::string name() const { return std::string(kKindNames[kind]) + " in " + kPhaseNames[phase]; }
};

// The figure is when the shrunken communicator gave its first result.
Outcome recoverFrom(Outcome error, Rank& rank) {
  MUST(rank.shrinkToSurvivors().result);
  MUST(rank.sum().result);
  error.figure = now();
  return error;
}

Outcome finishAndLeave(Rank& rank, uint32_t seed) {
  const Outcome outcome = Traffic(rank, seed).step();
  if (!outcome.failed()) {
    const ncclResult_t finalized = ncclCommFinalize(rank.comm);
    CHECK(finalized == ncclSuccess || finalized == ncclRemoteError);
  }
  rank.destroy();
  return outcome;
}

Outcome joinAndTalk(Rank& rank, const ncclUniqueId& id, int ranks, int number, const Fault& fault) {
  const Outcome joined = rank.join(id, ranks, number);
  return joined.failed() ? joined : Traffic(rank, fault.seed).steps(fault.kind == kStop ? 2 : INT32_MAX);
}

class Soak {
 public:
  explicit Soak(int ranks) : ranks_(ranks), job_(ranks), dice_(options().seed) { rejoin(); }

  Fault draw() {
    constexpr std::array kPhases = {kInit, kTraffic, kTraffic, kTraffic, kTeardown};
    return {.kind = static_cast<Kind>(dice_() % kKindNames.size()),
            .phase = kPhases[dice_() % kPhases.size()],
            .victim = static_cast<int>(dice_() % ranks_),
            .seed = static_cast<uint32_t>(dice_()),
            .moment = static_cast<double>(dice_() % 1000) / 1000};
  }

  void inject(const Fault& fault) {
    for (int rank = 0; rank < ranks_; ++rank) job_[rank].forgetErrors();
    if (fault.phase == kInit) inInit(fault);
    if (fault.phase == kTraffic) inTraffic(fault);
    if (fault.phase == kTeardown) inTeardown(fault);
    job_.checkWorks();
    ++counts_[fault.kind][fault.phase];
  }

  void leave() {
    job_.run([](Rank& rank) { rank.destroy(); });
    checkForLeaks();
  }

  void report() {
    std::printf("%-10s%10s%10s%10s\n", "", kPhaseNames[0], kPhaseNames[1], kPhaseNames[2]);
    for (size_t kind = 0; kind < kKindNames.size(); ++kind) {
      std::printf("%-10s%10d%10d%10d\n", kKindNames[kind], counts_[kind][0], counts_[kind][1], counts_[kind][2]);
    }
    std::printf("\n%-66s%6s%11s%10s\n", "Until the last rank has it", "cases", "median ms", "worst ms");
    for (auto& [name, seconds] : times_) {
      std::ranges::sort(seconds);
      std::printf("%-66s%6zu%11.1f%10.1f\n", name.c_str(), seconds.size(), 1000 * seconds[seconds.size() / 2],
                  1000 * seconds.back());
    }
  }

 private:
  void noteErrors(const Fault& fault, const Outcomes& outcomes) {
    const auto timedOut = [](const Outcome& outcome) { return contains(outcome.text(), "TUTTI_INIT_TIMEOUT"); };
    const char* what = std::ranges::any_of(outcomes, timedOut) ? ", left to a 1 s init timeout" : "";
    times_["error after " + fault.name() + what].push_back(latest(outcomes) - faultTime());
  }

  // A rank with no communicator holds no more than when it first had none.
  void checkForLeaks() {
    for (int rank = 0; rank < ranks_; ++rank) {
      if (job_[rank].ended()) continue;
      const auto [known, isNew] = idleResources_.try_emplace(job_[rank].pid(), job_[rank].resources());
      if (!isNew) job_[rank].checkHoldsNoMoreThan(known->second);
    }
  }

  void rejoin() {
    const double start = now();
    job_.join();
    initSeconds_ = std::min(initSeconds_, now() - start);
  }

  // Sees a kill or a stop through, and gives the ranks that will reply.
  Job awaitSignal(const Fault& fault) {
    Process& victim = job_[fault.victim];
    if (fault.kind == kStop) {
      victim.awaitStop();
      // Some last longer than it takes to notice a death.
      sleepFor(fault.seed % 8 == 0 ? 0.1 : 0.001 * (fault.seed % 10));
      victim.resume();
      return job_;
    }
    checkEqual(victim.awaitEnd(), SIGKILL, "the victim's wait status");
    idleResources_.erase(victim.pid());
    return job_.without(fault.victim);
  }

  void replaceVictimAndRejoin(const Fault& fault) {
    checkForLeaks();
    if (fault.kind == kKill) {
      job_ = job_.without(fault.victim);
      job_.append(Job(1));
    }
    rejoin();
  }

  void inInit(const Fault& fault) {
    leave();
    // A rank that goes before its peers have bootstrapped with it leaves them nothing but the timeout.
    if (fault.kind == kKill || fault.kind == kAbort) job_.set("TUTTI_INIT_TIMEOUT", "1");
    const ncclUniqueId id = job_.newId();
    const int ranks = ranks_;
    const auto startRank = [&](int number) {
      job_[number].start([=](Rank& rank) { return joinAndTalk(rank, id, ranks, number, fault); });
    };
    // Half of the time one rank comes only after the fault.
    const int late = fault.seed % 2 == 0 && fault.kind != kMismatch ? (fault.victim + 1) % ranks : -1;
    for (int number = 0; number < ranks; ++number) {
      if (number != fault.victim && number != late) startRank(number);
    }
    sleepFor(initSeconds_ + 0.002);
    startVictimOfInit(fault, id, initSeconds_ * (late < 0 ? 0.2 + 2 * fault.moment : 3));

    if (fault.kind == kAbort) job_[fault.victim].finish();
    const Job others = job_.without(fault.victim);
    const Job answering = fault.kind == kAbort ? others : fault.kind == kMismatch ? job_ : awaitSignal(fault);
    if (late >= 0) startRank(late);
    const Outcomes outcomes = answering.finish();
    CHECK_ALL(outcomes, fault.kind == kStop       ? ncclSuccess
                        : fault.kind == kMismatch ? ncclInvalidUsage
                                                  : ncclRemoteError);
    if (fault.kind != kStop) noteErrors(fault, outcomes);
    (fault.kind == kKill ? others : job_).run([](Rank& rank) { rank.reset(); });
    replaceVictimAndRejoin(fault);
  }

  void startVictimOfInit(const Fault& fault, const ncclUniqueId& id, double delay) {
    job_[fault.victim].start([fault, id, delay, ranks = ranks_](Rank& rank) {
      if (fault.kind == kMismatch) {
        faultTime() = now();
        const bool wrongSize = fault.seed % 2 == 0 && fault.victim < ranks - 1;
        return wrongSize ? rank.join(id, ranks - 1, fault.victim) : rank.join(id, ranks, (fault.victim + 1) % ranks);
      }
      if (fault.kind == kAbort) {
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = 0;
        const ncclResult_t begun = ncclCommInitRankConfig(&rank.comm, ranks, id, fault.victim, &config);
        CHECK(begun == ncclInProgress || begun == ncclSuccess);
        sleepFor(delay);
        faultTime() = now();
        rank.abort();
        return Outcome{};
      }
      const std::jthread fuse = signalAfter(delay, fault.signal());
      return joinAndTalk(rank, id, ranks, fault.victim, fault);
    });
  }

  void inTraffic(const Fault& fault) {
    const double delay = fault.moment * (options().gpu() ? 0.02 : 0.005);
    if (fault.kind == kStop) return stopInTraffic(fault, delay);
    if (fault.kind == kMismatch) return mismatchInTraffic(fault);

    Job survivors = job_.without(fault.victim);
    survivors.start([fault](Rank& rank) { return recoverFrom(Traffic(rank, fault.seed).untilError(), rank); });
    job_[fault.victim].start([fault, delay](Rank& rank) {
      Traffic traffic(rank, fault.seed);
      const auto abort = [comm = std::exchange(rank.comm, nullptr)] { MUST(ncclCommAbort(comm)); };
      const std::jthread fuse = fault.kind == kKill ? signalAfter(delay, SIGKILL) : strikeAfter(delay, abort);
      traffic.untilError();
    });
    const Outcomes outcomes = survivors.finish();
    CHECK_ALL(outcomes, ncclRemoteError, rankName(fault.victim), fault.kind == kKill ? "died" : "abort");
    noteErrors(fault, outcomes);
    const double recovered = std::ranges::max(outcomes, {}, &Outcome::figure).figure;
    times_["first result on the shrunken communicator after " + fault.name()].push_back(recovered - faultTime());
    survivors.checkWorks();

    if (fault.kind == kKill) awaitSignal(fault);
    if (fault.kind == kAbort) job_[fault.victim].finish();
    survivors.grow(fault.kind == kKill ? Job(1) : job_.only({fault.victim}));
    job_ = survivors;
  }

  void stopInTraffic(const Fault& fault, double delay) {
    job_.start([fault, delay](Rank& rank) {
      Traffic traffic(rank, fault.seed);
      {
        const std::jthread fuse = rank.index == fault.victim ? signalAfter(delay, SIGSTOP) : std::jthread();
        MUST(traffic.steps(20).result);
      }
      // However quick those were, the peers are still waiting when the stop comes.
      return rank.sum();
    });
    CHECK_ALL(awaitSignal(fault).finish(), ncclSuccess);
  }

  void mismatchInTraffic(const Fault& fault) {
    const Outcomes outcomes = job_.run([fault](Rank& rank) {
      Traffic traffic(rank, fault.seed);
      const auto deviation = static_cast<Deviation>(rank.index == fault.victim ? 1 + fault.seed % 4 : 0);
      // A slow rank may learn of the disagreement before it gets there.
      const Outcome early = traffic.steps(static_cast<int>(fault.moment * 10));
      return recoverFrom(early.failed() ? early : traffic.mismatchedStep(deviation), rank);
    });
    CHECK_ALL(outcomes, ncclInvalidUsage, rankName(fault.victim) + " called");
    noteErrors(fault, outcomes);
  }

  void inTeardown(const Fault& fault) {
    const Job others = job_.without(fault.victim);
    others.start([fault](Rank& rank) { return finishAndLeave(rank, fault.seed); });
    job_[fault.victim].start([fault, delay = fault.moment * initSeconds_](Rank& rank) {
      if (fault.kind == kKill || fault.kind == kStop) {
        const std::jthread fuse = signalAfter(delay, fault.signal());
        return finishAndLeave(rank, fault.seed);
      }
      MUST(Traffic(rank, fault.seed).step().result);
      faultTime() = now();
      // The mismatch is one call more than the others make.
      const Outcome outcome = fault.kind == kMismatch ? rank.sum() : Outcome{};
      fault.kind == kMismatch ? rank.destroy() : rank.abort();
      return outcome;
    });
    if (fault.kind == kKill || fault.kind == kStop) awaitSignal(fault);
    if (fault.kind != kKill) {
      const Outcomes own = {job_[fault.victim].finish()};
      CHECK_ALL(own, fault.kind == kMismatch ? ncclRemoteError : ncclSuccess);
      if (fault.kind == kMismatch) noteErrors(fault, own);
    }
    // Whether the others' last call was over in time is a matter of luck.
    Outcomes errors = others.finish();
    std::erase_if(errors, [](const Outcome& outcome) { return !outcome.failed(); });
    CHECK_ALL(errors, fault.kind == kStop ? ncclSuccess : ncclRemoteError);
    if (!errors.empty() && fault.kind != kMismatch) noteErrors(fault, errors);
    replaceVictimAndRejoin(fault);
  }

  int ranks_;
  Job job_;
  std::mt19937_64 dice_;
  double initSeconds_ = kHangSeconds;  // the shortest so far, which is the scale for the moments of faults
  std::map<pid_t, Resources> idleResources_;
  std::array<std::array<int, kPhaseNames.size()>, kKindNames.size()> counts_{};
  std::map<std::string, std::vector<double>> times_;
};

struct Request {
  int faults = 1000;
  int ranks = 4;
};

Request parse(const std::vector<std::string>& arguments) {
  Request request;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const size_t equals = arguments[i].find('=');
    const std::string name = arguments[i].substr(0, equals);
    if (equals == std::string::npos && ++i == arguments.size()) fail(kUsage);
    const std::string value = equals == std::string::npos ? arguments[i] : arguments[i].substr(equals + 1);
    const bool isNumber = !value.empty() && value.size() < 10 && value.find_first_not_of("0123456789") == value.npos;
    const int number = isNumber ? std::stoi(value) : -1;
    if (name == "--memory" && (value == "host" || value == "sim" || value == "cuda")) {
      options().memory = value;
    } else if (name == "--faults" && number > 0) {
      request.faults = number;
    } else if (name == "--seed" && isNumber) {
      options().seed = number;
    } else if (name == "--per-host" && number > 0) {
      options().processesPerHost = number;
    } else if (name == "--ranks" && number >= 3 && number <= 32) {
      request.ranks = number;
    } else {
      fail(kUsage);
    }
  }
  return request;
}

int run(const Request& request) {
  faultTime() = 0;
  const FileWatch files;
  std::string activity = "the start";
  try {
    if (!openPool()) return kSkipStatus;
    const double start = now();
    {
      Soak soak(request.ranks);
      for (int number = 1; number <= request.faults; ++number) {
        const Fault fault = soak.draw();
        activity = "fault " + std::to_string(number) + " (" + fault.name() + ", " + rankName(fault.victim) + ")";
        soak.inject(fault);
      }
      activity = "the end";
      soak.leave();
      soak.report();
    }
    closePool();
    files.checkNothingIsLeft();
    std::printf("\n%d faults in %.1f s on %s memory, %d ranks, seed %lu: no hang, wrong result, crash or leak\n",
                request.faults, now() - start, options().memory.c_str(), request.ranks, options().seed);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "FAILED with seed %lu at %s: %s%s\n", options().seed, activity.c_str(), error.what(),
                 abandonPool().c_str());
    return 1;
  }
}

}  // namespace
}  // namespace faults

int main(int argc, char** argv) {
  if (argc == 2 && std::string(argv[1]) == "--help") return std::puts(faults::kUsage) < 0 ? 1 : 0;
  try {
    return faults::run(faults::parse({argv + 1, argv + argc}));
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 2;
  }
}
