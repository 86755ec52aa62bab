// Which NIC and NUMA node each rank takes, on a machine that exists only in a /sys of the test's making.
#include <sched.h>

#include <filesystem>
#include <fstream>

#include "harness/hosts.h"
#include "harness/log.h"

namespace faults {
namespace {

constexpr int kRails = 8;

// Two NUMA nodes with two PCIe switches each. A switch has two of the simulator's GPUs, and two NICs whose names are in
// the opposite order to the GPUs'. Each node has one core.
struct FakeSys {
  static std::string nicFolder(int nic) { return deviceFolder(kRails - 1 - nic, "5200"); }

  static std::string deviceFolder(int slot, const std::string& domain) {
    const std::string root = std::to_string(1 + slot / 2);
    return "/sys/devices/pci0000:" + root + "0/0000:" + root + "0:01.0/0000:" + root + "1:00.0/0000:" + root + "2:0" +
           std::to_string(slot) + ".0/" + domain + ":0" + std::to_string(slot + 1) + ":00.0";
  }

  static void write(const std::filesystem::path& file, const std::string& line) {
    std::filesystem::create_directories(file.parent_path());
    CHECK(!!(std::ofstream(file) << line << '\n'));
  }

  static void make(std::array<int, 2> cores) {
    std::filesystem::create_directories("/sys/bus/pci/devices");
    for (const int node : {0, 1}) {
      std::string mask = std::to_string(1 << cores[node] % 4) + std::string(cores[node] % 32 / 4, '0');
      for (int word = 0; word < cores[node] / 32; ++word) mask += ",0";
      write("/sys/devices/system/node/node" + std::to_string(node) + "/cpumap", mask);
    }
    for (int slot = 0; slot < kRails; ++slot) {
      const std::filesystem::path gpu = deviceFolder(slot, "5100");
      const std::filesystem::path nic = deviceFolder(slot, "5200");
      write(gpu / "class", "0x030200");
      write(gpu / "vendor", "0x10de");
      write(nic / "class", "0x020700");
      write(gpu.parent_path().parent_path() / "numa_node", std::to_string(slot / 4));
      for (const auto& device : {gpu, nic})
        std::filesystem::create_symlink(device, "/sys/bus/pci/devices" / device.filename());
      const std::string name = "mlx5_" + std::to_string(kRails - 1 - slot);
      write("/sys/class/infiniband/" + name + "/ports/1/state", "4: ACTIVE");
      write("/sys/class/infiniband/" + name + "/ports/1/rate", "400 Gb/sec (4X NDR)");
      std::filesystem::create_symlink(nic, "/sys/class/infiniband/" + name + "/device");
    }
  }
};

cpu_set_t affinityOf(pid_t thread) {
  cpu_set_t cores;
  CHECK(sched_getaffinity(thread, sizeof cores, &cores) == 0);
  return cores;
}

std::array<int, 2> twoCores() {
  const cpu_set_t allowed = affinityOf(0);
  skipUnless(CPU_COUNT(&allowed) >= 2, "two NUMA nodes need two cores");
  std::array<int, 2> cores{};
  for (int core = 0, found = 0; found < 2; ++core) {
    if (CPU_ISSET(core, &allowed)) cores[found++] = core;
  }
  return cores;
}

// A host of 8 ranks, and one more rank on a pretend host.
struct RailedHost : Cluster {
  RailedHost() : Cluster(1, kRails + 1, kUnplugged) {
    mountOwnSys();
    job.run([nodeCores = cores](Rank& rank) {
      CHECK(std::system("mount -t tmpfs none /sys") == 0);
      FakeSys::make(nodeCores);
      std::string devices;
      for (int nic = 0; nic < kRails; ++nic) devices += (nic == 0 ? "" : ",") + FakeSys::nicFolder(nic);
      rank.set("STRICT_NET_DEVICES", devices.c_str());
    });
    setIn(job[kRails], "NCCL_HOSTID", "other");
    logToErrors(job);
  }

  void usePlugin() const { job.set("NCCL_NET_PLUGIN", PLUGIN_FOLDER "/libnccl-net-v12.so"); }

