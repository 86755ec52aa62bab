// What a process logged about its settings and its hardware, which tells why a link is poor.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>

#include "topo/log/log_line.h"

namespace tutti::cli::topo {

enum class Hint : std::uint8_t {
  NoRdmaDevice,
  NoVerbs,
  Efa,
  GpuHasDmaBuf,
  DmaBufOff,  // RCCL's default.
  P2pUnsupported,
  PeerUnreachable,
  UsesGpuDirect,  // Tutti's lines for links do not say so, since it decides at the first large call.
  CannotRegisterGpuMemory,
  GpuDirectIsOff,
};

// A network, such as "IB" or "Socket", and a NIC's number in it.
using NicId = std::pair<std::string, int>;

struct Clues {
  // Whether a message starts as a clue does. Most processes then need no Clues, or few.
  static bool mayTake(std::string_view message);
  void take(std::string_view message);
  // Adds what this does not know yet.
  void merge(const Clues& other);

  std::string setting(std::string_view name) const;  // Empty if it was not logged.
  bool has(Hint hint) const { return hints.contains(hint); }

  std::map<std::string, std::string, std::less<>> settings;
  std::set<Hint> hints;
  std::map<NicId, std::string> nicNames;
  std::map<NicId, bool> nicHasGdr;
  // For a GPU and a NIC that were too far apart for GPU RDMA, the number of their kind of path. How the two are named
  // depends on the version, which may be logged later, so they are kept as written.
  std::map<std::pair<std::string, std::string>, int> distances;

 private:
  void takeSetting(std::string_view message);
  void takeNetworkLine(Scanner scanner);
  void takeNicList(const std::string& network, std::string_view list);
  void takeDistance(Scanner scanner);
};

// NVIDIA's plug-ins, such as IBext_v8, list their NICs as "IB".
NicId nicIdOf(std::string_view network, int number);

}  // namespace tutti::cli::topo
