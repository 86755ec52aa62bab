// Runs calls and checks every byte around them: results, canaries beside outputs, and inputs that must not change.
#pragma once

#include "calls.h"
#include "rank.h"

namespace conformance {

// One rank's buffers for a list of calls. It takes over the rank's arenas, and moves each in a single copy.
class Batch {
 public:
  Batch(Rank& rank, const std::vector<Call>& calls);

  // Uploads inputs and poisons outputs. The constructor does so for round 0.
  void load(int round);
  void issue(size_t call, ncclComm_t comm, cudaStream_t stream, Half half = Half::Both) const;
  std::vector<tuttiCall_t> descriptionsOf(size_t call) const;
  void issueAll(cudaStream_t stream) const;
  // Waits for the rank's own stream first.
  void verify() const;

 private:
  // A buffer in an arena, with canaries on both sides.
  struct Fenced {
    std::byte* start = nullptr;
    size_t before = 0;  // elements from the start to the buffer
    size_t total = 0;   // elements
  };
  struct Entry {
    Part part;
    Fenced input;  // unused in place
    Fenced output;
    std::byte* scalar = nullptr;
    std::byte* send = nullptr;
    std::byte* recv = nullptr;
  };

  Part partIn(const Call& call) const;
  void place(const Call& call);
  void verifyArena(const Arena& arena, size_t bytes, bool ofOutputs) const;

  Rank& rank_;
  std::vector<Entry> entries_;
  size_t inputBytes_ = 0;
  size_t outputBytes_ = 0;
};

// Enough for a call's buffer in either arena. It is the same on every rank.
size_t roomFor(const Call& call, int ranks);

// Runs each call to its end before the next, so that a hang is pinned on the right one.
void runEach(Team& team, const std::vector<Call>& calls);

// Issues the steps back to back, each of several calls as a group, and waits only at the end.
using Step = std::vector<Call>;
void runSteps(Team& team, const std::vector<Step>& steps);

// Gives each call a seed, and picks its root and, for a message, its peer from that.
std::vector<Call> seeded(std::vector<Call> calls, int ranks);
// The share of the calls that this configuration runs, seeded.
std::vector<Call> sampled(std::vector<Call> calls, int ranks);
// One call of each collective, with types and operators in turn.
std::vector<Call> oneOfEach(size_t count, int ranks);

}  // namespace conformance
