// The limits that control groups (cgroups v1 and v2) put on this process.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace tutti {

// What keeps the ranks of a machine from all running all the time.
enum class Crowding : std::uint8_t {
  None,
  SharedCores,  // They outnumber their cores.
  OverQuota,    // They outnumber the cores whose time a control group allows them.
};

struct CpuQuota {
  std::uint32_t group = 0;       // Equal for the processes of a machine that draw on this quota, in any namespace.
  std::uint32_t millicores = 0;  // Zero in an unused entry.
};

// From the outermost group inwards, each tighter than the one before. A looser one within it could never be reached.
using CpuQuotas = std::array<CpuQuota, 3>;

// The folders of this process's group and of the visible groups above it, from the outermost inwards. `root` is put
// before every path, so that tests can supply the files.
std::vector<std::string> controlGroupFolders(std::string_view controller, const std::string& root = "");

CpuQuotas readCpuQuotas(const std::string& root = "");

}  // namespace tutti
