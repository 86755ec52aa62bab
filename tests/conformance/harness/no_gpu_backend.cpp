// Takes the CUDA back end's place in a build without CUDA, where its configurations are skipped.
#include "backend.h"

std::unique_ptr<conformance::Backend> conformance::makeGpuBackend(const std::string&) { return nullptr; }
