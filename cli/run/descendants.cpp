#include "descendants.h"

#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <vector>

#include "system.h"

namespace tutti::cli::run {
namespace {

// /proc/PID/children would be quicker, but not every kernel has it.
std::vector<pid_t> children() {
  std::vector<pid_t> found;
  for (const std::filesystem::path entry : entriesOf("/proc")) {
    if (entry.filename().native().find_first_not_of("0123456789") != std::string::npos) continue;
    // "PID (NAME) STATE PARENT ...", where the name may hold anything.
    std::string status;
    std::ifstream file(entry / "stat");
    std::getline(file, status, '\0');
    std::istringstream fields(status.substr(status.rfind(')') + 1));
    char state = 0;
    pid_t parent = 0;
    if (fields >> state >> parent && parent == getpid()) found.push_back(std::stoi(status));
  }
  return found;
}

bool hasChildren() {
  siginfo_t ignored{};
  return waitid(P_ALL, 0, &ignored, WEXITED | WNOHANG | WNOWAIT) == 0;
}

}  // namespace

void adoptOrphans() { checkSystem(prctl(PR_SET_CHILD_SUBREAPER, 1), "become a subreaper"); }

// A generation at a time: the ids of our own children cannot be reused before we reap them, so no unrelated process is
// killed.
void killDescendants() {
  while (hasChildren()) {
    std::vector<pid_t> generation = children();
    std::erase_if(generation, [](pid_t child) { return kill(child, SIGKILL) != 0; });
    if (generation.empty()) return;  // What is left runs as another user.
    for (const pid_t child : generation) waitpid(child, nullptr, 0);
  }
}

}  // namespace tutti::cli::run
