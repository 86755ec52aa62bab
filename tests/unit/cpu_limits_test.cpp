// Reading CPU quotas from made-up control groups, and which ranks they and the cores leave crowded.
#include "base/os/cpu_limits.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "plan/layout.h"

namespace tutti {
namespace {

using Millicores = std::vector<std::uint32_t>;

class ControlGroups : public testing::Test {
 protected:
  void SetUp() override { ASSERT_NE(mkdtemp(root_.data()), nullptr); }
  void TearDown() override { std::filesystem::remove_all(root_); }

  void write(const std::string& path, const std::string& content) const {
    std::filesystem::create_directories(std::filesystem::path(root_ + path).parent_path());
    std::ofstream(root_ + path) << content << '\n';
  }

  void joinVersion2(const std::string& group) const {
    write("/proc/self/cgroup", "0::" + group);
    write("/proc/self/mountinfo", "30 20 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate");
  }

  CpuQuotas quotas() const { return readCpuQuotas(root_); }

  Millicores millicores() const {
    Millicores found;
    for (const CpuQuota& quota : quotas()) {
      if (quota.millicores != 0) found.push_back(quota.millicores);
    }
    return found;
  }

 private:
  std::string root_ = testing::TempDir() + "tutti-cgroups-XXXXXX";
};

TEST_F(ControlGroups, Version2GivesEachQuotaThatIsTighterThanThoseAboveIt) {
  joinVersion2("/pod/box/job/task");
  write("/cg/pod/cpu.max", "400000 100000");
  write("/cg/pod/box/cpu.max", "max 100000");
  write("/cg/pod/box/job/cpu.max", "75000 50000");
  write("/cg/pod/box/job/task/cpu.max", "200000 100000");
  EXPECT_EQ(millicores(), (Millicores{4000, 1500}));
}

TEST_F(ControlGroups, TheTightestOfManyQuotasIsKept) {
  joinVersion2("/a/b/c/d");
  int cores = 5;
  for (const std::string group : {"", "/a", "/a/b", "/a/b/c", "/a/b/c/d"}) {
    write("/cg" + group + "/cpu.max", std::to_string(1000 * cores--) + " 1000");
  }
  EXPECT_EQ(millicores(), (Millicores{5000, 4000, 1000}));
}

TEST_F(ControlGroups, SiblingsShareOnlyTheirParentsQuota) {
  write("/cg/pod/cpu.max", "300000 100000");
  write("/cg/pod/a/cpu.max", "200000 100000");
  write("/cg/pod/b/cpu.max", "200000 100000");
  joinVersion2("/pod/a");
  const CpuQuotas first = quotas();
  joinVersion2("/pod/b");
  EXPECT_EQ(first[0].group, quotas()[0].group);
  EXPECT_NE(first[1].group, quotas()[1].group);
}

TEST_F(ControlGroups, Version1IsFoundInAContainerThatMountsOnlyItsOwnGroup) {
  write("/proc/self/cgroup", "5:cpuset:/other\n4:cpu,cpuacct:/docker/my box/job\n0::/");
  write("/proc/self/mountinfo",
        "30 20 0:26 / /unified rw - cgroup2 cgroup2 rw\n"
        "31 20 0:28 /docker/my\\040box /cpu\\040time ro master:9 - cgroup cgroup rw,cpu,cpuacct\n"
        "32 20 0:27 / /cpuset rw - cgroup cgroup rw,cpuset\n"
        "33 20 0:28 /docker/my /elsewhere ro - cgroup cgroup rw,cpu,cpuacct");
  write("/cpu time/cpu.cfs_quota_us", "250000");
  write("/cpu time/cpu.cfs_period_us", "100000");
  write("/cpu time/job/cpu.cfs_quota_us", "-1");
  write("/cpu time/job/cpu.cfs_period_us", "100000");
  EXPECT_EQ(millicores(), Millicores{2500});
}

TEST_F(ControlGroups, WhatCannotBeReadIsNoQuota) {
  EXPECT_EQ(millicores(), Millicores{});
  joinVersion2("/");
  for (const char* content : {"", "nonsense", "100000", "100000 0"}) {
    write("/cg/cpu.max", content);
    EXPECT_EQ(millicores(), Millicores{}) << content;
  }
  write("/cg/cpu.max", "100000 100000");
  EXPECT_EQ(millicores(), Millicores{1000});
  joinVersion2("/../outside");
  EXPECT_EQ(millicores(), Millicores{});
}

PeerInfo placeOn(std::uint64_t machine, int cores, const CpuQuotas& quotas = {}) {
  PeerInfo peerInfo{.host = machine, .machine = machine, .cores = {}, .cpuQuotas = quotas};
  for (int core = 0; core < cores; ++core) peerInfo.cores.set(core);
  return peerInfo;
}

std::vector<Crowding> crowdingOf(const std::vector<PeerInfo>& peerInfos) {
  const Layout layout(peerInfos);
  std::vector<Crowding> all(peerInfos.size());
  for (int rank = 0; rank < layout.ranks(); ++rank) all[rank] = layout.crowdingOf(rank);
  EXPECT_EQ(layout.crowded(), all != std::vector(all.size(), Crowding::None));
  return all;
}

TEST(Crowding, OfOneMachineLeavesTheOthersSpinning) {
  using enum Crowding;
  EXPECT_EQ(crowdingOf({placeOn(1, 1), placeOn(2, 2), placeOn(1, 1), placeOn(2, 2)}),
            (std::vector{SharedCores, None, SharedCores, None}));
}

TEST(Crowding, CountsTheRanksThatDrawOnEachQuota) {
  using enum Crowding;
  const auto under = [](CpuQuota outer, CpuQuota inner = {}) { return placeOn(1, 64, {outer, inner}); };
  EXPECT_EQ(crowdingOf({under({7, 2000}), under({7, 2000})}), (std::vector{None, None}));
  EXPECT_EQ(crowdingOf({under({7, 1999}), under({7, 1999}), under({})}), (std::vector{OverQuota, OverQuota, None}));
  EXPECT_EQ(crowdingOf({under({7, 1000}), under({8, 1000})}), (std::vector{None, None}));
  EXPECT_EQ(crowdingOf({under({7, 1500}, {8, 1000}), under({7, 1500}, {9, 1000})}),
            (std::vector{OverQuota, OverQuota}));
  EXPECT_EQ(crowdingOf({under({7, 4000}, {8, 500}), under({7, 4000})}), (std::vector{OverQuota, None}));
  EXPECT_EQ(crowdingOf({under({7, 1000}), placeOn(2, 64, {{{7, 1000}}})}), (std::vector{None, None}));
}

TEST(Crowding, IgnoresAQuotaThatTheCoresCannotUseUp) {
  EXPECT_EQ(crowdingOf(std::vector(3, placeOn(1, 2, {{{7, 2000}}}))), std::vector(3, Crowding::SharedCores));
}

}  // namespace
}  // namespace tutti
