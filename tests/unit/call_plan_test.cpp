// What whole calls across hosts put on each link, and whether their steps can deadlock.
#include <gtest/gtest.h>

#include <deque>
#include <map>

#include "hosts.h"
#include "plan/cluster/link_loads.h"
#include "plan/cost.h"
#include "plan/schedule.h"
#include "symbolic.h"

namespace tutti {
namespace {

constexpr std::size_t kGiB = 1024 * kMiB;

// `bytes` is the size of the larger buffer.
Shape shapeOf(Collective collective, std::size_t bytes, int ranks, DataType type = DataType::Float32,
              ReduceOp op = ReduceOp::Sum) {
  const Shape shape{is<Blocks::Neither>(collective) ? bytes : bytes / ranks, collective, type, op};
  return shape.is<Data::Reduced>() ? shape : Shape{shape.bytes, collective};
}

CallPlan planOf(const Shape& shape, const HostTree& tree, int rank, bool onGpus = true) {
  return {shape, {tree, rank, onGpus}, onGpus ? Reach::Staging : Reach::Buffers};
}

LinkLoads loadsOf(const Shape& shape, const HostTree& tree, int rank, bool onGpus = true) {
  return {shape, planOf(shape, tree, rank, onGpus)};
}

// How many times each goes up or down the tree.
const std::map<Collective, std::size_t> kPhases{
    {Collective::AllReduce, 2}, {Collective::AllGather, 1}, {Collective::ReduceScatter, 1}};

TEST(CallPlans, PutTheLeastPossibleOnEveryLinkOfEveryRank) {
  for (const int hosts : {2, 16}) {
    const HostTree tree(evenHosts(hosts, 8));
    for (const auto& [collective, phases] : kPhases) {
      for (int rank = 0; rank < tree.ranks(); ++rank) {
        SCOPED_TRACE(text("{} on rank {} of {} hosts", nameOf(collective), rank, hosts));
        const LinkLoads loads = loadsOf(shapeOf(collective, kGiB, tree.ranks(), DataType::Bfloat16), tree, rank);
        const std::size_t share = phases * kGiB / 8;
        for (const auto direction : {&LinkLoads::Load::out, &LinkLoads::Load::in}) {
          ASSERT_EQ(loads.local.*direction, share * 7);
          ASSERT_EQ(loads.network.*direction, share / hosts * (hosts - 1));
          ASSERT_LE(loads.staging.*direction, loads.network.*direction);
        }
        for (const int receiver : loads.receivers) ASSERT_EQ(receiver % 8, rank % 8) << "it leaves its rail";
      }
    }
  }
}

TEST(CallPlans, OfCollectivesFitTheMemoryThatIsReservedAtInit) {
  std::mt19937 random(3);
  for (int round = 0; round < 3000; ++round) {
    const int hosts = 2 + static_cast<int>(random() % (round % 10 == 0 ? 40 : 4));
    const HostTree tree(round % 2 == 0 ? evenHosts(hosts, 2 << random() % 3) : randomHosts(hosts, 3 * hosts, random));
    const auto anyRank = [&] { return static_cast<int>(random() % tree.ranks()); };
    constexpr std::array kKinds{Collective::AllReduce, Collective::Reduce,        Collective::Broadcast,
                                Collective::AllGather, Collective::ReduceScatter, Collective::AllToAll,
                                Collective::Gather,    Collective::Scan};
    constexpr std::array kTypes{DataType::Float32, DataType::Float16, DataType::Bfloat16, DataType::Int8};
    constexpr std::array kOps{ReduceOp::Sum, ReduceOp::Avg, ReduceOp::PreMulSum};
    const std::size_t bytes = (64 + random() % 64) * 64 * tree.ranks() << random() % 16;
    const Collective collective = kKinds.at(random() % kKinds.size());
    const DataType type = kTypes.at(random() % kTypes.size());
    Shape shape = shapeOf(collective, bytes, tree.ranks(), type, kOps.at(random() % kOps.size()));
    if (shape.hasRoot()) shape.peer = static_cast<std::int16_t>(anyRank());
    const int rank = anyRank();
    const CallPlan plan = planOf(shape, tree, rank);
    const std::size_t most = mostStagingBytes({tree, rank, true});
    ASSERT_LE(plan.depth * plan.stagingStride, most) << "round " << round << ": " << nameOf(collective);
    ASSERT_LE(plan.depth * plan.scratchStride, most) << "round " << round << ": " << nameOf(collective);
  }
}

TEST(CallPlans, SendNoMoreBetweenUnevenHostsThanMustGo) {
  std::mt19937 random(2);
  for (const int hosts : {2, 7, 40}) {
    const HostTree tree(randomHosts(hosts, 3 * hosts, random));
    const std::size_t bytes = tree.ranks() * kMiB;
    for (const auto& [collective, phases] : kPhases) {
      std::size_t sent = 0;
      for (int rank = 0; rank < tree.ranks(); ++rank)
        sent += loadsOf(shapeOf(collective, bytes, tree.ranks()), tree, rank, false).network.out;
      EXPECT_EQ(sent, phases * (hosts - 1) * bytes) << nameOf(collective);
    }
  }
}

TEST(CallPlans, KeepMessagesLargeAndRailsEvenInTheLargestJobs) {
  for (const int hosts : {2, 16, 128, 2048}) {
    const HostTree tree(evenHosts(hosts, 8));
    for (const Collective collective : {Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter}) {
      for (const bool onGpus : {false, true}) {
        SCOPED_TRACE(text("{} on {} hosts", nameOf(collective), hosts));
        const Shape shape = shapeOf(collective, 4 * kGiB, tree.ranks());
        for (const int rank : {0, tree.ranks() - 3}) {
          const CallPlan plan = planOf(shape, tree, rank, onGpus);
          EXPECT_GE(plan.smallestMessage, 256 * kKiB);
          EXPECT_EQ(LinkLoads(shape, plan).network.out, kPhases.at(collective) * kGiB / 2 / hosts * (hosts - 1));
        }
      }
    }
    EXPECT_GE(planOf(shapeOf(Collective::AllToAll, 4 * kGiB, tree.ranks()), tree, 1).smallestMessage, 256 * kKiB);
  }
}

TEST(CallPlans, OfARootedCallMoveTheBufferOnceThroughTheRootsHost) {
  for (const int hosts : {2, 3, 8, 40}) {
    for (const int ranksOnEach : {1, 4}) {
      const HostTree tree(evenHosts(hosts, ranksOnEach));
      for (const Collective collective : {Collective::Broadcast, Collective::Reduce}) {
        Shape shape = shapeOf(collective, 32 * kMiB, tree.ranks());
        shape.peer = static_cast<std::int16_t>(ranksOnEach);
        std::size_t bytes = 0;
        for (int rank = ranksOnEach; rank < 2 * ranksOnEach; ++rank) {
          const LinkLoads::Load load = loadsOf(shape, tree, rank, false).network;
          bytes += collective == Collective::Broadcast ? load.out : load.in;
        }
        EXPECT_EQ(bytes, shape.bytes) << nameOf(collective) << " on " << hosts << " hosts of " << ranksOnEach;
      }
    }
  }
}

TEST(CallPlans, OfAScanSendTheBufferOnceForEachRank) {
  const HostTree tree(evenHosts(40, 1));
  for (const Collective collective : {Collective::Scan, Collective::Exscan}) {
    for (int rank = 0; rank < tree.ranks(); ++rank)
      EXPECT_EQ(loadsOf(shapeOf(collective, kMiB, 40), tree, rank).network.out, rank < 39 ? kMiB : 0);
  }
}

TEST(CallPlans, SendPartialResultsWideOnlyWhereTheyCouldOverflow) {
  const HostTree tree(evenHosts(2, 2));
  const auto bytesSent = [&](DataType type, ReduceOp op) {
    return loadsOf({64, Collective::AllReduce, type, op}, tree, 0).network.out;
  };
  for (const auto& [type, bytes] : std::map<DataType, std::size_t>{
           {DataType::Bfloat16, 64}, {DataType::Float16, 128}, {DataType::Float8E5M2, 256}}) {
    EXPECT_EQ(bytesSent(type, ReduceOp::Sum), bytes) << nameOf(type);
  }
  for (const auto& [type, bytes] :
       std::map<DataType, std::size_t>{{DataType::Int8, 256}, {DataType::Uint32, 128}, {DataType::Int64, 128}}) {
    EXPECT_EQ(bytesSent(type, ReduceOp::Avg), bytes) << nameOf(type);
    EXPECT_EQ(bytesSent(type, ReduceOp::Sum), 64) << nameOf(type);
  }
}

TEST(CallPlans, OfAnAllReduceGrowWithTheLogarithmOfTheHosts) {
  for (const std::size_t bytes : {std::size_t{8}, 256 * kMiB}) {
    for (const auto& [hosts, levels] : std::map<int, int>{{16, 1}, {256, 2}, {2048, 3}}) {
      const Estimate cost =
          estimate({bytes, Collective::AllReduce, DataType::Float32, ReduceOp::Sum}, {hosts, 8, {1, 1}, {1, 1}});
      EXPECT_LE(cost.steps, 2 + 2 * levels);
      EXPECT_LE(cost.connections, 15 * levels);
      EXPECT_LE(cost.passMemoryBytes, std::min(64 * bytes + 8 * kKiB, 96 * kMiB));
    }
  }
}

// A gradient bucket is a round size plus a few biases.
TEST(CallPlans, OfGpusTakeOneStepAPassAtSizesThatAreNotRound) {
  for (const int ranksOnEach : {2, 4}) {
    const HostTree tree(evenHosts(2, ranksOnEach));
    const PlanContext context{.tree = tree, .rank = 1, .anyOnGpu = true, .collectiveSlotBytes = 4 * kMiB};
    for (const Collective collective : {Collective::AllReduce, Collective::AllGather, Collective::ReduceScatter}) {
      for (const std::size_t bytes : {64 * kMiB + 32 * kKiB, 100 * kMiB, 191 * kMiB + 512}) {
        const Shape shape = shapeOf(collective, bytes, tree.ranks());
        EXPECT_EQ(CallPlan(shape, context, Reach::Staging).chunks, 1) << describe(shape);
      }
    }
  }
}

TEST(CallPlans, KeepEnoughPassesUnderWayToFillALongLink) {
  const HostTree tree(evenHosts(2, 2));
  const Shape shape = shapeOf(Collective::AllReduce, kGiB, tree.ranks());
  for (const std::size_t bytesInFlight : {2 * kMiB, 25 * kMiB}) {
    const CallPlan plan(shape, {.tree = tree, .rank = 1, .anyOnGpu = false, .bytesInFlight = bytesInFlight},
                        Reach::Buffers);
    const std::size_t sentInPass = LinkLoads(shape, plan).network.out / plan.passes.count;
    EXPECT_GE(plan.depth * sentInPass, bytesInFlight);
    EXPECT_LE(plan.depth * sentInPass, 3 * bytesInFlight);
  }
}

// Takes every rank's steps with no data, under the strictest rules: a link holds kLinkDepth messages, a send ends only
// once its receive is queued, and a GPU rank starts a tick only when it can take all of it.
class DryRun {
 public:
  DryRun(const Shape& shape, const std::vector<int>& hostOfRank, bool anyOnGpu, std::mt19937& random)
      : tree_(hostOfRank) {
    std::map<int, std::size_t> slotBytesOfHost;
    const std::size_t bytesInFlight = random() % 2 * (random() % (16 * kMiB));
    const bool isLoopback = bytesInFlight == 0;
    for (int rank = 0; rank < tree_.ranks(); ++rank) {
      const std::size_t slotBytes = slotBytesOfHost.emplace(hostOfRank[rank], 64 * kKiB << random() % 6).first->second;
      const bool onGpu = anyOnGpu && random() % 2 == 0;
      ranks_.emplace_back(shape, PlanContext{tree_, rank, anyOnGpu, slotBytes, slotBytes, bytesInFlight, isLoopback},
                          onGpu);
    }
  }

