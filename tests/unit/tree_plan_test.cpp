// Runs every rank's tree plan on symbols. A symbol stands for 64 bytes, and records what was reduced in what order.
#include "plan/tree_plan.h"

#include <gtest/gtest.h>

#include <deque>
#include <map>
#include <numeric>
#include <random>

#include "base/os/system.h"
#include "plan/copy_reduce.h"
#include "plan/cost.h"
#include "symbolic.h"

namespace tutti {
namespace {

constexpr std::size_t kCellBytes = 64;

using Symbol = std::uint64_t;

Symbol sumOf(const std::vector<Symbol>& terms) {
  return terms.size() == 1 ? terms[0]
                           : hashText({reinterpret_cast<const char*>(terms.data()), terms.size() * sizeof(Symbol)});
}

Symbol inputSymbol(int rank, int block, std::size_t cell) { return sumOf({Symbol(rank), Symbol(block), cell}); }

// Within each host, and then in even groups of at most 16.
Symbol promisedSum(const std::vector<int>& hostOfRank, int block, std::size_t cell) {
  std::map<int, std::vector<Symbol>> byHost;
  for (int rank = 0; rank < std::ssize(hostOfRank); ++rank)
    byHost[hostOfRank[rank]].push_back(inputSymbol(rank, block, cell));
  std::vector<Symbol> partials;
  partials.reserve(byHost.size());
  for (const auto& [host, terms] : byHost) partials.push_back(sumOf(terms));
  while (partials.size() > 1) {
    std::vector<Symbol> totals((partials.size() + 15) / 16);
    const auto startOf = [&](std::size_t group) { return partials.begin() + group * partials.size() / totals.size(); };
    for (std::size_t group = 0; group < totals.size(); ++group)
      totals[group] = sumOf({startOf(group), startOf(group + 1)});
    partials = totals;
  }
  return partials[0];
}

Symbol sumInRankOrder(int ranks, std::size_t cell) {
  Symbol sum = inputSymbol(0, 0, cell);
  for (int rank = 1; rank < ranks; ++rank) sum = sumOf({sum, inputSymbol(rank, 0, cell)});
  return sum;
}

class Simulation {
 public:
  Simulation(const Shape& shape, std::size_t cells, std::vector<int> hostOfRank)
      : shape_(shape), cells_(cells), hostOfRank_(std::move(hostOfRank)), tree_(hostOfRank_), memory_(tree_.ranks()) {
    for (int rank = 0; rank < tree_.ranks(); ++rank) {
      treePlans_.push_back(treePlanFor(shape, cells * kCellBytes, rank, tree_, Chunking(tree_, false)));
      fillBuffers(rank);
    }
  }

  // In a tree, a round's receives must be met by that round's sends, so no rank can wait for a later one. In a chain
  // they must be met by lower ranks.
  void run() {
    const std::size_t rounds = treePlans_[0].rounds.size();
    if (shape_.is<Family::Prefix>()) {
      for (int rank = 0; rank < tree_.ranks(); ++rank) {
        for (std::size_t round = 0; round < rounds; ++round) {
          send(rank, round);
          receive(rank, round);
        }
      }
    }
    for (std::size_t round = 0; round < rounds && !shape_.is<Family::Prefix>(); ++round) {
      for (int rank = 0; rank < tree_.ranks(); ++rank) send(rank, round);
      for (int rank = 0; rank < tree_.ranks(); ++rank) receive(rank, round);
      ASSERT_TRUE(underWay_.empty());
    }
    ASSERT_TRUE(underWay_.empty());
  }

  void check() {
    for (int index = 0; index < copyReduceCount(shape_, tree_.ranks()); ++index) {
      const CopyReduceOp copyReduce = copyReduceOf(shape_, tree_.ranks(), index);
      for (std::size_t cell = 0; cell < cells_; ++cell) {
        const Symbol expected = shape_.is<Family::Prefix>() ? sumInRankOrder(copyReduce.sourceCount, cell)
                                : copyReduce.sourceCount == 1
                                    ? inputSymbol(copyReduce.firstSource, copyReduce.inputBlock, cell)
                                    : promisedSum(hostOfRank_, copyReduce.inputBlock, cell);
        for (int to = copyReduce.firstDestination; to < copyReduce.firstDestination + copyReduce.destinationCount;
             ++to) {
          ASSERT_EQ(at(to, {BufferSlice::Output, false, copyReduce.outputBlock}, cell), expected) << "at rank " << to;
        }
      }
    }
  }

