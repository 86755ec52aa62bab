// JSON output. nlohmann-json takes seconds to compile, so other headers do not include this one.
#pragma once

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

namespace tutti::cli {

using Json = nlohmann::ordered_json;

template <class Items, class Convert>
Json jsonArray(const Items& items, const Convert& convert) {
  Json array = Json::array();
  for (const auto& item : items) array.push_back(convert(item));
  return array;
}

inline double rounded(double value, int places) {
  const double scale = std::pow(10.0, places);
  return std::nearbyint(value * scale) / scale;
}

// Strings come from logs and from other processes, and may be shown on a terminal. So all but printable ASCII is
// escaped, and bytes that are not UTF-8 become U+FFFD.
inline std::string jsonText(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', true, Json::error_handler_t::replace);
}

inline std::string jsonLine(const Json& json) { return jsonText(json) + '\n'; }

}  // namespace tutti::cli
