// The ncclParam entry points, which read the table of settings by variable name.
#include <cstdio>

#include "api/boundary.h"
#include "base/os/files.h"
#include "base/settings/settings.h"

namespace tutti::api {
namespace {

const Setting& settingNamed(const char* key) {
  const Setting* setting = findSetting(&required(key, "key"));
  if (setting == nullptr) fail(Status::InvalidArgument, "there is no parameter {}", key);
  return *setting;
}

const Setting& settingOf(ncclParamHandle_t handle) {
  for (const Setting& setting : allSettings()) {
    if (static_cast<const void*>(&setting) == handle) return setting;
  }
  fail(Status::InvalidArgument, "the handle did not come from ncclParamBind");
}

template <class Integer>
ncclResult_t getInteger(const char* function, ncclParamHandle_t handle, Integer* out) {
  return guarded(function, [&] {
    const Setting& setting = settingOf(handle);
    if (setting.kind != Setting::Kind::Integer) fail(Status::InvalidArgument, "{} is not an integer", setting.name);
    const std::int64_t number = Settings().number(setting.name);
    if (!std::in_range<Integer>(number))
      fail(Status::InvalidArgument, "{} is {}, which does not fit", setting.name, number);
    required(out, "out") = static_cast<Integer>(number);
  });
}

}  // namespace
}  // namespace tutti::api

using namespace tutti;
using namespace tutti::api;

TUTTI_API(ncclParamBind, ncclParamHandle_t* out, const char* key) {
  return guarded(__func__, [&] {
    required(out, "out") = reinterpret_cast<ncclParamHandle_t>(const_cast<Setting*>(&settingNamed(key)));
  });
}

TUTTI_API(ncclParamGetI8, ncclParamHandle_t h, int8_t* out) { return getInteger(__func__, h, out); }
TUTTI_API(ncclParamGetI16, ncclParamHandle_t h, int16_t* out) { return getInteger(__func__, h, out); }
TUTTI_API(ncclParamGetI32, ncclParamHandle_t h, int32_t* out) { return getInteger(__func__, h, out); }
TUTTI_API(ncclParamGetI64, ncclParamHandle_t h, int64_t* out) { return getInteger(__func__, h, out); }
TUTTI_API(ncclParamGetU8, ncclParamHandle_t h, uint8_t* out) { return getInteger(__func__, h, out); }
TUTTI_API(ncclParamGetU16, ncclParamHandle_t h, uint16_t* out) { return getInteger(__func__, h, out); }
TUTTI_API(ncclParamGetU32, ncclParamHandle_t h, uint32_t* out) { return getInteger(__func__, h, out); }
TUTTI_API(ncclParamGetU64, ncclParamHandle_t h, uint64_t* out) { return getInteger(__func__, h, out); }

TUTTI_API(ncclParamGetStr, ncclParamHandle_t h, const char** out) {
  return guarded(__func__, [&] {
    thread_local std::string held;
    held = Settings().shown(settingOf(h).name);
    required(out, "out") = held.c_str();
  });
}

TUTTI_API(ncclParamGet, ncclParamHandle_t h, void* out, int maxLen, int* len) {
  return guarded(__func__, [&] {
    const Setting& setting = settingOf(h);
    const Settings settings;
    std::string bytes = settings.shown(setting.name) + '\0';
    if (setting.kind == Setting::Kind::Integer) {
      const std::int64_t number = settings.number(setting.name);
      bytes.assign(reinterpret_cast<const char*>(&number), sizeof number);
    }
    required(len, "len") = static_cast<int>(bytes.size());
    if (*len > maxLen) fail(Status::InvalidArgument, "{} needs {} bytes, but maxLen is {}", setting.name, *len, maxLen);
    bytes.copy(&required(static_cast<char*>(out), "out"), bytes.size());
  });
}

TUTTI_API(ncclParamGetParameter, const char* key, const char** value, int* valueLen) {
  return guarded(__func__, [&] {
    required(value, "value") = nullptr;
    required(valueLen, "valueLen") = 0;
    thread_local std::string held;
    held = Settings().shown(settingNamed(key).name);
    *value = held.c_str();
    *valueLen = static_cast<int>(held.size());
  });
}

TUTTI_API(ncclParamGetAllParameterKeys, const char*** table, int* tableLen) {
  return guarded(__func__, [&] {
    thread_local std::vector<const char*> keys;
    keys.clear();
    for (const Setting& setting : allSettings()) keys.push_back(setting.name);
    required(table, "table") = keys.data();
    required(tableLen, "tableLen") = static_cast<int>(keys.size());
  });
}

TUTTI_API_AS(void, ncclParamDumpAll, void) {
  guarded(__func__, [] {
    const Settings settings;
    const FileSizeSignalBlocked blocked;
    for (const Setting& setting : allSettings())
      std::puts(text("{}={}", setting.name, settings.shown(setting.name)).c_str());
    std::fflush(stdout);
  });
}