  void useTopologyFile(std::string (*contents)()) const {
    job.run([contents](Rank& rank) {
      FakeSys::write("/sys/topo.xml", R"(<system version="1">)" + contents() + "</system>");
      rank.set("NCCL_TOPO_FILE", "/sys/topo.xml");
    });
  }

  int nicOf(int rank) const {
    const std::string log = job[rank].errors();
    CHECK_CONTAINS(log, " takes NIC ");
    return std::stoi(log.substr(log.rfind(" takes NIC ") + 11));
  }

  std::array<int, 2> cores = twoCores();
};

FAULT_TEST(Rails, OfCpuRanksAreAllUsedOnceAndAreOnTheNodeOfARankThatIsBound) {
  skipUnless(!options().gpu(), "it is for CPU ranks");
  RailedHost host;
  host.usePlugin();
  host.job.join();
  host.job.checkWorks();
  for (int rank = 0; rank < kRails; ++rank) {
    CHECK_EQUAL(host.nicOf(rank), rank);
    CHECK_CONTAINS(host.job[rank].errors(), "connects through device " + std::to_string(rank));
  }
  // The ranks alternate between the nodes. Node 0 has NICs 4 to 7.
  host.job.run([cores = host.cores](Rank& rank) {
    cpu_set_t one{};
    CPU_SET(cores[rank.index % 2], &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
  });
  CHECK_ALL(host.job.run(kSplitWhole), ncclSuccess);
  for (int rank = 0; rank < kRails; ++rank) CHECK_EQUAL(host.nicOf(rank), (rank % 2 == 0 ? 4 : 0) + rank / 2);
}

// UCX has no such adapters, and its error shows what it was given.
FAULT_TEST(Rails, GiveUcxOnePortEachWithNcclsFabricSettings) {
  skipUnless(!options().gpu(), "it is for CPU ranks");
  RailedHost host;
  host.job.set("NCCL_NET", "UCX");
  host.job.set("NCCL_IB_HCA", "^=mlx5_0,mlx5_1:1,mlx5_2:2,mlx5_3:1:0,mlx5_4:");
  host.job.set("NCCL_IB_SL", "3");
  for (const Outcome& outcome : host.job.tryToJoin()) CHECK(outcome.failed());
  const std::array<std::string, 4> allowed = {"mlx5_2", "mlx5_5", "mlx5_6", "mlx5_7"};
  for (int rank = 0; rank < kRails; ++rank) {
    CHECK_CONTAINS(host.job[rank].errors(), " of 4: " + allowed[rank % 4]);
    CHECK_CONTAINS(host.job[rank].errors(), "using UCX_IB_SL=3");
  }
}

FAULT_TEST(Rails, OfGpuRanksAreBesideTheirGpusInEveryCommunicator) {
  skipUnless(options().memory == "sim" && std::getenv("SIMULATE_GPUS") != nullptr, "it needs 8 simulated GPUs");
  RailedHost host;
  const Job& job = host.job;
  host.usePlugin();
  const cpu_set_t before = affinityOf(job[0].pid());
  const auto gpuOf = [](int rank) { return rank * 3 % kRails; };
  for (int rank = 0; rank < job.size(); ++rank)
    job[rank].run([gpu = gpuOf(rank)](Rank& own) { own.backend.chooseDevice(gpu); });
  job.join();
  std::set<int> nics;
  for (int rank = 0; rank < kRails; ++rank) {
    nics.insert(host.nicOf(rank));
    CHECK_EQUAL(host.nicOf(rank) / 2, (kRails - 1 - gpuOf(rank)) / 2);
    int bound = 0;
    const std::string tasks = "/proc/" + std::to_string(job[rank].pid()) + "/task/";
    for (const std::string& thread : namesIn(tasks)) {
      const std::string name = linesOf(tasks + thread + "/comm").at(0);
      if (name != "tutti-proxy" && name != "tutti-net") continue;
      const cpu_set_t cores = affinityOf(std::stoi(thread));
      CHECK(CPU_COUNT(&cores) == 1 && CPU_ISSET(host.cores[gpuOf(rank) / 4], &cores));
      ++bound;
    }
    CHECK(bound >= 2);
    const cpu_set_t after = affinityOf(job[rank].pid());
    CHECK(CPU_EQUAL(&before, &after));
  }
  CHECK_EQUAL(std::ssize(nics), kRails);

  const int nic = host.nicOf(5);
  job[5].forgetErrors();
  job.run([](Rank& rank) {
    MUST(ncclCommSplit(rank.comm, rank.index == 5 || rank.index == kRails ? 0 : NCCL_SPLIT_NOCOLOR, 0, &rank.second,
                       nullptr));
  });
  CHECK_EQUAL(host.nicOf(5), nic);
}

// The only NIC is on the switch of GPUs 0 and 1. GPUs 2 and 3 are on another switch of its NUMA node.
FAULT_TEST(Rails, OfGpuRanksHaveGpuDirectOnlyWithinTheLevel) {
  skipUnless(options().memory == "sim" && std::getenv("SIMULATE_GPUS") != nullptr, "it needs 8 simulated GPUs");
  for (const auto& [level, nearGpus] : {std::pair{"", 2}, {"PHB", 4}}) {
    RailedHost host;
    host.usePlugin();
    host.job.run([](Rank& rank) { rank.set("STRICT_NET_DEVICES", FakeSys::nicFolder(kRails - 1).c_str()); });
    host.job.set("NCCL_NET_GDR_LEVEL", level);
    for (int rank = 0; rank < kRails; ++rank) host.job[rank].run([rank](Rank& own) { own.backend.chooseDevice(rank); });
    host.job.join();
    for (int rank = 0; rank < kRails; ++rank) {
      CHECK_CONTAINS(host.job[rank].errors(), rank < nearGpus ? "pins GPU memory" : "the NIC is further from the GPU");
    }
  }
}

std::string busIdOf(const std::filesystem::path& folder) { return "<pci busid=\"" + folder.filename().string() + '"'; }

// As aws-ofi-nccl writes it: switches and NICs, and no GPU.
std::string nicsAlone() {
  std::string xml;
  for (int slot = 0; slot < kRails; ++slot) {
    const std::filesystem::path nic = FakeSys::deviceFolder(slot, "5200");
    if (slot % 4 == 0) xml += R"(<cpu host_hash="0x1f" numaid=")" + std::to_string(slot / 4) + "\">";
    if (slot % 2 == 0) xml += busIdOf(nic.parent_path().parent_path()) + ">";
    xml += busIdOf(nic) + R"( link_speed="32 GT/s PCIe" link_width="16"/>)";
    xml += slot % 4 == 3 ? "</pci></cpu>" : slot % 2 == 1 ? "</pci>" : "";
  }
  return xml;
}

// It does not say that they are GPUs, and has each on the other node than /sys.
std::string busIdsAlone() {
  std::string xml;
  for (int slot = 0; slot < kRails; ++slot) {
    if (slot % 4 == 0) xml += "<cpu numaid=\"" + std::to_string(1 - slot / 4) + "\">";
    xml += busIdOf(FakeSys::deviceFolder(slot, "5100")) + (slot % 4 == 3 ? "/></cpu>" : "/>");
  }
  return xml;
}

FAULT_TEST(Rails, OfGpuRanksFollowATopologyFileThatLeavesThingsOut) {
  skipUnless(options().memory == "sim" && std::getenv("SIMULATE_GPUS") != nullptr, "it needs 8 simulated GPUs");
  for (const auto contents : {nicsAlone, busIdsAlone}) {
    RailedHost host;
    host.usePlugin();
    host.useTopologyFile(contents);
    for (int rank = 0; rank < host.job.size(); ++rank)
      host.job[rank].run([gpu = rank % kRails](Rank& own) { own.backend.chooseDevice(gpu); });
    host.job.join();
    std::set<int> nics;
    for (int rank = 0; rank < kRails; ++rank) {
      nics.insert(host.nicOf(rank));
      if (contents == nicsAlone) CHECK_EQUAL(host.nicOf(rank) / 2, (kRails - 1 - rank) / 2);
      const int node = contents == nicsAlone ? rank / 4 : 1 - rank / 4;
      CHECK_CONTAINS(host.job[rank].errors(), "takes NUMA node " + std::to_string(node));
    }
    CHECK_EQUAL(std::ssize(nics), kRails);
  }
}

}  // namespace
}  // namespace faults
