// The commands of the `tutti` program.
#pragma once

#include <memory>

#include "common/usage.h"

namespace tutti::cli {

// A command's constructor only declares its options, so that completion can walk them without running anything.
class Command : public CLI::App {
 public:
  Command(const char* name, const char* description, int failureExit = kFailureExit)
      : CLI::App(description, name), failureExit_(failureExit) {}

  // Takes the arguments after the command's name; returns the exit status.
  int run(std::span<char*> arguments) {
    return exitStatusOf(
        get_name().c_str(), [&] { return parseAndRun(arguments); }, failureExit_);
  }

 private:
  virtual int parseAndRun(std::span<char*> arguments) = 0;

  int failureExit_;
};

std::unique_ptr<Command> completionCommand();
std::unique_ptr<Command> doctorCommand();
std::unique_ptr<Command> perfCommand();
std::unique_ptr<Command> runCommand();
std::unique_ptr<Command> statusCommand();
std::unique_ptr<Command> topoCommand();

inline constexpr const char* kTopoFormats = "svg, png, pdf, dot, html, json, xml, txt";

}  // namespace tutti::cli
