#include "base/os/cpu_limits.h"

#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>

namespace tutti {
namespace {

bool listHas(const std::string& commaSeparated, std::string_view word) {
  return ("," + commaSeparated + ",").find("," + std::string(word) + ",") != std::string::npos;
}

struct Group {
  std::string path;
  bool isVersion1;
};

// A line is ID:CONTROLLERS:PATH. The v2 hierarchy lists no controllers, and has those that no v1 hierarchy has.
std::optional<Group> groupOf(std::string_view controller, const std::string& root) {
  std::optional<Group> unified;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string id, controllers, path;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    if (listHas(controllers, controller)) return Group{path, true};
    if (controllers.empty()) unified = Group{path, false};
  }
  return unified;
}

// The kernel writes a space or a backslash in a mount's paths as a backslash and three octal digits.
std::string unescaped(std::string path) {
  for (std::size_t at = path.find('\\'); at != std::string::npos && at + 3 < path.size();
       at = path.find('\\', at + 1)) {
    path.replace(at, 4, 1,
                 static_cast<char>((path[at + 1] - '0') * 64 + (path[at + 2] - '0') * 8 + path[at + 3] - '0'));
  }
  return path;
}

// Zero if there is no limit, which v2 writes as "max" and v1 as -1.
std::uint32_t millicoresOf(const std::string& folder) {
  double quota = 0;
  double period = 0;
  if (std::ifstream both(folder + "/cpu.max"); both) {
    both >> quota >> period;
  } else {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return 0;
  return static_cast<std::uint32_t>(
      std::clamp<double>(1000 * quota / period, 1, std::numeric_limits<std::uint32_t>::max()));
}

}  // namespace

// A mount may show only part of a hierarchy, as in a container. The one that shows the most of the path is taken.
std::vector<std::string> controlGroupFolders(std::string_view controller, const std::string& root) {
  const std::optional<Group> group = groupOf(controller, root);
  // A group outside this process's cgroup namespace has no folder here.
  if (!group || (group->path + "/").starts_with("/../")) return {};
  std::vector<std::string> most;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    const std::size_t separator = line.find(group->isVersion1 ? " - cgroup " : " - cgroup2 ");
    if (separator == std::string::npos) continue;
    if (group->isVersion1 && !listHas(line.substr(line.rfind(' ') + 1), controller)) continue;
    std::string skipped;
    std::string top;
    std::string mountPoint;
    std::istringstream(line) >> skipped >> skipped >> skipped >> top >> mountPoint;
    top = top == "/" ? "" : unescaped(top);
    if (!(group->path + "/").starts_with(top + "/")) continue;
    std::vector<std::string> folders{root + unescaped(mountPoint)};
    std::istringstream below(group->path.substr(top.size()));
    for (std::string name; std::getline(below, name, '/');) {
      if (!name.empty()) folders.push_back(folders.back() + "/" + name);
    }
    if (folders.size() >= most.size()) most = std::move(folders);
  }
  return most;
}

CpuQuotas readCpuQuotas(const std::string& root) {
  CpuQuotas quotas{};
  std::size_t count = 0;
  for (const std::string& folder : controlGroupFolders("cpu", root)) {
    const std::uint32_t millicores = millicoresOf(folder);
    if (millicores == 0 || (count > 0 && millicores >= quotas[count - 1].millicores)) continue;
    struct stat status {};
    if (stat(folder.c_str(), &status) != 0) continue;
    // With more quotas than entries, the tightest takes the last.
    count = std::min(count + 1, quotas.size());
    quotas[count - 1] = {static_cast<std::uint32_t>(status.st_ino), millicores};
  }
  return quotas;
}

}  // namespace tutti
