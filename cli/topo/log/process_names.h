// Tells which process wrote a message, although a torn line may misspell its host.
#pragma once

#include <span>
#include <unordered_map>

#include "topo/log/records.h"

namespace tutti::cli::topo {

struct TextHash {
  using is_transparent = void;  // NOLINT(readability-identifier-naming)
  std::size_t operator()(std::string_view value) const { return std::hash<std::string_view>()(value); }
};
template <class Value>
using ByText = std::unordered_map<std::string, Value, TextHash, std::equal_to<>>;

class ProcessNames {
 public:
  explicit ProcessNames(std::vector<Process>& processes) : processes_(processes) {}

  int add(std::string host, int pid);
  // Adds the process if it is new. Sets `torn` if its name shows that the line is. Nothing if too little is left of
  // the name to tell.
  std::optional<int> find(const Message& message, std::string_view line, bool& torn);
  // Gives each process the commonest spelling of its host.
  void settle();

 private:
  struct Spelling {
    int process;
    std::uint64_t uses = 0;
    int linesUntilTrusted = 0;  // After which it is a process of its own.
  };

  std::span<const int> processesWithPid(int pid);
  Spelling spell(const Message& message, std::string_view line, bool& torn);

  std::vector<Process>& processes_;
  ByText<Spelling> spellings_;
  ByText<Spelling>::value_type* lastSpelling_ = nullptr;
  std::unordered_map<int, std::vector<int>> byPid_;
};

}  // namespace tutti::cli::topo
