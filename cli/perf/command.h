#pragma once

#include <span>

namespace tutti::cli {

// `tutti perf`, given the arguments after its name. Returns the exit status.
int perfCommand(std::span<char*> arguments);

}  // namespace tutti::cli
