#pragma once

#include <span>

namespace tutti::cli {

// `tutti run`. Takes the arguments after the word `run`; returns the exit status, unless it becomes the command.
int runCommand(std::span<char*> arguments);

}  // namespace tutti::cli
