#include "topo/log/report.h"

#include <bit>
#include <unordered_map>

#include "common/json.h"
#include "common/wording.h"

namespace tutti::cli::topo {
namespace {

constexpr std::size_t kMostHostsListed = 12;
constexpr std::size_t kMostSetsListed = 16;
constexpr std::size_t kMostPairsListed = 160;

struct Diagnosis {
  std::string cause;
  std::string advice;

  bool operator<(const Diagnosis& other) const { return cause < other.cause; }
};

class LinkDiagnoser {
 public:
  LinkDiagnoser(const Job& job, const Communicator& communicator)
      : records_(job.records()), communicator_(communicator) {
    for (const Link& link : communicator.links) {
      someP2p_ |= link.route.transport == Transport::P2p;
      someGdr_ |= link.route.gdr;
    }
  }

  Diagnosis diagnose(const Link& link) const {
    return link.route.transport == Transport::Shm ? ofShm() : ofNetwork(link);
  }

 private:
  std::string setting(std::string_view name) const {
    const auto found = records_.settings.find(name);
    return found != records_.settings.end() ? found->second : "";
  }
  bool has(Hint hint) const { return records_.hints.contains(hint); }
  static Diagnosis switchedOff(std::string_view name, std::string_view what) {
    return {text("{}=1 turns {} off.", name, what), text("Unset {}.", name)};
  }

  Diagnosis ofShm() const {
    if (setting("NCCL_P2P_DISABLE") == "1") return switchedOff("NCCL_P2P_DISABLE", "P2P");
    if (records_.library == "Tutti" && communicator_.hosts > 1) {
      return {"Tutti passes all of a communicator's traffic through host memory if it spans hosts.",
              "Keep a communicator on one host where it fits."};
    }
    if (setting("TUTTI_GPU_PATH") == "staged") {
      return {"TUTTI_GPU_PATH=staged asks for host memory.", "Unset TUTTI_GPU_PATH."};
    }
    if (const std::string level = setting("NCCL_P2P_LEVEL"); !level.empty() && level != "SYS") {
      return {text("NCCL_P2P_LEVEL={} forbids P2P between GPUs that are further apart.", level),
              "Unset it or raise it to PXB, PHB or SYS, and measure: P2P through some CPUs is slower than SHM."};
    }
    if (has(Hint::P2pUnsupported) || has(Hint::PeerUnreachable)) {
      return {"The driver says that these GPUs cannot reach each other's memory.",
              "Look at `nvidia-smi topo -p2p r`. GeForce cards have no P2P; on others, check the IOMMU and PCIe ACS."};
    }
    if (records_.library == "Tutti" && !setting("NCCL_TOPO_FILE").empty()) {
      return {"NCCL_TOPO_FILE puts a CPU between some of these GPUs.", "Unset it, or measure with NCCL_P2P_LEVEL=SYS."};
    }
    if (someP2p_) {
      return {"Other pairs have P2P, so these GPUs are probably on different PCIe switches or CPUs.",
              "Put ranks that talk most on near GPUs (`tutti topo`), or measure with NCCL_P2P_LEVEL=SYS."};
    }
    return {"No pair has P2P: the GPUs meet only at a CPU, do not support it, or cannot see each other.",
            "Look at `tutti topo`, let each container see all GPUs, and measure with NCCL_P2P_LEVEL=SYS."};
  }

  Diagnosis ofSockets() const {
    if (setting("NCCL_IB_DISABLE") == "1") return switchedOff("NCCL_IB_DISABLE", "RDMA");
    if (equalIgnoringCase(setting("NCCL_NET"), "Socket")) return {"NCCL_NET=Socket asks for TCP.", "Unset NCCL_NET."};
    if (has(Hint::NoVerbs)) {
      return {"TCP sockets are used, because libibverbs could not be loaded.", "Install rdma-core in the job's image."};
    }
    return {has(Hint::NoRdmaDevice) ? "TCP sockets are used, because no RDMA device was found."
                                    : "TCP sockets are used, not RDMA.",
            "If the hosts have InfiniBand, RoCE or EFA, give the container /dev/infiniband and the vendor's libraries "
            "or plugin, and check `ibv_devinfo` and NCCL_IB_HCA. If not, name the fastest interface in "
            "NCCL_SOCKET_IFNAME."};
  }