  std::size_t bytesBetweenHosts = 0;

 private:
  void send(int rank, std::size_t round) {
    for (const SendRecv& sendRecv : treePlans_[rank].rounds.at(round).sends) {
      std::vector<Symbol>& message = underWay_[{rank, sendRecv.peer}].emplace_back();
      for (std::size_t cell = 0; cell < sendRecv.bytes / kCellBytes; ++cell)
        message.push_back(at(rank, sendRecv.slice, cell));
      if (hostOfRank_[rank] != hostOfRank_[sendRecv.peer]) bytesBetweenHosts += sendRecv.bytes;
    }
  }

  void receive(int rank, std::size_t round) {
    for (const SendRecv& sendRecv : treePlans_[rank].rounds[round].receives) {
      auto& queue = underWay_.at({sendRecv.peer, rank});
      ASSERT_EQ(queue.at(0).size(), sendRecv.bytes / kCellBytes);
      for (std::size_t cell = 0; cell < queue[0].size(); ++cell) at(rank, sendRecv.slice, cell) = queue[0][cell];
      queue.pop_front();
      if (queue.empty()) underWay_.erase({sendRecv.peer, rank});
    }
    for (const Reduction& reduction : treePlans_[rank].rounds[round].reductions) apply(rank, reduction);
  }

  void fillBuffers(int rank) {
    const Extent extent = extentOf(shape_, rank, tree_.ranks());
    for (std::size_t cell = 0; cell < extent.inputBlocks * cells_; ++cell) {
      memory_[rank][BufferSlice::Input].push_back(inputSymbol(rank, static_cast<int>(cell / cells_), cell % cells_));
    }
    memory_[rank][BufferSlice::Output].resize(extent.outputBlocks * cells_);
    memory_[rank][BufferSlice::Scratch].resize(treePlans_[rank].scratchBytes / kCellBytes);
  }

  Symbol& at(int rank, const BufferSlice& slice, std::size_t cell) {
    return memory_[rank][slice.area].at(slice.block * cells_ + slice.offset / kCellBytes + cell);
  }

  void apply(int rank, const Reduction& reduction) {
    for (std::size_t cell = 0; cell < reduction.elements / kCellBytes; ++cell) {
      std::vector<Symbol> terms;
      for (const BufferSlice& source : reduction.sources) terms.push_back(at(rank, source, cell));
      at(rank, reduction.destination, cell) = sumOf(terms);
    }
  }

