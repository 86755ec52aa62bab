// The `tutti` program: hands the command line to one of its commands.
#include <nccl.h>

#include <array>
#include <cstdio>
#include <span>
#include <string_view>

#include "commands.h"
#include "common/escape.h"
#include "common/process.h"
#include "common/spelling.h"
#include "completion/candidates.h"

namespace tutti::cli {
namespace {

struct CommandEntry {
  const char* name;
  const char* summary;
  std::unique_ptr<Command> (*make)();
};

int dispatch(std::span<char*> words);

class HelpCommand : public Command {
 public:
  HelpCommand() : Command("tutti help", "") {}

 private:
  int parseAndRun(std::span<char*> arguments) override {
    std::string flag = "--help";
    std::vector<char*> words;
    for (char* word : arguments) {
      if (word[0] == '-' || std::string_view(word) == "help") break;
      words.push_back(word);
      // Only topo has commands of its own, and run would start what follows.
      if (std::string_view(word) != "topo") break;
    }
    words.push_back(flag.data());
    return dispatch(words);
  }
};

std::unique_ptr<Command> helpCommand() { return std::make_unique<HelpCommand>(); }

constexpr std::array kCommands{
    CommandEntry{"doctor", "Check this machine, and say what to fix", doctorCommand},
    CommandEntry{"perf", "Time a collective and check its results", perfCommand},
    CommandEntry{"run", "Run a program with Tutti in place of NCCL", runCommand},
    CommandEntry{"status", "Show your running jobs: who is stuck, and who is late", statusCommand},
    CommandEntry{"topo", "Draw a log's rings and links, explore a cluster, or show this machine", topoCommand},
    CommandEntry{"completion", "Print the completion script for bash, zsh or fish", completionCommand},
    CommandEntry{"help", "Describe a command", helpCommand},
};

constexpr const char* kVersionHelp = "Print the versions of Tutti and of the NCCL API that it has";

void printHelp(std::FILE* to) {
  std::fputs(
      "Tutti: NCCL's collectives on GPUs and on host memory.\n\n"
      "Usage: tutti COMMAND [ARGUMENTS]\n\n"
      "Commands:\n",
      to);
  for (const CommandEntry& command : kCommands) std::fprintf(to, "  %-11s %s\n", command.name, command.summary);
  std::fprintf(to, "\nOptions:\n  -h,--help   Print this help\n  --version   %s\n", kVersionHelp);
  std::fputs(
      "\nExamples:\n"
      "  tutti doctor\n"
      "  tutti perf all_reduce --ranks 4 -b 8 -e 64M -f 2\n"
      "  tutti run --gpus 4 -- torchrun --nproc-per-node 4 train.py\n"
      "  tutti status --watch\n"
      "  tutti topo log job.log -o job.svg\n\n"
      "`tutti COMMAND --help` describes a command.\n",
      to);
}

std::string complete(std::span<char*> words) {
  CLI::App program;
  program.set_help_flag("-h,--help", "Print this help");
  program.add_flag("--version")->description(kVersionHelp);
  for (const CommandEntry& command : kCommands) {
    program.add_subcommand(command.make())->name(command.name)->description(command.summary);
  }
  return completion::candidatesFor(program, words);
}

int dispatch(std::span<char*> words) {
  if (words.empty()) {
    printHelp(stderr);
    return kUsageExit;
  }
  const std::string_view word = words[0];
  for (const CommandEntry& command : kCommands) {
    if (word == command.name) return command.make()->run(words.subspan(1));
  }
  return exitStatusOf("tutti", [&] {
    if (word == "--help" || word == "-h") {
      printHelp(stdout);
    } else if (word == "--version") {
      std::printf("tutti %s (NCCL API %d.%d.%d)\n", TUTTI_PROGRAM_VERSION, NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
    } else if (word == "__complete") {
      std::fputs(complete(words.subspan(1)).c_str(), stdout);
    } else {
      const char* meant = likelyMeant(word, kCommands);
      throw UsageError(text("'{}' is not {}{}", printable(word), word.starts_with('-') ? "an option" : "a command",
                            meant != nullptr ? text(". Did you mean '{}'?", meant) : ""));
    }
    return 0;
  });
}

}  // namespace
}  // namespace tutti::cli

int main(int argc, char** argv) {
  tutti::reserveStandardDescriptors();
  tutti::cli::surviveFileSizeLimit();
  const int status = tutti::cli::dispatch(std::span(argv + 1, argv + argc));
  if (status != 0) return status;
  return tutti::cli::exitStatusOf("tutti", [] {
    tutti::cli::flushOutput();
    return 0;
  });
}
