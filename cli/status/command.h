#pragma once

#include <span>

namespace tutti::cli {

// `tutti status`. Takes the arguments after the word `status`; returns the exit status.
int statusCommand(std::span<char*> arguments);

}  // namespace tutti::cli
