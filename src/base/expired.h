#pragma once

#include <cstddef>

namespace tutti {

// Drops a map's expired entries each time it has doubled, which costs little for each entry added.
template <class Map, class IsExpired>
void dropExpired(Map& map, std::size_t& sizeAfterLastTime, IsExpired isExpired) {
  if (map.size() <= 2 * sizeAfterLastTime) return;
  erase_if(map, [&](const auto& entry) { return isExpired(entry.second); });
  sizeAfterLastTime = map.size();
}

}  // namespace tutti
