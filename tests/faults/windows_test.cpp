// Failures in collectives on windows, where the ranks of separate GPUs write into each other's outputs.
#include <cstdlib>

#include "harness/suite.h"

namespace faults {
namespace {

constexpr size_t kCount = 1 << 19;
constexpr size_t kBytes = kCount * sizeof(int32_t);

// In each rank's process. The window holds the input and then the output.
int32_t* input = nullptr;
int32_t* output = nullptr;
std::unique_ptr<conformance::Hold> streamHold;

void skipUnlessPeersWrite() {
  const char* path = std::getenv("TUTTI_GPU_PATH");
  skipUnless(options().gpu() && options().processesPerHost == 0 && path != nullptr && std::string(path) == "peer",
             "it needs the path for a GPU each");
}

void clearOutput(Rank& rank) {
  rank.backend.enqueueCopy(output, rank.recv, kBytes, rank.stream);
  rank.backend.synchronize(rank.stream);
}

constexpr auto kRegister = [](Rank& rank) {
  MUST(ncclMemAlloc(reinterpret_cast<void**>(&input), 2 * kBytes));
  output = input + kCount;
  rank.prepare(kCount);
  rank.backend.enqueueCopy(input, rank.send, kBytes, rank.stream);
  clearOutput(rank);
  ncclWindow_t window = nullptr;
  MUST(ncclCommWindowRegister(rank.comm, input, 2 * kBytes, &window, 0));
};

constexpr auto kCheckUntouchedAndFree = [](Rank& rank) {
  CHECK(rank.holdsOnly(output, kCount, kUnwritten));
  rank.abort();
  MUST(ncclMemFree(input));
};

ncclResult_t enqueueSumOnWindow(const Rank& rank) {
  return ncclAllReduce(input, output, kCount, ncclInt32, ncclSum, rank.comm, rank.stream);
}

// Rank 1 makes its call in time, but its kernel starts only after rank 0's has offered its buffers and given up.
FAULT_TEST(Poison, InAWindowIsNotOverwrittenByALateKernel) {
  skipUnlessPeersWrite();
  const Job job = Job::joined(2, "TUTTI_TIMEOUT", "1");
  job.run(kRegister);
  job[1].run([](Rank& rank) {
    streamHold = rank.backend.hold(rank.stream);
    MUST(enqueueSumOnWindow(rank));
  });
  for (const int index : {0, 1}) {
    job[index].run([](Rank& rank) {
      streamHold.reset();
      CHECK(rank.finish(rank.index == 0 ? enqueueSumOnWindow(rank) : ncclSuccess).failed());
      CHECK_POISONED(rank, output, kCount);
      clearOutput(rank);
    });
  }
  job.run(kCheckUntouchedAndFree);
}

FAULT_TEST(Poison, InAWindowOrTheSumIsWhatADeathLeaves) {
  skipUnlessPeersWrite();
  for (const int victim : {0, 1, 2}) {
    const Job job = Job::joined(3);
    job.run(kRegister);
    job.start([](Rank& rank) {
      while (enqueueSumOnWindow(rank) == ncclSuccess && !rank.finish(ncclSuccess).failed()) {
      }
      CHECK(rank.holdsOnly(output, kCount, kPoison) || rank.holdsPattern(output, kCount, rank.triangle()));
      clearOutput(rank);
    });
    sleepFor(0.1 + randomUpTo(0.1));
    job[victim].kill();
    job.without(victim).finish();
    job.without(victim).run(kCheckUntouchedAndFree);
  }
}

}  // namespace
}  // namespace faults
