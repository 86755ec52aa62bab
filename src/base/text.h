// Formatting and small string helpers.
#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

namespace tutti {

std::string formatArguments(fmt::string_view pattern, fmt::format_args arguments);

template <class... Args>
std::string text(fmt::format_string<const Args&...> pattern, const Args&... arguments) {
  return formatArguments(pattern, fmt::make_format_args(arguments...));
}

std::string_view trim(std::string_view value);
std::vector<std::string_view> split(std::string_view list, char separator);
bool equalIgnoringCase(std::string_view left, std::string_view right);

// "rank 1, rank 4 and rank 5", cut short when there are many.
std::string nameRanks(const std::vector<int>& ranks);

}  // namespace tutti
