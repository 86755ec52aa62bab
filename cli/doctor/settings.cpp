#include "doctor/settings.h"

#include <cstring>

#include "base/error.h"
#include "base/log.h"
#include "base/settings/settings.h"
#include "common/child.h"
#include "common/spelling.h"
#include "common/terminal.h"
#include "net/address_list.h"
#include "topo/machine.h"

namespace tutti::cli::doctor {
namespace {

constexpr const char* kCorrectIt =
    "Correct it or unset it. It is in the environment, NCCL_CONF_FILE, ~/.nccl.conf or /etc/nccl.conf.";

// Of a value that it ignores the library only complains on standard error.
void addComplaints(Findings& findings, Seconds limit) {
  const ChildOutcome outcome = runChild(limit, [] {
    leaveLogFileAlone();
    const Settings settings;
    for (const Setting& setting : allSettings()) {
      if (std::string_view(setting.name).starts_with("NCCL_")) settings.value(setting.name);
    }
    return 0;
  });
  if (!outcome.trouble.empty()) fail(Status::SystemError, "reading the settings {}", outcome.trouble);
  for (std::string_view line : split(outcome.errors, '\n')) {
    if (line.starts_with("tutti: ")) line.remove_prefix(line.find(' ') + 1);
    findings.push_back({Verdict::Warning, std::string(line), kCorrectIt});
  }
}

void addMisspellings(const Settings& settings, Findings& findings) {
  std::vector<std::string_view> names = settings.namesInFiles();
  for (char** entry = environ; *entry != nullptr; ++entry) names.emplace_back(*entry, std::strcspn(*entry, "="));
  for (const std::string_view name : names) {
    // Other libraries have names such as HCCL_BUFFSIZE.
    if (!name.starts_with("NC") && !name.starts_with("TU")) continue;
    if (const char* meant = likelyMeant(name, allSettings()); meant != nullptr && name != meant) {
      findings.push_back({Verdict::Warning, text("{} is not a setting", name), text("Did you mean {}?", meant)});
    }
  }
}

// Fails as a job would. An address is not looked up.
void tryValue(std::string_view name, const std::string& value, Findings& findings) {
  if (name == "NCCL_COMM_ID") static_cast<void>(net::HostAndPort(name, value));
  if (name != "NCCL_TOPO_FILE") return;
  try {
    static_cast<void>(tutti::topo::Machine(tutti::topo::Description::read(value)));
  } catch (const Error& error) {
    const Verdict verdict = error.status() == Status::SystemError ? Verdict::Warning : Verdict::Failure;
    findings.push_back({verdict, text("{}: {}", name, error.what()), kCorrectIt});
  }
}

}  // namespace

void leaveLogFileAlone() {
  const char* const name = "NCCL_DEBUG_FILE";
  const std::string given(variable(name));
  setenv(name, "/dev/null", 1);
  log::reload();
  setenv(name, given.c_str(), 1);
}

Findings checkSettings(Seconds limit) {
  Findings findings;
  addComplaints(findings, limit);
  leaveLogFileAlone();
  const Settings settings;
  addMisspellings(settings, findings);
  std::vector<std::string> inForce;
  std::vector<std::string> idle;
  for (const Setting& setting : allSettings()) {
    try {
      const std::string value = settings.value(setting.name);
      if (value == setting.fallback) continue;
      tryValue(setting.name, value, findings);
      (setting.meaning.empty() ? idle : inForce).push_back(text("{}={}", setting.name, settings.shown(setting.name)));
    } catch (const Error& error) {
      findings.push_back({Verdict::Failure, error.what(), kCorrectIt});
    }
  }
  if (!inForce.empty()) findings.push_back({Verdict::Note, "set: " + listed(inForce)});
  if (!idle.empty()) findings.push_back({Verdict::Note, "with no effect in Tutti: " + listed(idle)});
  if (findings.empty()) findings.push_back({Verdict::Ok, "all have their defaults"});
  return findings;
}

}  // namespace tutti::cli::doctor
