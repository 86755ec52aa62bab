// The `tutti` program: hands the command line to one of its commands.
#include <nccl.h>

#include <array>
#include <cstdio>
#include <span>
#include <string_view>

#include "common/escape.h"
#include "common/process.h"
#include "common/spelling.h"
#include "common/usage.h"
#include "completion/candidates.h"
#include "completion/command.h"
#include "doctor/command.h"
#include "perf/command.h"
#include "run/command.h"
#include "status/command.h"
#include "topo/command.h"

namespace tutti::cli {
namespace {

struct Command {
  const char* name;
  const char* summary;
  int (*run)(std::span<char*> arguments);
};

int dispatch(std::span<char*> words);

int helpCommand(std::span<char*> arguments) {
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

constexpr std::array kCommands{
    Command{"doctor", "Check this machine, and say what to fix", doctorCommand},
    Command{"perf", "Time a collective and check its results", perfCommand},
    Command{"run", "Run a program with Tutti in place of NCCL", runCommand},
    Command{"status", "Show your running jobs: who is stuck, and who is late", statusCommand},
    Command{"topo", "Draw a log's rings and links, explore a cluster, or show this machine", topoCommand},
    Command{"completion", "Print the completion script for bash, zsh or fish", completionCommand},
    Command{"help", "Describe a command", helpCommand},
};

void printHelp(std::FILE* to) {
  std::fputs(
      "Tutti: NCCL's collectives on GPUs and on host memory.\n\n"
      "Usage: tutti COMMAND [ARGUMENTS]\n\n"
      "Commands:\n",
      to);
  for (const Command& command : kCommands) std::fprintf(to, "  %-11s %s\n", command.name, command.summary);
  std::fputs(
      "\nOptions:\n"
      "  -h,--help   Print this help\n"
      "  --version   Print the versions of Tutti and of the NCCL API that it has\n"
      "\nExamples:\n"
      "  tutti doctor\n"
      "  tutti perf all_reduce --ranks 4 -b 8 -e 64M -f 2\n"
      "  tutti run --gpus 4 -- torchrun --nproc-per-node 4 train.py\n"
      "  tutti status --watch\n"
      "  tutti topo log job.log -o job.svg\n\n"
      "`tutti COMMAND --help` describes a command.\n",
      to);
}

int dispatch(std::span<char*> words) {
  if (words.empty()) {
    printHelp(stderr);
    return kUsageExit;
  }
  const std::string_view word = words[0];
  for (const Command& command : kCommands) {
    if (word == command.name) return command.run(words.subspan(1));
  }
  return exitStatusOf("tutti", [&] {
    if (word == "--help" || word == "-h") {
      printHelp(stdout);
    } else if (word == "--version") {
      std::printf("tutti %s (NCCL API %d.%d.%d)\n", TUTTI_PROGRAM_VERSION, NCCL_MAJOR, NCCL_MINOR, NCCL_PATCH);
    } else if (word == "__complete") {
      std::fputs(completion::candidatesFor(words.subspan(1)).c_str(), stdout);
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
