#include "completion/candidates.h"

#include "base/settings/settings.h"
#include "commands.h"
#include "completion/scripts.h"
#include "perf/call.h"
#include "topo/explore/hardware.h"

namespace tutti::cli::completion {
namespace {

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

// The name that the help gives an option's value.
std::string placeholderOf(const CLI::Option& option) {
  if (option.get_positional()) return option.get_single_name();
  return option.get_option_text().empty() ? option.get_type_name() : option.get_option_text();
}

std::vector<const CLI::App*> subcommandsOf(const CLI::App& command) { return command.get_subcommands({}); }

// The lines of candidatesFor()'s result.
class Candidates {
 public:
  explicit Candidates(std::string_view typed) : typed_(typed) {}

  void addOptions(const CLI::App& command) {
    for (const CLI::Option* option : command.get_options()) {
      if (option->get_group().empty()) continue;  // Hidden.
      for (const std::string& name : option->get_snames()) add("-" + name, "\t" + option->get_description());
      for (const std::string& name : option->get_lnames()) add("--" + name, "\t" + option->get_description());
    }
  }

  void addSubcommands(const CLI::App& command) {
    for (const CLI::App* one : subcommandsOf(command)) add(one->get_name(), "\t" + one->get_description());
  }

  void addValues(const CLI::Option* option, std::string_view prefix = "") {
    if (option == nullptr) return;
    const std::string placeholder = placeholderOf(*option);
    for (const char* file : {"FILE", "OUT", "LIBRARY", "MACHINE"}) {
      if (placeholder.starts_with(file)) lines_ += ":files\n";
    }
    for (const std::string_view choice : choicesFor(placeholder)) add(text("{}{}", prefix, choice), "");
  }

  const std::string& lines() const { return lines_; }

 private:
  void add(const std::string& candidate, const std::string& description) {
    if (candidate.starts_with(typed_)) lines_ += text("{}{}\n", candidate, description);
  }

  std::string_view typed_;
  std::string lines_;
};

// Where the finished words of a command line lead in the tree of commands.
struct Position {
  void take(std::string_view word) {
    if (word == "=" && awaited != nullptr) return;  // Bash splits --name=value into three.
    const CLI::Option* pending = std::exchange(awaited, nullptr);
    if (pending != nullptr && (pending->get_expected_min() > 0 || !word.starts_with('-'))) return;
    if (word.starts_with('-')) {
      const CLI::Option* option = command->get_option_no_throw(std::string(word));
      if (option != nullptr && option->get_items_expected_max() > 0) awaited = option;
      return;
    }
    for (const CLI::App* subcommand : subcommandsOf(*command)) {
      if (subcommand->get_name() != word) continue;
      if (word != "help") command = subcommand;  // `help` is followed by the same commands as `tutti`.
      return;
    }
    ++positionals;
  }

  // What the next word that is not an option would be, or null. No command has two positionals.
  const CLI::Option* nextPositional() const {
    for (const CLI::Option* option : command->get_options()) {
      if (option->get_positional() && positionals < option->get_items_expected_max()) return option;
    }
    return nullptr;
  }

  const CLI::App* command;
  const CLI::Option* awaited = nullptr;  // The option whose value comes next.
  int positionals = 0;
};

}  // namespace

std::string candidatesFor(const CLI::App& program, std::span<char*> words) {
  if (words.empty()) return "";
  Position position{&program};
  for (std::size_t at = 0; at < words.size(); ++at) {
    const std::string_view word = words[at];
    const bool finished = at + 1 < words.size();
    if (position.command->get_prefix_command() && position.awaited == nullptr) {
      if (finished && word == "--") return text(":command {}\n", at + 2);
      if (!word.starts_with('-')) return text(":command {}\n", at + 1);
    }
    if (finished) position.take(word);
  }

  const std::string_view typed = std::string_view(words.back()) == "=" ? "" : words.back();
  const CLI::App& command = *position.command;
  const CLI::Option* positional = position.nextPositional();
  const std::size_t equals = typed.find('=');
  Candidates candidates(typed);
  if (position.awaited != nullptr && !typed.starts_with('-')) {
    candidates.addValues(position.awaited);
  } else if (typed.starts_with('-') && equals != std::string_view::npos) {
    candidates.addValues(command.get_option_no_throw(std::string(typed.substr(0, equals))),
                         typed.substr(0, equals + 1));
  } else if (typed.starts_with('-') || (subcommandsOf(command).empty() && positional == nullptr)) {
    candidates.addOptions(command);
  } else if (positional != nullptr && placeholderOf(*positional) == "PROGRAM") {
    return text(":command {}\n", words.size());
  } else {
    candidates.addSubcommands(command);
    candidates.addValues(positional);
  }
  return candidates.lines();
}

}  // namespace tutti::cli::completion
