#pragma once

#include "program.h"

namespace tutti::cli::run {

// Changes this process's environment so that what it starts loads the drop-in and, unless `gpus` is 0, sees that many
// virtual GPUs. Says so where either cannot apply.
void preloadLibraries(const Program& program, int gpus);

}  // namespace tutti::cli::run
