#include "doctor/finding.h"

#include <fcntl.h>

#include <csignal>
#include <sstream>

#include "base/error.h"
#include "base/os/system.h"
#include "common/child.h"
#include "common/process.h"

namespace tutti::cli::doctor {

Findings examine(const std::function<Findings()>& check, Seconds limit, const std::string& fix) {
  const auto checkAndTell = [&] {
    // What a library prints must not get among the findings.
    const FileDescriptor parent(checkSystem(fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, 0), "keep the output"));
    dup2(STDERR_FILENO, STDOUT_FILENO);
    std::signal(SIGXFSZ, SIG_IGN);  // The call then fails, and says what it was for.
    for (Finding& finding : check()) {
      std::erase(finding.detail, '\0');
      writeAll(parent.get(), static_cast<char>(finding.verdict) + finding.detail + '\0' + finding.fix + '\0');
    }
    return 0;
  };
  ChildOutcome outcome;
  try {
    outcome = runChild(limit, checkAndTell);
  } catch (const std::exception& error) {
    return {{Verdict::Failure, error.what(), "Raise `ulimit -u` and `ulimit -n`, or the container's limits."}};
  }
  if (!outcome.trouble.empty()) {
    const std::vector<std::string_view> lines = split(outcome.errors, '\n');
    const bool threw = outcome.trouble == "exited with status 1" && !lines.empty();
    return {{Verdict::Failure, threw ? std::string(lines.back()) : "the check " + outcome.trouble, fix}};
  }
  Findings findings;
  std::istringstream fields(outcome.output);
  for (char verdict = 0; fields.get(verdict);) {
    Finding& finding = findings.emplace_back(Finding{static_cast<Verdict>(verdict), ""});
    std::getline(std::getline(fields, finding.detail, '\0'), finding.fix, '\0');
  }
  return findings;
}

}  // namespace tutti::cli::doctor
