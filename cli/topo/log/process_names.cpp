#include "topo/log/process_names.h"

#include "base/error.h"

namespace tutti::cli::topo {
namespace {

// These bound the work for a line.
constexpr std::size_t kMostWithOnePid = 256;
constexpr std::size_t kLongestPrefix = 300;

// A real host's first lines are about starting up. Tears come later, when all ranks write at once.
bool isAboutCalls(const Message& message) {
  return message.text.starts_with("Channel") || message.text.find("opCount") != std::string_view::npos ||
         message.text.find("Bytes ->") != std::string_view::npos;
}

}  // namespace

int ProcessNames::add(std::string host, int pid) {
  processes_.push_back({std::move(host), pid});
  return static_cast<int>(processes_.size()) - 1;
}

std::span<const int> ProcessNames::processesWithPid(int pid) {
  const std::vector<int>& all = byPid_[pid];
  return std::span(all).last(std::min(all.size(), kMostWithOnePid));
}

std::optional<int> ProcessNames::find(const Message& message, std::string_view line, bool& torn) {
  if (lastSpelling_ == nullptr || lastSpelling_->first != message.process) {
    const auto found = spellings_.find(message.process);
    const auto couldBe = [&](int process) { return processes_[process].host.ends_with(message.host); };
    if (found == spellings_.end() && isAboutCalls(message) &&
        std::ranges::count_if(processesWithPid(message.pid), couldBe) > 1)
      return std::nullopt;
    lastSpelling_ =
        &*(found != spellings_.end() ? found : spellings_.emplace(message.process, spell(message, line, torn)).first);
  }
  Spelling& spelling = lastSpelling_->second;
  if (message.glued) return spelling.process;
  // The commonest spelling is taken for the true one, and between equals the first.
  spelling.uses += 2;
  if (spelling.linesUntilTrusted > 0 && !isAboutCalls(message) && --spelling.linesUntilTrusted == 0) {
    spelling.process = add(std::string(message.host), message.pid);
  }
  return spelling.process;
}

// A tear can take the start of a host's name, or put other text before it. But process ids repeat between hosts,
// and one real name may end with another.
ProcessNames::Spelling ProcessNames::spell(const Message& message, std::string_view line, bool& torn) {
  for (const int samePid : processesWithPid(message.pid)) {
    std::string_view longer = processes_[samePid].host;
    std::string_view shorter = message.host;
    if (longer.size() < shorter.size()) std::swap(longer, shorter);
    if (shorter.empty() || !longer.ends_with(shorter)) continue;
    const std::string_view extra = longer.substr(0, longer.size() - shorter.size());
    const std::string_view before(line.begin(), message.host.begin());
    const bool afterPrefix = before.substr(0, kLongestPrefix).find(text("{}:", shorter)) != std::string_view::npos;
    const bool plainlyTorn = message.glued || afterPrefix || (extra.size() > 1 && shorter.starts_with(extra));
    if (!plainlyTorn && !isAboutCalls(message) && extra.find_last_of("-._") == extra.size() - 1) continue;
    torn |= plainlyTorn;
    // The process's first line may have been the torn one.
    const auto earlier = spellings_.find(text("{}:{}", longer, message.pid));
    if (earlier != spellings_.end() && earlier->second.uses <= 3) {
      earlier->second.linesUntilTrusted = 2;
      processes_[samePid].host = message.host;
      return {samePid};
    }
    return {.process = samePid, .linesUntilTrusted = plainlyTorn ? 0 : 3};
  }
  return {byPid_[message.pid].emplace_back(add(std::string(message.host), message.pid)), 1};
}

void ProcessNames::settle() {
  std::vector<std::uint64_t> mostUses(processes_.size());
  for (const auto& [name, spelling] : spellings_) {
    if (name.empty() || spelling.uses <= mostUses[spelling.process]) continue;
    mostUses[spelling.process] = spelling.uses;
    processes_[spelling.process].host = name.substr(0, name.rfind(':'));
  }
}

}  // namespace tutti::cli::topo