  Diagnosis ofNetwork(const Link& link) const {
    if (const int host = communicator_.hostOf(link.source);
        host >= 0 && host == communicator_.hostOf(link.destination)) {
      if (setting("NCCL_SHM_DISABLE") == "1") return switchedOff("NCCL_SHM_DISABLE", "shared memory");
      return {"These ranks have the same host name, but share neither GPU memory nor /dev/shm.",
              "Run them in one container, or with --ipc=host and all GPUs visible."};
    }
    if (records_.library == "Tutti") {
      return {"Tutti passes network traffic through host memory.", "Keep a communicator on one host where it fits."};
    }
    const std::string& via = records_.vias[link.facts[0]->via].name;
    if (via.starts_with("NET/Socket")) return ofSockets();
    if (const std::string level = setting("NCCL_NET_GDR_LEVEL"); !level.empty() && level != "SYS") {
      return {text("NCCL_NET_GDR_LEVEL={} forbids GPU RDMA with a NIC that is further away.", level),
              "Unset it or raise it to PXB, PHB or SYS, and measure."};
    }
    if (someGdr_ || has(Hint::NicTooFar)) {
      return {
          "GPU RDMA is avoided here, as it is when a CPU lies between the GPU and its NIC, and for sends from PCIe "
          "GPUs older than Ampere. That may be right.",
          "Look at each GPU's NIC in `tutti topo`, then set NCCL_IB_HCA or measure with NCCL_NET_GDR_LEVEL=PHB."};
    }
    if (via.find("Libfabric") != std::string::npos || via.starts_with("NET/OFI")) {
      return {"The libfabric plugin offers no GPU RDMA. On AWS that needs P4d or later.",
              "Check the instance type and the plugin's version, and set FI_EFA_USE_DEVICE_RDMA=1."};
    }
    return {
        has(Hint::NicLacksGdr)
            ? "The NIC's driver cannot reach GPU memory."
            : "No link has GPU RDMA: its kernel module is missing, or a CPU lies between each GPU and its NIC.",
        records_.library == "RCCL"
            ? "Check the amdgpu driver's peer memory support, or measure with NCCL_NET_GDR_LEVEL=PHB."
            : "Load nvidia-peermem or use a driver with DMA-BUF. If it is there, measure with NCCL_NET_GDR_LEVEL=PHB."};
  }

