#include "topo/log/advice.h"

#include "base/text.h"

namespace tutti::cli::topo {
namespace {

constexpr std::string_view kP2pLevel = "NCCL_P2P_LEVEL";
constexpr std::string_view kGdrLevel = "NCCL_NET_GDR_LEVEL";
constexpr const char* kLogMore = "Run with NCCL_DEBUG_SUBSYS=INIT,ENV,NET to log which NICs have GPU RDMA.";

// The versions in which NCCL's rules changed.
constexpr int kNamedLevels = 20600;
constexpr int kDmaBuf = 21300;
constexpr int kAmpereSendsWithGdr = 21900;
constexpr int kHexadecimalNics = 22100;
constexpr int kLogsP2pDisable = 22300;

// A log gives a distance as a number, which counts into the kinds of path that its version has.
struct PathKinds {
  int since;
  std::string_view names;
};
constexpr std::array kPathKinds{PathKinds{22705, "LOC NVL NVB C2C PIX PXB P2C PXN PHB SYS"},
                                PathKinds{22700, "LOC NVL NVB C2C PIX PXB PXN P2C PHB SYS"},
                                PathKinds{22600, "LOC NVL NVB C2C PIX PXB PXN PHB SYS"},
                                PathKinds{21200, "LOC NVL NVB PIX PXB PXN PHB SYS"},
                                PathKinds{20800, "LOC NVL NVB PIX PXB PHB SYS"},
                                PathKinds{kNamedLevels, "LOC NVL PIX PXB PHB SYS"},
                                PathKinds{1, "PIX PXB PHB NODE SYS"}};
// Before levels had names, each was a number that counts into these.
constexpr std::array<std::string_view, 6> kNumberedLevels{"LOC", "PIX", "PXB", "PHB", "NODE", "SYS"};
constexpr std::array<std::string_view, 11> kNearestFirst{"LOC", "NVL", "NVB", "C2C",  "PIX", "PXB",
                                                         "P2C", "PXN", "PHB", "NODE", "SYS"};

// False if the first is empty, as an unset level is.
bool isNearer(std::string_view kind, std::string_view than) {
  return std::ranges::find(kNearestFirst, kind) < std::ranges::find(kNearestFirst, than);
}

int versionNumber(std::string_view version) {
  Scanner scanner(version);
  int number = 0;
  for (int part = 0; part < 3; ++part, scanner.word(".")) {
    int value = 0;
    scanner.rank(value, 100);
    number = number * 100 + value;
  }
  return number;
}

Diagnosis switchedOff(std::string_view name, std::string_view value, std::string_view what) {
  return {text("{}={} turns {} off.", name, value, what), text("Unset {}.", name)};
}

Diagnosis ofSockets(const Clues& clues) {
  const bool asked = equalIgnoringCase(clues.setting("NCCL_NET"), "Socket");
  if (clues.setting("NCCL_IB_DISABLE") == "1") {
    return {"NCCL_IB_DISABLE=1 turns RDMA off.", text("Unset NCCL_IB_DISABLE{}.", asked ? " and NCCL_NET" : "")};
  }
  if (asked) return {"NCCL_NET=Socket asks for TCP.", "Unset NCCL_NET."};
  if (clues.has(Hint::NoVerbs)) {
    return {"TCP sockets are used, because libibverbs could not be loaded.", "Install rdma-core in the job's image."};
  }
  if (const std::string filter = clues.setting("NCCL_IB_HCA"); !filter.empty() && clues.has(Hint::NoRdmaDevice)) {
    return {text("TCP sockets are used, because no active RDMA port matches NCCL_IB_HCA={}.", filter),
            "Compare it with `ibv_devinfo` in the job's container, or unset it."};
  }
  return {
      clues.has(Hint::NoRdmaDevice) ? "TCP sockets are used, because no RDMA device was found."
                                    : "TCP sockets are used, not RDMA.",
      text("If the hosts have InfiniBand, RoCE or EFA, give the container /dev/infiniband and the vendor's "
           "libraries or plugin, and check `ibv_devinfo`.{}",
           clues.setting("NCCL_SOCKET_IFNAME").empty() ? " If not, name the fastest interface in NCCL_SOCKET_IFNAME."
                                                       : "")};
}

Diagnosis ofTuttisRdma(const Clues& clues) {
  if (clues.setting("TUTTI_GPU_DIRECT") == "0") return {"TUTTI_GPU_DIRECT=0 turns GPUDirect off.", "Unset it."};
  if (clues.has(Hint::GpuDirectIsOff)) {
    return {"Tutti found at start-up that this rank or a peer cannot use GPUDirect.",
            "The log's lines that start with \"GPUDirect is off\" say why."};
  }
  if (clues.has(Hint::CannotRegisterGpuMemory)) {
    return {"The transport could not register GPU memory.",
            "Check that the NIC's driver can reach GPU memory, as it does with nvidia-peermem."};
  }
  return {"No collective used GPUDirect: all were small, or the transport or the GPU lacks it.",
          "Run a large all-reduce with TUTTI_GPU_DIRECT unset, and the log will say which."};
}

// Empty if the host has only one NIC.
std::string nearerNicAdvice(const Clues& clues, const NicId& nic) {
  if (const std::string filter = clues.setting("NCCL_IB_HCA"); !filter.empty())
    return text(" Check in `tutti topo` that NCCL_IB_HCA={} includes the NIC nearest to each GPU.", filter);
  const auto nics = std::ranges::count(clues.nicNames, nic.first, [](const auto& known) { return known.first.first; });
  return nics == 1 ? "" : " `tutti topo` shows which GPUs have a NIC on their own PCIe switch.";
}

}  // namespace

LinkDiagnoser::LinkDiagnoser(const Job& job, const Communicator& communicator)
    : records_(job.records()),
      communicator_(communicator),
      version_(records_.library == "Tutti" ? 0 : versionNumber(records_.version)) {
  if (communicator.poorLinks() == 0) return;
  for (const RankLocation& location : communicator.locations) {
    if (const Clues* own = job.cluesOf(location.member)) clues_[location.host].merge(*own);
  }
  for (const Link& link : communicator.links) {
    someP2p_ |= link.route.transport == Transport::P2p;
    if (!link.route.gdr) continue;
    for (const Fact* fact : link.facts) {
      hostsWithGdr_.insert(communicator.hostOf(fact->writer()));
      if (fact->receiving) gdrReceivers_.emplace(fact->writer(), records_.vias[fact->via].nic.second);
    }
  }
}

Diagnosis LinkDiagnoser::diagnose(const Link& link) const {
  return link.route.transport == Transport::Shm ? ofShm(cluesOf(link.source)) : ofNetwork(link);
}

const Clues& LinkDiagnoser::cluesOf(int rank) const {
  static const Clues kNone;
  const auto found = clues_.find(communicator_.hostOf(rank));
  return found != clues_.end() ? found->second : kNone;
}

// The furthest kind of path that a setting allows, or nothing if it is not set.
std::string_view LinkDiagnoser::levelOf(const Clues& clues, std::string_view name) const {
  const std::string value = clues.setting(name);
  if (int number = 0; Scanner(value).rank(number)) return kNumberedLevels[std::min(number, 5)];
  const auto* known = std::ranges::find_if(kNearestFirst, [&](auto kind) { return equalIgnoringCase(kind, value); });
  return known != kNearestFirst.end() ? *known : "";
}

std::string LinkDiagnoser::levelSetting(std::string_view name, std::string_view level) const {
  if (!isBefore(kNamedLevels)) return text("{}={}", name, level);
  return text("{}={}", name, std::ranges::find(kNumberedLevels, level) - kNumberedLevels.begin());
}

// For when the distance is not known. The level must be unset or below SYS. No default is below PXB.
std::string LinkDiagnoser::raiseLevel(const Clues& clues, std::string_view name) const {
  const std::string_view level = levelOf(clues, name);
  const std::string furthest = levelSetting(name, "SYS");
  if (isNearer(level, "PXB")) return text("Unset it. If that is not enough, measure with {}.", furthest);
  // P2P within a socket is some versions' default.
  if (name == kP2pLevel || level == "PHB" || level == "NODE") return text("Measure with {}.", furthest);
  return text("Measure with {}, or with {} if the NIC is on another CPU.", levelSetting(name, "PHB"), furthest);
}

std::string LinkDiagnoser::peerAccessAdvice() const {
  return records_.library == "RCCL"
             ? "Look at `rocm-smi --showtopoaccess`, and check the IOMMU and PCIe ACS."
             : "Look at `nvidia-smi topo -p2p r`. GeForce cards have no P2P; on others, check the IOMMU and PCIe ACS.";
}

Diagnosis LinkDiagnoser::ofShm(const Clues& clues) const {
  const bool tutti = records_.library == "Tutti";
  Diagnosis refused{"The driver says that these GPUs cannot reach each other's memory.", peerAccessAdvice()};
  if (clues.has(Hint::P2pUnsupported)) return refused;
  if (clues.setting("NCCL_P2P_DISABLE") == "1") return switchedOff("NCCL_P2P_DISABLE", "1", "P2P");
  if (clues.setting("TUTTI_GPU_PATH") == "staged") {
    return {"TUTTI_GPU_PATH=staged asks for host memory.", "Unset TUTTI_GPU_PATH."};
  }
  const std::string_view level = levelOf(clues, kP2pLevel);
  const std::string given = clues.setting(kP2pLevel);
  if (given == "LOC" && !tutti && version_ < kLogsP2pDisable) {
    return {
        "P2P is turned off by NCCL_P2P_DISABLE=1 or by NCCL_P2P_LEVEL=LOC. Up to 2.22 the log shows both as the "
        "second, and the first wins.",
        "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL."};
  }
  if (level == "LOC") return switchedOff(kP2pLevel, given, "P2P");
  if (clues.has(Hint::PeerUnreachable) && (level.empty() || level == "SYS")) return refused;
  if (level == "SYS") {
    return {text("{}={} already allows any distance, so the driver probably refuses P2P between these GPUs.", kP2pLevel,
                 given),
            peerAccessAdvice()};
  }
  const std::string raise = raiseLevel(clues, kP2pLevel) + " P2P through some CPUs is slower than SHM.";
  if (!level.empty()) return {text("{}={} forbids P2P between GPUs that are further apart.", kP2pLevel, given), raise};
  if (tutti && !clues.setting("NCCL_TOPO_FILE").empty()) {
    return {"NCCL_TOPO_FILE puts a CPU between some of these GPUs.", "Unset it, or measure with NCCL_P2P_LEVEL=SYS."};
  }
  if (tutti) {
    return {text("Some of these GPUs meet only at a CPU{}, so Tutti uses host memory for all of them.",
                 communicator_.hosts > 1 ? ", or their host also has CPU ranks" : ""),
            "Make the communicator of near GPUs (`tutti topo`). " + raise};
  }
  if (someP2p_) {
    return {"Other pairs have P2P, so these GPUs are probably on different PCIe switches or CPUs.",
            "Put ranks that talk most on near GPUs (`tutti topo`). " + raise};
  }
  return {"No pair has P2P: the GPUs meet only at a CPU, or do not support it.",
          text("{} If they support it: {}", peerAccessAdvice(), raise)};
}

Diagnosis LinkDiagnoser::ofNetwork(const Link& link) const {
  // Fewer rules apply to a receive than to a send, so what stops a receive is to be put right first.
  const auto receive = std::ranges::find_if(link.facts, [](const Fact* fact) { return fact->receiving; });
  const Fact& fact = *(receive != link.facts.end() ? *receive : link.facts[0]);
  const End end{fact.writer(), !fact.receiving, records_.vias[fact.via], cluesOf(fact.writer())};
  if (const int host = communicator_.hostOf(link.source); host >= 0 && host == communicator_.hostOf(link.destination)) {
    if (end.clues.setting("NCCL_SHM_DISABLE") == "1") return switchedOff("NCCL_SHM_DISABLE", "1", "shared memory");
    return {"These ranks have the same host name, but share neither GPU memory nor /dev/shm.",
            "Run them in one container, or with --ipc=host and all GPUs visible."};
  }
  if (end.via.nic.first == "Socket") return ofSockets(end.clues);
  return records_.library == "Tutti" ? ofTuttisRdma(end.clues) : ofRdma(end);
}

// Goes from what the log states to what it only suggests.
Diagnosis LinkDiagnoser::ofRdma(const End& end) const {
  const Clues& clues = end.clues;
  const std::string_view level = levelOf(clues, kGdrLevel);
  const std::string given = text("{}={}", kGdrLevel, clues.setting(kGdrLevel));
  const auto nic = clues.nicHasGdr.find(end.via.nic);
  if (nic != clues.nicHasGdr.end() && !nic->second)
    return {"The NIC's driver cannot reach GPU memory.", driverAdvice(end)};
  if (isNearer(level, "PIX")) return switchedOff(kGdrLevel, clues.setting(kGdrLevel), "GPU RDMA");
  const std::string reads = clues.setting("NCCL_NET_GDR_READ");
  if (end.sends && reads == "0") return switchedOff("NCCL_NET_GDR_READ", "0", "GPU RDMA for sends");
  const bool sendsMayBeHeldBack = end.sends && reads != "1" && records_.library != "RCCL";
  if (sendsMayBeHeldBack && gdrReceivers_.contains({end.rank, end.via.nic.second})) return ofSend();
  if (const std::optional<std::string_view> distance = distanceOf(end)) return ofDistance(end, *distance);

  // From 2.6 NCCL looks at a distance only once it knows that the GPU and the NIC have GPU RDMA.
  const bool driverWorks = nic != clues.nicHasGdr.end() || hostsWithGdr_.contains(communicator_.hostOf(end.rank)) ||
                           (!clues.distances.empty() && !isBefore(kNamedLevels));
  if (level == "SYS") {
    if (driverWorks && sendsMayBeHeldBack) return ofSend();
    return {given + " already allows any distance, so this NIC's driver probably cannot reach GPU memory.",
            driverAdvice(end)};
  }
  const std::string raise = raiseLevel(clues, kGdrLevel);
  if (driverWorks || isNearer(level, "PXB")) {
    return {
        level.empty() ? "GPU RDMA works on this host, so a CPU probably lies between this GPU and its NIC."
                      : given + " forbids GPU RDMA with a NIC that is further away.",
        raise + nearerNicAdvice(clues, end.via.nic) +
            (sendsMayBeHeldBack ? text(" To send from {}, NCCL also needs NCCL_NET_GDR_READ=1.", heldBackGpu()) : "")};
  }
  if (clues.has(Hint::Efa)) return {"The libfabric plugin offers no GPU RDMA.", driverAdvice(end)};
  if (clues.has(Hint::GpuHasDmaBuf)) {
    return {"The GPUs have DMA-BUF, so a CPU probably lies between each GPU and its NIC.",
            text("{} {}", raise, kLogMore)};
  }
  if (!hostsWithGdr_.empty()) {
    return {text("Other hosts have GPU RDMA, but the {} has none, so its drivers probably differ.",
                 end.sends ? "sender's" : "receiver's"),
            driverAdvice(end)};
  }
  return {"No link has GPU RDMA: its kernel module is missing, or a CPU lies between each GPU and its NIC.",
          text("{} If that is not the cause: {}", driverAdvice(end), raise)};
}

// The kind of path between the GPU and its NIC, if the log calls it too far; empty if the version is needed to tell.
std::optional<std::string_view> LinkDiagnoser::distanceOf(const End& end) const {
  const RankLocation* location = communicator_.locationOf(end.rank);
  if (location == nullptr || location->member == nullptr) return {};
  const Member& member = *location->member;
  const int number = end.via.nic.second;
  const std::string nic = isBefore(kHexadecimalNics) ? text("{}", number) : text("{:x}", number);
  // 2.4 names a GPU by its device number, later versions by its bus id, and the latest by its rank.
  auto found = end.clues.distances.find({text("{:x}", member.bus != 0 ? member.bus : member.device), nic});
  if (found == end.clues.distances.end() && member.bus != 0)
    found = end.clues.distances.find({text("{}", end.rank), nic});
  if (found == end.clues.distances.end()) return {};
  for (const auto& [since, names] : kPathKinds) {
    if (version_ < since) continue;
    const std::vector<std::string_view> kinds = split(names, ' ');
    return found->second < std::ssize(kinds) ? kinds[found->second] : "";
  }
  return "";
}

Diagnosis LinkDiagnoser::ofDistance(const End& end, std::string_view distance) const {
  const std::string nearer = nearerNicAdvice(end.clues, end.via.nic);
  if (distance.empty()) {
    return {"The log says that the GPU is too far from its NIC for GPU RDMA.",
            text("Measure with {}.{}", levelSetting(kGdrLevel, "SYS"), nearer)};
  }
  const std::string given = end.clues.setting(kGdrLevel);
  const std::string cause = text("The path between the GPU and its NIC is {}, which is further than {} allows.",
                                 distance, given.empty() ? "the default" : text("{}={}", kGdrLevel, given));
  if (!given.empty() && !isNearer("PXB", distance)) return {cause, text("Unset {}.", kGdrLevel)};
  return {cause, text("Measure with {}: GPU RDMA through a CPU can be slower than none.{}",
                      levelSetting(kGdrLevel, distance), nearer)};
}

std::string LinkDiagnoser::heldBackGpu() const {
  return text("a GPU that has no NVLink{}", isBefore(kAmpereSendsWithGdr) ? "" : " and is older than Ampere");
}

Diagnosis LinkDiagnoser::ofSend() const {
  return {text("GPU RDMA works here, but by default it is not used to send from {}. That may "
               "be right.",
               heldBackGpu()),
          "Measure with NCCL_NET_GDR_READ=1."};
}

std::string LinkDiagnoser::driverAdvice(const End& end) const {
  const Clues& clues = end.clues;
  if (clues.has(Hint::Efa)) {
    return "On AWS it needs P4d or later. Check the instance type and the plugin's version. Before libfabric 1.18, set "
           "FI_EFA_USE_DEVICE_RDMA=1.";
  }
  if (records_.library == "RCCL") {
    return text("Check that the amdgpu and RDMA drivers have peer memory support{}.",
                clues.has(Hint::DmaBufOff) ? ", or set NCCL_DMABUF_ENABLE=1" : "");
  }
  if (isBefore(kDmaBuf)) return "Load nvidia-peermem, which NCCL needs before 2.13.";
  if (clues.setting("NCCL_DMABUF_ENABLE") == "0") return "Unset NCCL_DMABUF_ENABLE, or load nvidia-peermem.";
  if (clues.has(Hint::GpuHasDmaBuf)) {
    return "The GPUs have DMA-BUF, but the NIC does not. Load nvidia-peermem, or update the kernel and rdma-core.";
  }
  return "Load nvidia-peermem, or use NVIDIA's open kernel modules, which have DMA-BUF.";
}

}  // namespace tutti::cli::topo
