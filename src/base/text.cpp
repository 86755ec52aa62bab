#define FMT_HEADER_ONLY
#include "base/text.h"

#include <fmt/format.h>
#include <strings.h>

#include <algorithm>

namespace tutti {

std::string formatArguments(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::string_view trim(std::string_view value) {
  constexpr std::string_view kSpace = " \t\r\n";
  value.remove_prefix(std::min(value.find_first_not_of(kSpace), value.size()));
  return value.substr(0, value.find_last_not_of(kSpace) + 1);
}

std::vector<std::string_view> split(std::string_view list, char separator) {
  std::vector<std::string_view> items;
  while (!list.empty()) {
    const std::size_t end = std::min(list.find(separator), list.size());
    if (const std::string_view item = trim(list.substr(0, end)); !item.empty()) items.push_back(item);
    list.remove_prefix(std::min(end + 1, list.size()));
  }
  return items;
}

bool equalIgnoringCase(std::string_view left, std::string_view right) {
  return left.size() == right.size() && strncasecmp(left.data(), right.data(), left.size()) == 0;
}

std::string nameRanks(const std::vector<int>& ranks) {
  const std::size_t shown = std::min<std::size_t>(ranks.size(), 16);
  std::string names;
  for (std::size_t i = 0; i < shown; ++i) {
    if (i > 0) names += i + 1 == ranks.size() ? " and " : ", ";
    names += text("rank {}", ranks[i]);
  }
  if (shown < ranks.size()) names += text(" and {} more", ranks.size() - shown);
  return names;
}

}  // namespace tutti
