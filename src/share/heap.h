// Allocates from a few large segments, so that peers map each once and never need to hear of a free.
#pragma once

#include <optional>

#include "share/segment.h"

namespace tutti::share {

// Whole zeroed pages. Dropping them gives them back to the system, whoever maps them.
std::shared_ptr<std::byte> allocate(std::size_t bytes);
// Takes no lock.
std::optional<HeapLocation> findInHeap(std::span<const std::byte> buffer);

}  // namespace tutti::share
