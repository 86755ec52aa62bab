// What a float32 all-reduce asks of a rank in a large job, from its real schedule and the cost model. Nothing is timed.
#include <bit>
#include <cstdio>

#include "base/arithmetic.h"
#include "control/records.h"
#include "control/relays.h"
#include "plan/cost.h"

namespace {

constexpr int kFewestRanks = 16;
constexpr int kRanksPerHost = 8;
constexpr int kRanksPerId = 128;  // As PyTorch gives to ncclCommInitRankScalable.
// Welcome, Roll and Directory; Enrol, Listings, and at worst an Arrivals for each rank.
constexpr int kFramesWithEachHost = 5 + kRanksPerHost;

constexpr tutti::Medium kWithin{0.5, 8e3};
constexpr tutti::Medium kBetween{10, 12.5e3};

tutti::Estimate allReduce(std::size_t bytes, int ranks) {
  const tutti::Shape shape{bytes, tutti::Collective::AllReduce, tutti::DataType::Float32, tutti::ReduceOp::Sum};
  return tutti::estimate(shape, {ranks / kRanksPerHost, kRanksPerHost, kWithin, kBetween});
}

double inMiB(std::size_t bytes) { return static_cast<double>(bytes) / tutti::kMiB; }

// Every rank has a place and a standing on every host, but a history only on its own.
std::size_t recordBytesInUse(int ranks) {
  const std::size_t anyRank =
      sizeof(tutti::Place) + sizeof(tutti::net::Listing) + sizeof(tutti::Doorbell) + sizeof(tutti::RankRecord);
  const std::size_t ownRank = sizeof(tutti::RankHistory) + ranks * sizeof(tutti::TransferCounts);
  return ranks * anyRank + kRanksPerHost * ownRank;
}

void printControlState() {
  std::puts(
      "\nThe records of every rank's place and standing, in MiB. They are a sparse file that a host's ranks share.");
  std::puts("ranks  in use  mapped");
  for (int ranks = kFewestRanks; ranks <= tutti::kMaxRanks; ranks *= 4) {
    std::printf("%5d %7.1f %7.1f\n", ranks, inMiB(recordBytesInUse(ranks)),
                inMiB(tutti::measure<tutti::Records>(ranks)));
  }
}

}  // namespace

int main() {
  std::puts("8 ranks a host; 10 us and 100 Gbit/s between hosts. Counts are for the busiest rank.");
  std::puts("                 8 B                      256 MiB               control   meeting: lines at a convener");
  std::puts("ranks  steps peers  model us   steps peers scratch MiB model ms   lines     one id  an id in 128 ranks");
  for (int ranks = kFewestRanks; ranks <= tutti::kMaxRanks; ranks *= 4) {
    const tutti::Estimate small = allReduce(8, ranks);
    const tutti::Estimate large = allReduce(256 * tutti::kMiB, ranks);
    const int ids = std::max(1, ranks / kRanksPerId);
    std::printf("%5d %6d %5d %9.0f %7d %5d %11.1f %8.0f %7d %10d %19d\n", ranks, small.steps, small.connections,
                small.microseconds, large.steps, large.connections, inMiB(large.scratchBytes), large.microseconds / 1e3,
                2 * std::bit_width(ranks / 2U), ranks / kRanksPerHost,
                ranks / kRanksPerHost / ids + std::min<int>(ids - 1, tutti::kRelaysUnderEach));
  }
  std::printf("A host's line to a convener carries at most %d frames.\n", kFramesWithEachHost);
  printControlState();
}
