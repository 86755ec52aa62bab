// Jobs as text, for people.
#pragma once

#include <string>
#include <vector>

#include "jobs.h"

namespace tutti::cli::status {

struct TextStyle {
  std::size_t calls;  // The most to show for a rank.
  bool everything;    // Nothing is summarised or cut short.
  bool colour;
};

std::string textReport(const StatusSnapshot& snapshot, const std::vector<Job>& jobs, const TextStyle& style);

}  // namespace tutti::cli::status
