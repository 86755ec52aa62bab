// NVML's calls that number, identify or relate devices. Like NVML, they ignore the process's CUDA_VISIBLE_DEVICES.
#include <cstring>
#include <map>
#include <mutex>

#include "callers.h"
#include "capacity.h"
#include "hook.h"
#include "nvml_handles.h"
#include "nvml_layouts.h"
#include "nvml_topology.h"
#include "real_gpus.h"
#include "runtime/gpu_identity.h"

namespace tutti::runtime {
namespace {

constexpr int kNotFound = 6;

int getHandleOf(const GpuIdentity& named, void** handle) {
  if (named.host != GpuIdentity::ownHost() || named.index < 0 || named.index >= jobGpuCount()) return kNotFound;
  return getHandleOfGpu(named.index, handle);
}

template <Name Function>
int getHandleByName(const char* name, void** handle) {
  if (name == nullptr || jobGpuCount() == 0) return real<Function>(name, handle);
  const std::optional<GpuIdentity> named = *name == 'G' ? GpuIdentity::fromUuid(name) : GpuIdentity::fromBusId(name);
  return named ? getHandleOf(*named, handle) : real<Function>(name, handle);
}

int getHandleByVersionedUuid(const VersionedUuid* uuid, void** handle) {
  std::optional<GpuIdentity> named;
  if (uuid != nullptr && jobGpuCount() != 0) {
    const auto byte = [&](int position) { return static_cast<uint8_t>(uuid->value[position]); };
    if (uuid->type == VersionedUuid::kText) named = GpuIdentity::fromUuid({uuid->value.data(), uuid->value.size()});
    if (uuid->type == VersionedUuid::kBinary && byte(0) * 256U + byte(1) == GpuIdentity::kUuidMark)
      named = GpuIdentity{byte(2), byte(3)};
  }
  return named ? getHandleOf(*named, handle) : real<"nvmlDeviceGetHandleByUUIDV">(uuid, handle);
}

// Calls the real function, and then lets `amend` put the virtual GPU's own answer in `answer`.
template <Name Function, typename Answer, typename Amend, typename... Rest>
int describe(void* handle, Answer* answer, Amend amend, Rest... rest) {
  check(real<Function>(realHandleOf(handle), answer, rest...));
  if (const std::optional<int> gpu = gpuOfHandle(handle)) amend(GpuIdentity{GpuIdentity::ownHost(), *gpu}, answer);
  return kSuccess;
}

void amendIndex(const GpuIdentity& identity, unsigned* index) { *index = identity.index; }

// Only the first group of digits differs from the real GPU's.
void amendUuid(const GpuIdentity& identity, char* text) {
  constexpr size_t kPrefix = std::string_view("GPU-01234567").size();
  if (std::strlen(text) >= kPrefix) identity.uuidText({}).copy(text, kPrefix);
}

template <size_t Size>
void writeText(std::array<char, Size>& field, const std::string& text) {
  field = {};
  text.copy(field.data(), Size - 1);
}

PciAddress addressOf(const GpuIdentity& identity) {
  return {static_cast<unsigned>(identity.domain()), static_cast<unsigned>(identity.bus()), 0};
}

void amendOldPciInfo(const GpuIdentity& identity, PciInfo* info) {
  info->address = addressOf(identity);
  writeText(info->legacyBusId, identity.busId());
}

template <typename Info>
void amendPciInfo(const GpuIdentity& identity, Info* info) {
  if constexpr (std::is_same_v<Info, PciInfo>) amendOldPciInfo(identity, info);
  info->address = addressOf(identity);
  writeText(info->busId, identity.busId(8));
}

template <typename Info>
void amendMemoryInfo(const GpuIdentity& identity, Info* info) {
  if (capacityOfEach() == 0) return;
  if constexpr (std::is_same_v<Info, VersionedMemoryInfo>) info->reserved = 0;
  info->total = capacityOfEach();
  info->used = bytesInUseOn(identity.index);
  info->free = info->total - std::min(info->total, info->used);
}

constexpr Word kMostTableBytes = 8192;

// The program may use each for as long as it runs.
struct WrappedTables {
  std::mutex mutex;
  std::map<void* const*, std::array<void*, kMostTableBytes / sizeof(Word)>> byRealTable;
};

// nvidia-smi calls private functions too, from a table whose first word is its size in bytes.
int getExportTable(void* const** table, const void* id) {
  const int result = real<"nvmlInternalGetExportTable">(table, id);
  if (result != kSuccess || jobGpuCount() == 0 || reinterpret_cast<Word>((*table)[0]) > kMostTableBytes) return result;
  auto& tables = immortal<WrappedTables>();
  const std::lock_guard lock(tables.mutex);
  auto& wrapped = tables.byRealTable[*table];
  wrapped[0] = (*table)[0];
  for (size_t index = 1; index < reinterpret_cast<Word>(wrapped[0]) / sizeof(Word); ++index) {
    void* function = (*table)[index];
    if (function == nullptr) continue;
    wrapped[index] = findsPciPath(id, index) ? hookPciPath(function) : wrapForVirtualHandles(function);
  }
  *table = wrapped.data();
  return kSuccess;
}

}  // namespace

// NVML's calls of its own functions come here too, and pass unchanged.
#define TUTTI_NVML_HOOK(label, parameters, arguments, ...) \
  TUTTI_HOOK(label, parameters, if (isNvml(caller)) return real<kThis> arguments; return __VA_ARGS__)

TUTTI_NVML_HOOK("nvmlInternalGetExportTable", (void* const** table, const void* id), (table, id),
                getExportTable(table, id))

TUTTI_NVML_HOOK("nvmlDeviceGetCount", (unsigned* count), (count), countGpus(count))
TUTTI_NVML_HOOK("nvmlDeviceGetCount_v2", (unsigned* count), (count), countGpus(count))
TUTTI_NVML_HOOK("nvmlDeviceGetHandleByIndex", (unsigned index, void** handle), (index, handle),
                getHandleOfGpu(index, handle))
TUTTI_NVML_HOOK("nvmlDeviceGetHandleByIndex_v2", (unsigned index, void** handle), (index, handle),
                getHandleOfGpu(index, handle))

#define TUTTI_HANDLE_BY_NAME(label) \
  TUTTI_NVML_HOOK(label, (const char* name, void** handle), (name, handle), getHandleByName<kThis>(name, handle))
TUTTI_HANDLE_BY_NAME("nvmlDeviceGetHandleByPciBusId")
TUTTI_HANDLE_BY_NAME("nvmlDeviceGetHandleByPciBusId_v2")
TUTTI_HANDLE_BY_NAME("nvmlDeviceGetHandleByUUID")
TUTTI_NVML_HOOK("nvmlDeviceGetHandleByUUIDV", (const VersionedUuid* uuid, void** handle), (uuid, handle),
                getHandleByVersionedUuid(uuid, handle))

#define TUTTI_DESCRIPTION(label, Answer, amend) \
  TUTTI_NVML_HOOK(label, (void* handle, Answer* answer), (handle, answer), describe<kThis>(handle, answer, amend))
TUTTI_DESCRIPTION("nvmlDeviceGetIndex", unsigned, amendIndex)
TUTTI_DESCRIPTION("nvmlDeviceGetPciInfo", PciInfo, amendOldPciInfo)
TUTTI_DESCRIPTION("nvmlDeviceGetPciInfo_v2", PciInfo, amendOldPciInfo)
TUTTI_DESCRIPTION("nvmlDeviceGetPciInfo_v3", PciInfo, amendPciInfo<PciInfo>)
TUTTI_DESCRIPTION("nvmlDeviceGetPciInfoExt", ExtendedPciInfo, amendPciInfo<ExtendedPciInfo>)
TUTTI_DESCRIPTION("nvmlDeviceGetMemoryInfo", MemoryInfo, amendMemoryInfo<MemoryInfo>)
TUTTI_DESCRIPTION("nvmlDeviceGetMemoryInfo_v2", VersionedMemoryInfo, amendMemoryInfo<VersionedMemoryInfo>)
TUTTI_NVML_HOOK("nvmlDeviceGetUUID", (void* handle, char* text, unsigned length), (handle, text, length),
                describe<kThis>(handle, text, amendUuid, length))

TUTTI_NVML_HOOK("nvmlDeviceGetTopologyCommonAncestor", (void* first, void* second, int* level), (first, second, level),
                getCommonAncestor(first, second, level))
TUTTI_NVML_HOOK("nvmlDeviceGetP2PStatus", (void* first, void* second, int capability, int* status),
                (first, second, capability, status), getPeerStatus(first, second, capability, status))
TUTTI_NVML_HOOK("nvmlDeviceGetTopologyNearestGpus", (void* handle, int level, unsigned* count, void** handles),
                (handle, level, count, handles), getNearestGpus(handle, level, count, handles))
TUTTI_NVML_HOOK("nvmlSystemGetTopologyGpuSet", (unsigned cpu, unsigned* count, void** handles), (cpu, count, handles),
                getGpusNearCpu(cpu, count, handles))

}  // namespace tutti::runtime
