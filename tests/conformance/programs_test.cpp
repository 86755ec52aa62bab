// Random programs of collectives and grouped messages. RapidCheck picks a number for each step and shrinks the list.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include "batch.h"

namespace conformance {
namespace {

constexpr int kMaxSteps = 24;
constexpr int kMaxGroup = 8;

class Dice {
 public:
  explicit Dice(uint64_t seed) : state_(seed) {}
  uint64_t next() { return state_ = mix(state_, 0); }
  int below(size_t limit) { return static_cast<int>(next() % limit); }

 private:
  uint64_t state_;
};

Call randomCall(Dice& dice, int ranks, bool preferMessages) {
  const std::vector<Kind> kinds = allCollectives();
  Call call;
  call.kind = dice.below(4) < (preferMessages ? 3 : 1) ? Kind::Message : kinds[dice.below(kinds.size())];
  if (dice.below(32) == 0) call.kind = Kind::Barrier;
  call.type = allTypes()[dice.below(ncclNumTypes)];
  const std::vector<Op> ops = opsFor(call.type);
  call.op = ops[dice.below(ops.size())];
  const size_t bytes = dice.below(size_t{16} << dice.below(17)) / (hasBlocks(call.kind) ? ranks : 1);
  call.count = call.kind == Kind::Barrier ? 0 : bytes / widthOf(call.type);
  call.root = dice.below(ranks);
  call.peer = dice.below(ranks);
  call.inPlace = dice.below(2) == 0;
  call.misaligned = dice.below(2) == 0;
  call.seed = dice.next();
  return call;
}

Step stepFrom(uint64_t number, int ranks) {
  Dice dice(number);
  Step step(dice.below(2) == 0 ? 1 : 1 + dice.below(kMaxGroup));
  for (Call& call : step) call = randomCall(dice, ranks, step.size() > 1);
  return step;
}

void runProgram(Team& team) {
  std::vector<Step> steps;
  steps.reserve(team.arguments.size());
  for (const uint64_t number : team.arguments) steps.push_back(stepFrom(number, team.size()));
  runSteps(team, steps);
}

PARENT_TEST(Programs, OfRandomCallsMatchTheReference, .ranks = {1}) {
  const Configuration& config = configuration();
  // Shrinking runs a failing program many times over, which a real GPU's time is too dear for.
  const std::string parameters = "seed=" + std::to_string(config.seed) +
                                 " max_success=" + std::to_string(config.rounds(config.gpu() ? 32 : 96)) +
                                 " noshrink=" + (config.memory == "cuda" ? "1" : "0");
  setenv("RC_PARAMS", parameters.c_str(), 0);
  const bool everyProgramPassed = rc::check([&] {
    const int ranks = *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(2, std::min(config.maxRanks(), 8) + 1));
    const auto numbers = *rc::gen::resize(
        kMaxSteps, rc::gen::container<std::vector<uint64_t>>(
                       rc::gen::noShrink(rc::gen::resize(rc::kNominalSize, rc::gen::arbitrary<uint64_t>()))));
    TestCase program{.job = {.arenaBytes = kKiB}, .teamBody = runProgram};
    for (const uint64_t number : numbers) {
      for (const Call& call : stepFrom(number, ranks)) program.job.arenaBytes += roomFor(call, ranks);
    }
    const std::string report = runJob(program, ranks, numbers);
    if (!report.empty()) RC_FAIL(report);
  });
  EXPECT_TRUE(everyProgramPassed);
}

}  // namespace
}  // namespace conformance
