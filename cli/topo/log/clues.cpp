#include "topo/log/clues.h"

#include <algorithm>

#include "base/text.h"
#include "common/escape.h"

namespace tutti::cli::topo {
namespace {

// Bounds that keep the memory for a process from growing with its log.
constexpr std::size_t kMostSettings = 256;
constexpr std::size_t kMostDistances = 256;
constexpr int kMostNics = 256;
constexpr std::size_t kLongestName = 64;
constexpr std::size_t kLongestValue = 200;

constexpr std::string_view kTooFar = "GPU Direct RDMA Disabled for GPU";
constexpr std::string_view kGpuDirect = " GPUDirect for collectives";
constexpr std::array<std::pair<std::string_view, Hint>, 12> kHints{
    {{"NET/IB : No device found", Hint::NoRdmaDevice},
     {"Failed to open libibverbs", Hint::NoVerbs},
     {"NET/OFI Selected Provider is efa", Hint::Efa},
     {"NET/OFI Selected provider is efa", Hint::Efa},
     {"DMA-BUF is available", Hint::GpuHasDmaBuf},
     {"Dmabuf feature disabled", Hint::DmaBufOff},
     {"P2P not supported", Hint::P2pUnsupported},
     {"P2P is disabled between", Hint::P2pUnsupported},
     {"Could not enable P2P", Hint::P2pUnsupported},
     {"GPUDirect is off", Hint::GpuDirectIsOff},
     {"staging through host memory", Hint::PeerUnreachable},
     {"writes from rank", Hint::PeerUnreachable}}};

bool isSetting(std::string_view message) { return message.starts_with("NCCL_") || message.starts_with("TUTTI_"); }

std::string nameUpTo(std::string_view words, std::string_view ends) {
  return printable(words.substr(0, std::min(words.find_first_of(ends), kLongestName)));
}

}  // namespace

NicId nicIdOf(std::string_view network, int number) {
  return {std::string(network.starts_with("IB") ? "IB" : network), number};
}

// Most lines of a long log come here, so their first byte is compared before memcmp is called.
bool Clues::mayTake(std::string_view message) {
  if (message.empty()) return false;
  const auto starts = [&](std::string_view start) { return message[0] == start[0] && message.starts_with(start); };
  return starts("NCCL_") || starts("TUTTI_") || starts("NET/") || starts(kTooFar) ||
         (starts("rank ") && message.ends_with(kGpuDirect)) ||
         std::ranges::any_of(kHints, [&](const auto& hint) { return starts(hint.first); });
}

void Clues::take(std::string_view message) {
  for (const auto& [start, hint] : kHints) {
    if (message.starts_with(start)) hints.insert(hint);
  }
  Scanner scanner(message);
  if (message.ends_with(kGpuDirect))
    hints.insert(Scanner(message).skipPast(" uses ") ? Hint::UsesGpuDirect : Hint::CannotRegisterGpuMemory);
  if (isSetting(message)) return takeSetting(message);
  if (scanner.word("NET/")) return takeNetworkLine(scanner);
  if (scanner.word(kTooFar)) takeDistance(scanner);
}

void Clues::takeSetting(std::string_view message) {
  Scanner scanner(message);
  if (settings.size() == kMostSettings || !scanner.skipPast(" set ") || !scanner.skipPast("to ")) return;
  std::string_view value = trim(scanner.rest().substr(0, kLongestValue));
  if (value.ends_with('.')) value.remove_suffix(1);
  settings.emplace(nameUpTo(message, " "), printable(value));
}

void Clues::takeNetworkLine(Scanner scanner) {
  const std::string network(trim(nameUpTo(scanner.rest(), ":")));
  if (!scanner.skipPast(":")) return;
  if (scanner.word("Using ")) return takeNicList(network, scanner.rest());
  // Before 2.6 a distance has its network's name before it.
  if (Scanner far = scanner; far.word(kTooFar)) takeDistance(far);
  if (!scanner.word("GPU Direct RDMA")) return;
  const bool enabled = scanner.word("Enabled");
  int number = 0;
  if (!scanner.skipPast("HCA") || !scanner.rank(number, kMostNics) || !scanner.word("'")) return;
  if (nicHasGdr.size() >= kMostNics) return;
  nicHasGdr[nicIdOf(network, number)] = enabled;
  nicNames[nicIdOf(network, number)] = nameUpTo(scanner.rest(), "'");
}

// "[0]mlx5_0:1/IB [1]mlx5_1:1/IB", or for ports that act as one NIC "[0]={[0] a:1/RoCE, [1] b:1/RoCE}".
void Clues::takeNicList(const std::string& network, std::string_view list) {
  Scanner scanner(list.substr(0, list.find(';')));
  for (int number = 0; scanner.skipPast("[") && nicNames.size() < kMostNics;) {
    if (!scanner.rank(number, kMostNics) || !scanner.word("]")) continue;
    std::string name;
    if (scanner.word("={")) {
      Scanner ports(scanner.rest().substr(0, scanner.rest().find('}')));
      while (name.size() < kLongestName && ports.skipPast("]"))
        name += (name.empty() ? "" : "+") + nameUpTo(ports.rest(), ":");
      scanner.skipPast("}");
    } else {
      name = nameUpTo(scanner.rest(), ": ");
    }
    nicNames[nicIdOf(network, number)] = name;
  }
}

// " 1b000 / HCA 0 (distance 7 > 4)", or in 2.29 "/0-110592 (rank 2) - NET/0-1 (distance 9 > 6)".
void Clues::takeDistance(Scanner scanner) {
  const bool byNode = scanner.word("/");
  if (byNode && !scanner.skipPast("(rank")) return;
  const std::string gpu = nameUpTo(scanner.rest(), " [)");
  if (!(byNode ? scanner.skipPast("NET/") && scanner.skipPast("-") : scanner.skipPast("HCA"))) return;
  std::string nic = nameUpTo(scanner.rest(), " ");
  if (int number = 0; byNode && scanner.rank(number)) nic = text("{:x}", number);
  int distance = 0;
  if (distances.size() < kMostDistances && scanner.skipPast("distance") && scanner.rank(distance))
    distances[{gpu, nic}] = distance;
}

void Clues::merge(const Clues& other) {
  settings.insert(other.settings.begin(), other.settings.end());
  hints.insert(other.hints.begin(), other.hints.end());
  nicNames.insert(other.nicNames.begin(), other.nicNames.end());
  nicHasGdr.insert(other.nicHasGdr.begin(), other.nicHasGdr.end());
  distances.insert(other.distances.begin(), other.distances.end());
}

std::string Clues::setting(std::string_view name) const {
  const auto found = settings.find(name);
  return found != settings.end() ? found->second : "";
}

}  // namespace tutti::cli::topo