  bool finishes() {
    for (bool moved = true; std::exchange(moved, false);) {
      for (int rank = 0; rank < tree_.ranks(); ++rank) {
        while (takeSteps(rank)) moved = true;
      }
    }
    return std::ranges::all_of(ranks_, [](const Rank& rank) { return rank.steps.done(); }) &&
           std::ranges::all_of(inLink_, [](const auto& link) { return link.second == 0; });
  }

 private:
  struct Rank {
    Rank(const Shape& shape, const PlanContext& context, bool isOnGpu)
        : plan(shape, context, isOnGpu ? Reach::Staging : Reach::Buffers), onGpu(isOnGpu) {}

    CallPlan plan;
    bool onGpu;
    Steps steps{plan};
    std::map<std::size_t, int> outstanding;  // By pass.
  };
  struct Queued {
    std::size_t bytes;
    std::size_t pass;
    int* outstanding;
  };
  using Pair = std::pair<int, int>;

  bool takeSteps(int rank) {
    Rank& own = ranks_[rank];
    std::map<Pair, int> uses;
    std::vector<std::pair<const PassStage*, std::size_t>> ended;
    Steps steps = own.steps;
    for (bool isFirst = true; !steps.done() && (isFirst || (own.onGpu && steps.tick() == own.steps.tick()));
         steps.next(), isFirst = false) {
      const PassStage& stage = own.plan.planOf(steps.pass()).stages[steps.stage()];
      if (stage.awaitsNetwork && own.outstanding[steps.pass()] != 0) return false;
      for (const Pair& link : linksOf(rank, stage, steps.chunk())) ++uses[link];
      if (steps.chunk() + 1 == own.plan.chunks) ended.emplace_back(&stage, steps.pass());
    }
    const auto isBlocked = [&](const auto& use) {
      return use.second > (use.first.first == rank ? kLinkDepth - inLink_[use.first] : inLink_[use.first]);
    };
    if (own.steps.done() || std::ranges::any_of(uses, isBlocked)) return false;
    for (const auto& [link, count] : uses) inLink_[link] += link.first == rank ? count : -count;
    for (const auto& [stage, pass] : ended) {
      for (const PlannedMessage& send : stage->sends)
        queue({rank, send.peer}, 0, {send.bytes, pass, &own.outstanding[pass]});
      for (const PlannedMessage& receive : stage->receives)
        queue({receive.peer, rank}, 1, {receive.bytes, pass, &own.outstanding[pass]});
    }
    own.steps = steps;
    return true;
  }

