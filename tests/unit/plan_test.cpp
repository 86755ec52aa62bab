#include <gtest/gtest.h>

#include "base/error.h"
#include "plan/copy_reduce.h"
#include "plan/layout.h"
#include "symbolic.h"

namespace tutti::symbolic {
namespace {

constexpr std::array kCollectives = {Collective::AllReduce, Collective::Reduce,    Collective::ReduceScatter,
                                     Collective::Broadcast, Collective::AllGather, Collective::AllToAll,
                                     Collective::Gather,    Collective::Scatter};

// Tiny slots make small messages take many passes.
LinkGeometry tinyFabric(int ranks, bool sharesSlots, std::size_t wholeMessageBytes) {
  return {ranks, 256, 256, sharesSlots ? 384U : 0U, wholeMessageBytes, 128, 2};
}

TEST(Schedules, GiveEveryByteItsRanksInOrderWithoutDeadlock) {
  std::mt19937 random(1);
  for (const int ranks : {2, 3, 4, 5, 6, 7, 8, 9, 13, 16, 33, 64}) {
    for (const Collective collective : kCollectives) {
      for (int trialNumber = 0; trialNumber < (ranks < 16 ? 24 : 4); ++trialNumber) {
        Shape shape{0, collective, DataType::Uint8, ReduceOp::Sum, false, static_cast<std::int16_t>(random() % ranks)};
        const bool hasBlocks = copyReduceCount(shape, ranks) > 1;
        const std::size_t most = hasBlocks ? 16000 / ranks : std::min(2000 * ranks, 20000);
        shape.bytes = 1 + random() % (trialNumber % 3 == 2 ? 300 : most);
        const Trial trial{shape, tinyFabric(ranks, trialNumber % 2 == 0, trialNumber % 8 < 6 ? 200 : 3000),
                          random() % 2 == 0};
        ASSERT_EQ(verify(trial, schedulesFor(trial), random), "");
      }
    }
  }
}

TEST(Schedules, TheVerifierFindsPlantedFaults) {
  std::mt19937 random(2);
  Trial trial{{9000, Collective::AllReduce, DataType::Uint8, ReduceOp::Sum}, tinyFabric(3, false, 200)};
  const auto faultAfter = [&](auto damage) {
    std::vector<Schedule> schedules = schedulesFor(trial);
    damage(schedules[1]);
    return verify(trial, schedules, random);
  };
  EXPECT_EQ(faultAfter([](Schedule&) {}), "");
  EXPECT_TRUE(faultAfter([](Schedule& one) { one.stages[1].from.parted = false; }).starts_with("a fold is not"));
  EXPECT_TRUE(faultAfter([](Schedule& one) { one.stages[1].to.local = false; }).starts_with("a wrong output"));
  trial.linkDepth = 2;
  EXPECT_TRUE(faultAfter([](Schedule&) {}).starts_with("deadlock"));
}

TEST(Schedules, CoverCountsPastFourGibibytes) {
  const Shape shape{(std::size_t{1} << 33) + 4, Collective::AllReduce, DataType::Float32, ReduceOp::Sum};
  std::size_t covered = 0;
  for (int rank = 0; rank < 3; ++rank) {
    const Schedule schedule = scheduleFor(shape, rank, {3, 1 << 20, 1 << 20, 0, 1024, 1024, 1});
    for (std::size_t pass = 0; pass < schedule.passes; ++pass) {
      const Step step = schedule.step(schedule.stages[1], pass, rank);
      ASSERT_EQ(step.outputOffset, covered);
      covered += step.bytes;
    }
  }
  EXPECT_EQ(covered, shape.bytes);
}

TEST(Crossings, WriteEachOutputBlockOnceFromTheRightInputs) {
  for (const int ranks : {1, 2, 5, 32}) {
    for (const Collective collective : kCollectives) {
      const Shape shape{.bytes = 1, .collective = collective, .peer = static_cast<std::int16_t>(ranks / 2)};
      std::vector<std::vector<Symbol>> outputs(ranks);
      for (int rank = 0; rank < ranks; ++rank) outputs[rank].resize(extentOf(shape, rank, ranks).outputBlocks);
      for (int index = 0; index < copyReduceCount(shape, ranks); ++index) {
        const CopyReduceOp copyReduce = copyReduceOf(shape, ranks, index);
        for (int to = 0; to < copyReduce.destinationCount; ++to) {
          Symbol& written = outputs.at(copyReduce.firstDestination + to).at(copyReduce.outputBlock);
          ASSERT_EQ(written.count, 0);
          written = {static_cast<std::uint32_t>(copyReduce.inputBlock),
                     static_cast<std::int16_t>(copyReduce.firstSource),
                     static_cast<std::int16_t>(copyReduce.sourceCount)};
        }
      }
      for (int rank = 0; rank < ranks; ++rank) {
        for (std::size_t block = 0; block < outputs[rank].size(); ++block) {
          ASSERT_TRUE(outputs[rank][block] == expectedOutput(shape, ranks, rank, block)) << describe(shape);
        }
      }
    }
  }
}

std::vector<PeerInfo> onGpus(const std::vector<std::uint8_t>& gpus) {
  std::vector<PeerInfo> peerInfos;
  peerInfos.reserve(gpus.size());
  for (const std::uint8_t gpu : gpus) {
    peerInfos.push_back({.onGpu = true, .multiprocessors = 132, .mostBlocks = 1024, .gpu = {gpu}, .cores = 1});
  }
  return peerInfos;
}

TEST(Layouts, ChooseThePathFromHowGpusAreShared) {
  EXPECT_EQ(Layout(onGpus({7, 7, 7})).gpuPath(), GpuPath::Shared);
  EXPECT_EQ(Layout(onGpus({0, 1, 2})).gpuPath(), GpuPath::Peer);
  EXPECT_EQ(Layout(onGpus({0, 1, 1})).gpuPath(), GpuPath::Paced);
}

TEST(Layouts, FollowTheMostCautiousRank) {
  std::vector<PeerInfo> peerInfos = onGpus({0, 1, 2});
  peerInfos[2].peerAccessAllowed = false;
  peerInfos[1].mostBlocks = 3;
  EXPECT_EQ(Layout(peerInfos).gpuPath(), GpuPath::Staged);
  EXPECT_EQ(Layout(peerInfos).residentBlocks(), 3);

  peerInfos = onGpus({0, 0, 0, 0});
  peerInfos[3].forcedPath = GpuPath::Peer;
  EXPECT_EQ(Layout(peerInfos).gpuPath(), GpuPath::Peer);
  EXPECT_EQ(Layout(peerInfos).residentBlocks(), 132 / 4);
}

TEST(Layouts, RefuseWhatNoPathServes) {
  EXPECT_THROW(Layout(onGpus(std::vector<std::uint8_t>(kMaxRanksOnOneGpu + 1))), Error);
  std::vector<PeerInfo> peerInfos = onGpus({0, 0});
  peerInfos[1].onGpu = false;
  EXPECT_FALSE(Layout{peerInfos}.isUniform());
  EXPECT_THROW(Layout(std::vector<PeerInfo>(kMaxRanksOnOneHost + 1)), Error);
}

}  // namespace
}  // namespace tutti::symbolic
