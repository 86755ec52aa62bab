// Random mixtures of what combine_test.cpp varies one at a time. RC_PARAMS="seed=N max_success=M" searches further.
#include <gtest/gtest.h>
#include <rapidcheck.h>

#include <cstddef>
#include <cstdlib>
#include <random>

#include "scenario.h"

namespace tutti::test {
namespace {

// From low to high inclusive, at any stage of the search; it shrinks toward low.
int pick(int low, int high) { return *rc::gen::resize(rc::kNominalSize, rc::gen::inRange(low, high + 1)); }

TEST(CombineProperties, AnyCallMatchesTheReference) {
  setenv("RC_PARAMS", "seed=1 max_success=4000", /*replace=*/0);
  const auto reductions = allReductions();
  EXPECT_TRUE(rc::check([&] {
    const auto [type, op] = reductions[pick(0, static_cast<int>(reductions.size()) - 1)];
    const int sourceCount = pick(1, pick(2, 9));
    const std::size_t count = pick(0, 1 << pick(4, 13)) / elementBytes(type);
    std::mt19937_64 random(pick(0, 1 << 30));
    Scenario scenario = randomScenario(type, op, sourceCount, count, random);
    scenario.destinationCount = pick(1, 4);
    scenario.nonTemporalFirst = pick(0, 1) == 1;
    scenario.placement = pick(0, 2) == 0 ? Placement::AtPageEnd : Placement::Scattered;
    if (pick(0, 1) == 1) {
      scenario.alias =
          Alias{pick(0, scenario.destinationCount - 1), pick(0, static_cast<int>(scenario.sources.size()) - 1)};
    }
    if (const auto result = matchesReference(scenario); !result) RC_FAIL(result.message());
  }));
}

}  // namespace
}  // namespace tutti::test