  std::set<Pair> linksOf(int rank, const PassStage& stage, std::size_t chunk) const {
    const int firstLeaf = tree_.children(0, tree_.ancestor(rank, 0)).first;
    std::set<Pair> links;
    for (const PlannedMove& move : stage.moves) {
      if (!ranks_[rank].plan.partOf(move, chunk)) continue;
      for (const Place& from : move.sources) {
        if (from.area == Place::Link) links.emplace(tree_.rankAt(firstLeaf + from.index), rank);
      }
      for (const Place& to : move.destinations) {
        if (to.area == Place::Link) links.emplace(rank, tree_.rankAt(firstLeaf + to.index));
      }
    }
    return links;
  }

  void queue(Pair connection, int end, const Queued& message) {
    auto& ends = queued_[connection];
    ++*ends[end].emplace_back(message).outstanding;
    if (ends[1 - end].empty()) return;
    EXPECT_EQ(ends[0][0].bytes, ends[1][0].bytes);
    EXPECT_EQ(ends[0][0].pass, ends[1][0].pass);
    for (std::deque<Queued>& messages : ends) {
      --*messages[0].outstanding;
      messages.pop_front();
    }
  }

  HostTree tree_;
  std::deque<Rank> ranks_;
  std::map<Pair, int> inLink_;
  std::map<Pair, std::array<std::deque<Queued>, 2>> queued_;
};

TEST(CallPlans, NeverDeadlockAndMatchTheirMessagesWhateverEachHostsSlots) {
  std::mt19937 random(3);
  for (const int hosts : {1, 2, 3, 5, 17, 35}) {
    for (int trial = 0; trial < (hosts < 10 ? 8 : 2); ++trial) {
      const std::vector<int> hostOfRank = randomHosts(hosts, hosts + 1 + static_cast<int>(random() % 9), random);
      const auto ranks = static_cast<int>(hostOfRank.size());
      for (const Collective collective : symbolic::allCollectives()) {
        const std::size_t bytes = trial % 4 == 3 ? 4 * ranks : random() % (32 * kMiB) * 4 * ranks / (hosts + 4);
        Shape shape = shapeOf(collective, bytes, ranks, trial % 2 == 0 ? DataType::Float16 : DataType::Float32);
        shape.bytes = roundUp(shape.bytes, 4);
        if (shape.hasRoot()) shape.peer = static_cast<std::int16_t>(random() % ranks);
        for (const bool anyOnGpu : {true, false}) {
          ASSERT_TRUE(DryRun(shape, hostOfRank, anyOnGpu, random).finishes())
              << describe(shape) << " on " << hosts << " hosts";
        }
      }
    }
  }
}

}  // namespace
}  // namespace tutti
