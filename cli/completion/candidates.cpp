#include "completion/candidates.h"

#include "base/settings/settings.h"
#include "common/child.h"
#include "completion/help_page.h"
#include "completion/scripts.h"
#include "perf/call.h"
#include "run/program.h"
#include "topo/command.h"
#include "topo/explore/hardware.h"

namespace tutti::cli::completion {
namespace {

HelpPage helpOf(std::vector<std::string> command) {
  command.insert(command.begin(), "/proc/self/exe");
  command.emplace_back("--help");
  return HelpPage(
      runChild(std::chrono::seconds(10), [&]() -> int { run::Program(command).replaceThisProcess(); }).output);
}

template <class Table>
std::vector<std::string_view> namesIn(const Table& table, std::vector<std::string_view> names = {}) {
  for (const auto& row : table) names.emplace_back(row.name);
  return names;
}

// From the tables that the commands themselves look in.
std::vector<std::string_view> choicesFor(std::string_view placeholder) {
  if (placeholder == "COLLECTIVE") return namesIn(perf::kCollectives);
  if (placeholder == "TYPE") return namesIn(perf::kTypes, {"all"});
  if (placeholder == "OP") return namesIn(perf::kOps, {"all"});
  if (placeholder == "WHERE") return split(findSetting("TUTTI_DEVICE")->choices, ',');
  if (placeholder == "ENDING") return split(kTopoFormats, ',');
  if (placeholder == "MACHINE") return split(topo::kModelNames, ',');
  if (placeholder == "SHELL") return namesIn(kScripts);
  return {};
}

class Answer {
 public:
  explicit Answer(std::string_view typed) : typed_(typed) {}

  void offer(const std::vector<HelpEntry>& entries) {
    for (const HelpEntry& entry : entries) {
      for (const std::string& name : entry.names) offer(name, "\t" + entry.description);
    }
  }

  void offerValues(std::string_view placeholder, const std::string& lead = "") {
    for (const char* file : {"FILE", "OUT", "LIBRARY", "MACHINE"}) {
      if (placeholder.starts_with(file)) lines_ += ":files\n";
    }
    for (const std::string_view choice : choicesFor(placeholder)) offer(text("{}{}", lead, choice), "");
  }

  const std::string& lines() const { return lines_; }

 private:
  void offer(const std::string& candidate, const std::string& description) {
    if (candidate.starts_with(typed_)) lines_ += text("{}{}\n", candidate, description);
  }

  std::string_view typed_;
  std::string lines_;
};

// How far the finished words of a command line have got.
struct Position {
  void take(std::string_view word) {
    if (word == "=" && !awaited.empty()) return;  // Bash splits --name=value into three.
    const bool optionalValueOmitted = awaited.starts_with('[') && word.starts_with('-');
    if (!std::exchange(awaited, "").empty() && !optionalValueOmitted) return;
    if (const HelpEntry* option = findEntry(page.options, word)) {
      awaited = option->placeholder;
    } else if (findEntry(page.commands, word) != nullptr) {
      if (word == "help") return;
      command.emplace_back(word);
      page = helpOf(command);
    } else if (!word.starts_with('-')) {
      ++positionals;
    }
  }

  // The placeholder of the next word that is not an option.
  std::string_view nextPositional() const {
    if (page.positionals.empty() || (positionals > 0 && page.positionals[0].placeholder != "...")) return "";
    return page.positionals[0].names[0];
  }

  bool isRun() const { return command == std::vector<std::string>{"run"}; }

  std::vector<std::string> command;
  HelpPage page = helpOf({});
  std::string awaited;
  int positionals = 0;
};

}  // namespace

std::string candidatesFor(std::span<char*> words) {
  if (words.empty()) return "";
  Position position;
  for (std::size_t at = 0; at < words.size(); ++at) {
    const std::string_view word = words[at];
    const bool finished = at + 1 < words.size();
    if (position.isRun() && position.awaited.empty()) {
      if (finished && word == "--") return text(":command {}\n", at + 2);
      if (!word.starts_with('-')) return text(":command {}\n", at + 1);
    }
    if (finished) position.take(word);
  }

  const std::string_view typed = std::string_view(words.back()) == "=" ? "" : words.back();
  Answer answer(typed);
  const std::size_t equals = typed.find('=');
  if (!position.awaited.empty() && !typed.starts_with('-')) {
    answer.offerValues(position.awaited);
  } else if (typed.starts_with('-') && equals != std::string_view::npos) {
    const HelpEntry* option = findEntry(position.page.options, typed.substr(0, equals));
    if (option != nullptr) answer.offerValues(option->placeholder, std::string(typed.substr(0, equals + 1)));
  } else if (typed.starts_with('-') || (position.page.commands.empty() && position.nextPositional().empty())) {
    answer.offer(position.page.options);
  } else if (position.nextPositional() == "PROGRAM") {
    return text(":command {}\n", words.size());
  } else {
    answer.offer(position.page.commands);
    answer.offerValues(position.nextPositional());
  }
  return answer.lines();
}

}  // namespace tutti::cli::completion
