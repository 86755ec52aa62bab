// What the benchmark programs share: their flags, and how a target is shown.
#pragma once

#include <algorithm>
#include <cstdio>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "perf/input.h"

namespace tutti::bench {

// `--name value` pairs.
class Flags {
 public:
  // Only the names in `defaults` are accepted.
  Flags(std::span<char*> arguments, std::map<std::string, std::string> defaults) : values_(std::move(defaults)) {
    for (std::size_t i = 0; i < arguments.size(); i += 2) {
      const std::string name = arguments[i];
      if (name == "--help" || name == "-h") {
        wantsHelp_ = true;
        return;
      }
      if (!values_.contains(name)) throw perf::UsageError("unknown flag '" + name + "'");
      if (i + 1 == arguments.size()) throw perf::UsageError(name + " needs a value");
      values_[name] = arguments[i + 1];
    }
  }

  bool wantsHelp() const { return wantsHelp_; }
  const std::string& text(const std::string& name) const { return values_.at(name); }
  std::size_t bytes(const std::string& name) const { return perf::parseBytes(name, text(name)); }
  int integer(const std::string& name, int least, int most) const {
    return perf::parseInteger(name, text(name), least, most);
  }

  // A value that is separated by commas.
  std::vector<std::string> list(const std::string& name) const {
    const std::string& all = text(name);
    std::vector<std::string> items;
    for (std::size_t start = 0; start <= all.size();) {
      const std::size_t end = std::min(all.find(',', start), all.size());
      items.push_back(all.substr(start, end - start));
      start = end + 1;
    }
    return items;
  }

 private:
  std::map<std::string, std::string> values_;
  bool wantsHelp_ = false;
};

enum class Bound { AtLeast, AtMost };

inline void printTarget(const std::string& what, double value, const char* unit, Bound bound, double target) {
  const bool met = bound == Bound::AtLeast ? value >= target : value <= target;
  std::printf("target %-6s  %s: %.2f%s (%s %g%s)\n", met ? "met" : "MISSED", what.c_str(), value, unit,
              bound == Bound::AtLeast ? "at least" : "at most", target, unit);
  std::fflush(stdout);
}

}  // namespace tutti::bench
