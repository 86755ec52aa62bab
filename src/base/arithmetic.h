// Sizes and rounding.
#pragma once

#include <cstddef>

namespace tutti {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = kKiB * kKiB;
inline constexpr std::size_t kPageBytes = 64 * kKiB;  // The largest page in common use.
// Processors fetch cache lines in pairs, so words with different writers stay this far apart.
inline constexpr std::size_t kFalseSharingBytes = 128;

constexpr std::size_t divideUp(std::size_t value, std::size_t unit) { return (value + unit - 1) / unit; }
constexpr std::size_t roundUp(std::size_t value, std::size_t unit) { return divideUp(value, unit) * unit; }
constexpr std::size_t roundDown(std::size_t value, std::size_t unit) { return value / unit * unit; }

}  // namespace tutti