  const Records& records_;
  const Communicator& communicator_;
  bool someP2p_ = false;
  bool someGdr_ = false;
};

std::string listHosts(const std::vector<std::string>& hosts) {
  std::string list;
  for (std::size_t at = 0; at < std::min(hosts.size(), kMostHostsListed); ++at)
    list += (at > 0 ? ", " : "") + hosts[at];
  return hosts.size() > kMostHostsListed ? text("{} and {} more", list, hosts.size() - kMostHostsListed) : list;
}

std::string listPoorLinks(const Job& job, const std::vector<SimilarSet>& similar) {
  struct PoorLinks {
    std::string lists;
    std::size_t listed = 0;
    std::size_t links = 0;
  };
  std::map<std::pair<std::string, Diagnosis>, PoorLinks> byDiagnosis;
  for (const SimilarSet& alike : similar) {
    if (alike.poorLinks == 0) continue;
    const Communicator communicator = job.communicator(*alike.numbers.begin());
    const LinkDiagnoser diagnoser(job, communicator);
    std::map<PoorLinks*, std::string> pairs;
    for (const Link& link : communicator.links) {
      if (!link.route.poor()) continue;
      PoorLinks& entry = byDiagnosis[{labelOf(link.route), diagnoser.diagnose(link)}];
      ++entry.links;
      if (entry.listed == kMostPairsListed) continue;
      ++entry.listed;
      pairs[&entry] += text("{}->{} ", link.source, link.destination);
    }
    for (auto& [entry, list] : pairs) entry->lists += wrapped(text("  {}: ", alike.name()), list, 4);
  }
  std::string all;
  for (const auto& [key, entry] : byDiagnosis) {
    const auto& [label, diagnosis] = key;
    all +=
        text("\nPoor: {}\n{}", label == "SHM" ? "shared memory between GPUs" : "network without GPU RDMA", entry.lists);
    if (entry.links > entry.listed) {
      all += text("  and {} more; a JSON file lists them all\n", entry.links - entry.listed);
    }
    all += wrapped("  Likely cause: ", diagnosis.cause, 4) + wrapped("  Try: ", diagnosis.advice, 4);
  }
  return all;
}

Json jsonOf(const Job& job, const LinkDiagnoser& diagnoser, const Link& link) {
  std::set<int> channels;
  std::set<std::string> vias;
  for (const Fact* fact : link.facts) {
    vias.insert(job.records().vias[fact->via].name);
    for (std::uint64_t left = fact->channels; left != 0; left &= left - 1)
      channels.insert(fact->bank * 64 + std::countr_zero(left));
  }
  const bool poor = link.route.poor();
  const Diagnosis diagnosis = poor ? diagnoser.diagnose(link) : Diagnosis{};
  return {{"src", link.source},
          {"dst", link.destination},
          {"transport", std::array{"P2P", "SHM", "NET"}[static_cast<int>(link.route.transport)]},
          {"gdr", link.route.gdr},
          {"poor", poor},
          {"via", vias},
          {"channels", channels},
          {"line", job.placeOf(link.facts[0]->origin)},
          {"cause", poor ? Json(diagnosis.cause) : Json()},
          {"advice", poor ? Json(diagnosis.advice) : Json()}};
}

// As text, because alike communicators share it.
struct PatternsJson {
  std::string rings, trees;
};

PatternsJson jsonOfPatterns(const Communicator& communicator) {
  std::vector<Json> rings, trees;
  for (const Pattern& pattern : communicator.patterns()) {
    if (pattern.isTree) {
      trees.push_back(Json{{"channel", pattern.channel}, {"edges", pattern.edges}});
    } else {
      const Json order = pattern.order.empty() ? Json() : Json(pattern.order);
      rings.push_back(Json{{"channel", pattern.channel}, {"order", order}, {"edges", pattern.edges}});
    }
  }
  return {jsonText(rings), jsonText(trees)};
}

// An object's text without its closing brace, for more fields to follow.
std::string leftOpen(const Json& object) {
  std::string all = jsonText(object);
  all.pop_back();
  return all;
}

void writeJson(const Job& job, const Communicator& communicator, const PatternsJson& patterns, const Sink& sink) {
  const LinkDiagnoser diagnoser(job, communicator);
  const auto locationJson = [&](const RankLocation& location) {
    const Member* member = location.member;
    return Json{{"rank", location.rank},
                {"host", location.host >= 0 ? Json(job.hosts()[location.host]) : Json()},
                {"pid", member != nullptr ? Json(job.records().processes[member->process].pid) : Json()},
                {"device", member != nullptr ? Json(member->device) : Json()}};
  };
  sink(leftOpen({{"number", communicator.number},
                 {"id", communicator.id != 0 ? Json(text("{:#x}", communicator.id)) : Json()},
                 {"ranks", communicator.ranks},
                 {"logged_ranks", communicator.loggedRanks},
                 {"nvls_channels", communicator.nvlsChannels},
                 {"collnet", communicator.collNet},
                 {"members", jsonArray(communicator.locations, locationJson)}}));
  sink(text(",\"rings\":{},\"trees\":{},\"links\":[\n", patterns.rings, patterns.trees));
  for (const Link& link : communicator.links) {
    if (&link != communicator.links.data()) sink(",");
    sink(jsonLine(jsonOf(job, diagnoser, link)));
  }
  sink("]}\n");
}

}  // namespace

const char* labelOf(const Route& route) {
  if (route.transport != Transport::Net) return route.transport == Transport::P2p ? "P2P" : "SHM";
  return route.gdr ? "NET+GDR" : route.cpuRanks ? "NET" : "NET no GDR";
}

std::string describe(const Communicator& communicator) {
  const bool partial = communicator.loggedRanks < communicator.ranks;
  std::string line = text("{}{}", communicator.sizeIsKnown ? "" : "at least ", counted(communicator.ranks, "rank"));
  if (communicator.hosts > 0)
    line += text(" on {}{}", communicator.hostsAreKnown ? "" : "at least ", counted(communicator.hosts, "host"));
  if (partial) line += text(" ({} in the log)", counted(communicator.loggedRanks, "rank"));
  std::map<std::string_view, int> kinds;
  for (const Link& link : communicator.links) ++kinds[labelOf(link.route)];
  line += kinds.empty() ? "; no links logged" : "; links:";
  for (auto kind = kinds.rbegin(); kind != kinds.rend(); ++kind) {
    line += text("{} {} {}", kind == kinds.rbegin() ? "" : ",", kind->second, kind->first);
  }
  if (communicator.nvlsChannels > 0) line += text("; {}", counted(communicator.nvlsChannels, "NVLS channel"));
  return communicator.collNet ? line + "; CollNet was tried" : line;
}

std::string SimilarSet::name() const {
  const std::string list = numbered("Communicator", numbers, 6);
  return count > numbers.size() ? text("{} communicators like number {}", count, *numbers.begin()) : list;
}

std::vector<SimilarSet> findSimilar(const Selection& selection) {
  constexpr std::size_t kMostNumbers = 1000;
  std::vector<SimilarSet> all;
  std::unordered_map<std::uint64_t, std::size_t> known;
  for (int number = selection.begin(); number < selection.end(); ++number) {
    const Communicator communicator = selection.job.communicator(number);
    const auto [entry, isNew] = known.try_emplace(communicator.likeness(), all.size());
    if (isNew)
      all.push_back({.numbers{}, .poorLinks = communicator.poorLinks(), .linked = !communicator.links.empty()});
    if (++all[entry->second].count <= kMostNumbers) all[entry->second].numbers.insert(number);
  }
  return all;
}

Summary summarise(const Selection& selection) {
  const Job& job = selection.job;
  std::string all = wrapped(
      text("{}, logged by {}{}", job.title(), counted(job.hosts().size(), "host"), job.hosts().empty() ? "" : ": "),
      listHosts(job.hosts()), 2);
  const std::vector<SimilarSet> similar = findSimilar(selection);
  std::uint64_t poorLinks = 0;
  std::size_t unlisted = 0;
  for (std::size_t at = 0; at < similar.size(); ++at) {
    poorLinks += similar[at].count * similar[at].poorLinks;
    if (at >= kMostSetsListed) {
      unlisted += similar[at].count;
    } else {
      all += text("{}: {}\n", similar[at].name(), describe(job.communicator(*similar[at].numbers.begin())));
    }
  }
  if (unlisted > 0) all += text("and {}\n", counted(unlisted, "more communicator"));
  if (std::ranges::none_of(similar, &SimilarSet::linked))
    return {all + "No links were logged, so none could be judged.\n", {}};
  all += listPoorLinks(job, similar);
  return {all + (poorLinks == 0 ? "No poor links.\n" : text("\n{}.\n", counted(poorLinks, "poor link"))), poorLinks};
}

void writeJson(const Selection& selection, const Sink& sink) {
  const Records& records = selection.job.records();
  const auto orNull = [](const std::string& value) { return value.empty() ? Json() : Json(value); };
  const Json head{{"library", orNull(records.library)},
                  {"version", orNull(records.version)},
                  {"hosts", selection.job.hosts()},
                  {"warnings", records.warnings}};
  std::map<std::uint64_t, PatternsJson> recent;
  // Communicators and links are written one by one, so that they are never all in memory.
  sink(leftOpen(head) + ",\"communicators\":[\n");
  for (int number = selection.begin(); number < selection.end(); ++number) {
    if (number > selection.begin()) sink(",");
    const Communicator communicator = selection.job.communicator(number);
    if (recent.size() > kMostSetsListed) recent.clear();
    const auto [patterns, isNew] = recent.try_emplace(communicator.likeness());
    if (isNew) patterns->second = jsonOfPatterns(communicator);
    writeJson(selection.job, communicator, patterns->second, sink);
  }
  sink("]}\n");
}

}  // namespace tutti::cli::topo
