// Runs schedules on symbols instead of data: each byte says whose input bytes it is made of.
#pragma once

#include <random>
#include <string>
#include <vector>

#include "plan/algorithms.h"

namespace tutti::symbolic {

// The reduction, in rank order, of the byte at `offset` in the inputs of `count` ranks from `firstRank`.
struct Symbol {
  std::uint32_t offset = 0;
  std::int16_t firstRank = -1;
  std::int16_t count = 0;

  bool operator==(const Symbol&) const = default;
};

// What the collective's definition puts in an output byte.
Symbol expectedOutput(const Shape& shape, int ranks, int rank, std::size_t offset);

std::vector<Collective> allCollectives();

struct Trial {
  Shape shape;
  LinkGeometry geometry;
  bool inPlace = false;
  int linkDepth = kLinkDepth;
};

std::vector<Schedule> schedulesFor(const Trial& trial);

// Lets the ranks take turns at random. Returns what went wrong, or nothing.
std::string verify(const Trial& trial, const std::vector<Schedule>& schedules, std::mt19937& random);
// The same for the reads of the zero-copy and window paths.
std::string verifyPeerReads(const Trial& trial, std::mt19937& random);

}  // namespace tutti::symbolic