  Shape shape_;
  std::size_t cells_;
  std::vector<int> hostOfRank_;
  HostTree tree_;
  std::vector<TreePlan> treePlans_;
  std::vector<std::array<std::vector<Symbol>, 4>> memory_;
  std::map<std::pair<int, int>, std::deque<std::vector<Symbol>>> underWay_;
};

// Each host has at least one rank, and the others are strewn about.
std::vector<int> randomHosts(int hosts, int ranks, std::mt19937& random) {
  std::vector<int> hostOfRank;
  for (int seen = 0; std::ssize(hostOfRank) < ranks;) {
    const bool mustOpen = seen == 0 || ranks - std::ssize(hostOfRank) == hosts - seen;
    hostOfRank.push_back(mustOpen || (seen < hosts && random() % 2 == 0) ? seen++ : static_cast<int>(random() % seen));
  }
  return hostOfRank;
}

TEST(TreePlans, GiveEveryByteThePromisedOrderWhateverTheSize) {
  std::mt19937 random(1);
  for (const int hosts : {1, 2, 3, 5, 16, 17, 33, 260}) {
    for (int trial = 0; trial < (hosts < 30 ? 12 : 2); ++trial) {
      const int ranks = std::max<int>(2, hosts + random() % (trial % 4 == 3 ? 1 : 12));
      const std::vector<int> hostOfRank = randomHosts(hosts, ranks, random);
      for (const Collective collective : symbolic::allCollectives()) {
        Shape shape{trial % 2 == 0 ? kCellBytes : kMiB, collective, DataType::Uint8, ReduceOp::Sum};
        shape.peer = static_cast<std::int16_t>(random() % ranks);
        SCOPED_TRACE(describe(shape) + " on " + std::to_string(hosts) + " hosts, trial " + std::to_string(trial));
        Simulation simulation(shape, !shape.is<Blocks::Neither>() ? 1 : 1 + random() % 300, hostOfRank);
        ASSERT_NO_FATAL_FAILURE(simulation.run());
        ASSERT_NO_FATAL_FAILURE(simulation.check());
      }
    }
  }
}

TEST(TreePlans, SendNoMoreBetweenHostsThanMustGo) {
  std::mt19937 random(2);
  for (const int hosts : {2, 7, 40}) {
    const int ranks = 3 * hosts;
    const std::vector<int> hostOfRank = randomHosts(hosts, ranks, random);
    for (const auto& [collective, copies] : std::map<Collective, int>{
             {Collective::AllReduce, 2}, {Collective::AllGather, ranks}, {Collective::ReduceScatter, ranks}}) {
      Simulation simulation({kMiB, collective, DataType::Uint8, ReduceOp::Sum}, 16, hostOfRank);
      simulation.run();
      EXPECT_EQ(simulation.bytesBetweenHosts, copies * (hosts - 1) * 16 * kCellBytes) << nameOf(collective);
    }
  }
}

TEST(TreePlans, OfAScanSendTheBufferOnceForEachRank) {
  for (const int ranks : {2, 40, 300}) {
    std::vector<int> hostOfRank(ranks);
    std::iota(hostOfRank.begin(), hostOfRank.end(), 0);
    for (const Collective collective : {Collective::Scan, Collective::Exscan}) {
      Simulation simulation({kMiB, collective, DataType::Uint8, ReduceOp::Sum}, 16, hostOfRank);
      simulation.run();
      EXPECT_EQ(simulation.bytesBetweenHosts, kCellBytes * 16 * (ranks - 1)) << nameOf(collective);
    }
  }
}

TEST(TreePlans, SendHalfPrecisionSumsWideOnlyWhereTheyCouldOverflow) {
  const HostTree tree(std::vector{0, 0, 1, 1});
  for (const auto& [type, bytes] : std::map<DataType, std::size_t>{
           {DataType::Bfloat16, 64}, {DataType::Float16, 128}, {DataType::Float8E5M2, 256}}) {
    const TreePlan treePlan =
        treePlanFor({64, Collective::AllReduce, type, ReduceOp::Sum}, 64, 0, tree, Chunking(tree, false));
    EXPECT_EQ(treePlan.rounds.at(1).sends.at(0).bytes, bytes) << nameOf(type);
  }
}

TEST(TreePlans, SendIntegerSumsWideOnlyForAnAverage) {
  const HostTree tree(std::vector{0, 0, 1, 1});
  const auto bytesSent = [&](DataType type, ReduceOp op) {
    return treePlanFor({64, Collective::AllReduce, type, op}, 64, 0, tree, Chunking(tree, false))
        .rounds.at(1)
        .sends.at(0)
        .bytes;
  };
  for (const auto& [type, bytes] :
       std::map<DataType, std::size_t>{{DataType::Int8, 256}, {DataType::Uint32, 128}, {DataType::Int64, 128}}) {
    EXPECT_EQ(bytesSent(type, ReduceOp::Avg), bytes) << nameOf(type);
    EXPECT_EQ(bytesSent(type, ReduceOp::Sum), 64) << nameOf(type);
  }
}

TEST(TreePlans, OfAnAllReduceGrowWithTheLogarithmOfTheHosts) {
  for (const std::size_t bytes : {std::size_t{8}, 256 * kMiB}) {
    for (const auto& [hosts, levels] : std::map<int, int>{{16, 1}, {256, 2}, {2048, 3}}) {
      const Estimate cost =
          estimate({bytes, Collective::AllReduce, DataType::Float32, ReduceOp::Sum}, {hosts, 8, {1, 1}, {1, 1}});
      EXPECT_LE(cost.steps, 2 + 2 * levels);
      EXPECT_LE(cost.connections, 15 * levels);
      EXPECT_LE(cost.scratchBytes, 24 * kMiB);
    }
  }
}

}  // namespace
}  // namespace tutti
