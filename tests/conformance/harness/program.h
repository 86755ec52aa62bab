// A random program that the manual says must work. It is a pure function of some numbers and the configuration, so
// every process derives the same one.
//
// All ranks make its calls in one order, which is why it cannot deadlock. They differ in how they group those calls,
// whether they start them as requests, and what memory they use.
#pragma once

#include <string>
#include <vector>

#include "calls.h"

namespace conformance {

struct Split {
  int parent;
  std::vector<int> colors;  // These three are by rank in the parent.
  std::vector<int> keys;
  std::vector<int> children;  // The communicator that the rank gets, or kNone.
};

struct Statement {
  enum Kind { GroupStart, GroupEnd, Issue, SplitComm };

  Kind kind;
  int index = 0;  // Of the call or the split.
  Half half = Half::Both;
};

// Statements that a rank makes in one way.
struct Action {
  enum Way { Directly, AsRequests, ByEnqueue };

  Way way = Directly;
  std::vector<Statement> statements;
  uint64_t seed = 0;
};

struct Program {
  static constexpr int kNone = -1;

  std::vector<std::vector<int>> members;  // The job's ranks in each communicator. The first is the world.
  std::vector<Split> splits;
  std::vector<Call> calls;
  std::vector<int> commOfCall;
  // By rank. In the grouped layout the ranks have equally many, and those at one position belong in one group.
  std::vector<std::vector<Action>> actions;
};

// Each number gives a step of its own, so that a failing program can be shrunk by leaving some out.
Program programFrom(const std::vector<uint64_t>& numbers, int ranks);
std::string describe(const Program& program);

}  // namespace conformance
