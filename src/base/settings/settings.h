// Settings come from the environment, then from NCCL's configuration files, then from the table's defaults.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tutti {

struct Setting {
  enum class Kind { Text, Integer, Choice, Time };

  const char* name;
  Kind kind;
  std::string_view fallback;  // Empty for "unset".
  std::string_view meaning;   // Empty for a variable of NCCL's that has no effect here.
  std::string_view choices{};
  std::int64_t least = 0;
  std::int64_t most = 0;
};

std::span<const Setting> allSettings();
const Setting* findSetting(std::string_view name);

class Settings {
 public:
  static constexpr std::int64_t kUnset = -1;

  Settings();

  // A bad value of a TUTTI_ variable is an error. One of an NCCL_ variable is reported and the default is used,
  // because NCCL runs on with it too.
  std::string value(std::string_view name) const;
  // The value, unless it is a secret.
  std::string shown(std::string_view name) const {
    return name.ends_with("SECRET") && !value(name).empty() ? "(hidden)" : value(name);
  }
  // An integer's value or a choice's position, or kUnset.
  std::int64_t number(std::string_view name) const;

  std::chrono::milliseconds duration(std::string_view name) const { return std::chrono::milliseconds(number(name)); }

  // Every name that the configuration files set, whether it is a setting or not.
  std::vector<std::string_view> namesInFiles() const;
  // Checks every value, and logs those that are set.
  void validate() const;

 private:
  void readFile(const std::string& path);
  std::string_view given(const Setting& setting) const;

  std::map<std::string, std::string, std::less<>> fromFiles_;
};

}  // namespace tutti
