#pragma once

#include <CLI/App.hpp>
#include <span>
#include <string>

namespace tutti::cli::completion {

// What the shells' scripts ask for. `words` follow `tutti`, and the last is the one being typed. Each line of the
// answer is a candidate with perhaps a tab and its description; or ":files", for file names too; or ":command N", if
// word N, counted from 1, starts another command line.
std::string candidatesFor(const CLI::App& program, std::span<char*> words);

}  // namespace tutti::cli::completion
