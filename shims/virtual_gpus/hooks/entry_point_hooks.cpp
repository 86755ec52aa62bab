// Hands out the driver's hooks to code that asks CUDA for a function by name and version.
#include <string>

#include "devices.h"
#include "hook.h"

namespace tutti::runtime {
namespace {

constexpr int kNewestKnownVersion = 13000;

struct Variant {
  std::string_view name;
  int since;
  const char* suffix;
};

// The hooked variants of the functions that have had more than one up to kNewestKnownVersion.
constexpr std::array kVariants = std::to_array<Variant>({
    {"cuArray3DCreate", 3020, "_v2"},
    {"cuArrayCreate", 3020, "_v2"},
    {"cuCtxCreate", 3020, "_v2"},
    {"cuCtxCreate", 11040, "_v3"},
    {"cuCtxCreate", 12050, "_v4"},
    {"cuCtxDestroy", 4000, "_v2"},
    {"cuCtxGetDevice", 2000, ""},
    {"cuCtxGetDevice", 13000, "_v2"},
    {"cuDeviceGetUuid", 9020, ""},
    {"cuDeviceGetUuid", 11040, "_v2"},
    {"cuDevicePrimaryCtxRelease", 11000, "_v2"},
    {"cuDevicePrimaryCtxRelease", 7000, ""},
    {"cuDevicePrimaryCtxReset", 11000, "_v2"},
    {"cuDevicePrimaryCtxSetFlags", 11000, "_v2"},
    {"cuDevicePrimaryCtxSetFlags", 7000, ""},
    {"cuDeviceTotalMem", 3020, "_v2"},
    {"cuEventDestroy", 4000, "_v2"},
    {"cuEventRecord", 2000, ""},
    {"cuEventRecord", 7000, "_ptsz"},
    {"cuEventRecordWithFlags", 11010, ""},
    {"cuEventRecordWithFlags", 11010, "_ptsz"},
    {"cuGetProcAddress", 11030, ""},
    {"cuGetProcAddress", 12000, "_v2"},
    {"cuMemAdvise", 8000, ""},
    {"cuMemAdvise", 12020, "_v2"},
    {"cuMemAlloc", 3020, "_v2"},
    {"cuMemAllocAsync", 11020, ""},
    {"cuMemAllocAsync", 11020, "_ptsz"},
    {"cuMemAllocFromPoolAsync", 11020, ""},
    {"cuMemAllocFromPoolAsync", 11020, "_ptsz"},
    {"cuMemAllocPitch", 3020, "_v2"},
    {"cuMemFree", 3020, "_v2"},
    {"cuMemFreeAsync", 11020, ""},
    {"cuMemFreeAsync", 11020, "_ptsz"},
    {"cuMemGetInfo", 3020, "_v2"},
    {"cuMemPrefetchAsync", 8000, ""},
    {"cuMemPrefetchAsync", 12020, "_v2"},
    {"cuMemcpy2DAsync", 3020, "_v2"},
    {"cuMemcpy3DAsync", 3020, "_v2"},
    {"cuMemcpyDtoDAsync", 3020, "_v2"},
    {"cuMemcpyDtoHAsync", 3020, "_v2"},
    {"cuMemcpyHtoDAsync", 3020, "_v2"},
    {"cuStreamBatchMemOp", 11070, "_v2"},
    {"cuStreamBeginCapture", 10010, "_v2"},
    {"cuStreamBeginCapture", 10010, "_v2_ptsz"},
    {"cuStreamBeginCaptureToGraph", 12030, ""},
    {"cuStreamBeginCaptureToGraph", 12030, "_ptsz"},
    {"cuStreamEndCapture", 10000, ""},
    {"cuStreamEndCapture", 10000, "_ptsz"},
    {"cuStreamGetDevice", 12080, ""},
    {"cuStreamGetDevice", 12080, "_ptsz"},
    {"cuStreamWaitEvent", 3020, ""},
    {"cuStreamWaitEvent", 7000, "_ptsz"},
    {"cuStreamWaitValue32", 11070, "_v2"},
    {"cuStreamWaitValue64", 11070, "_v2"},
    {"cuStreamWriteValue32", 11070, "_v2"},
    {"cuStreamWriteValue64", 11070, "_v2"},
});

// The driver itself says whether `found` is the variant that a hook replaces. So variants with no hook, and any that a
// later driver adds, stay as they are.
void* hookIfSame(void* found, const char* name, int version, const char* suffix) {
  const std::string symbol = std::string(name) + suffix;
  void* hook = findHook(symbol.c_str());
  void* exported = hook != nullptr ? findReal(symbol.c_str()) : nullptr;
  if (exported == nullptr) return nullptr;
  if (found == exported) return hook;
  void* variant = nullptr;
  int status = 0;
  const uint64_t isPerThread = symbol.ends_with("_ptsz") ? 2 : 0;  // CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM.
  real<"cuGetProcAddress_v2">(name, &variant, version, isPerThread, &status);
  return found == variant ? hook : nullptr;
}

void* substitute(const char* name, void* found) {
  bool listed = false;
  for (const Variant& variant : kVariants) {
    if (variant.name != name) continue;
    listed = true;
    if (void* hook = hookIfSame(found, name, variant.since, variant.suffix)) return hook;
  }
  if (listed || findHook(name) == nullptr) return found;
  int version = 0;
  real<"cuDriverGetVersion">(&version);
  void* hook = hookIfSame(found, name, std::min(version, kNewestKnownVersion), "");
  return hook != nullptr ? hook : found;
}

// Every such function takes the name first and the place for the address second.
template <Name Function>
int lookUp(const Words& words) {
  // What the program then passes to the driver may be virtual.
  if constexpr (libraryOf(Function.text.data()) == Library::kRuntime) deviceCount();
  const int result = forward<Function>(words);
  auto* address = reinterpret_cast<void**>(words[1]);
  if (result == kSuccess && address != nullptr && *address != nullptr) {
    *address = substitute(reinterpret_cast<const char*>(words[0]), *address);
  }
  return result;
}

}  // namespace

TUTTI_WORD_HOOK("cuGetProcAddress", return lookUp<kThis>(words))
TUTTI_WORD_HOOK("cuGetProcAddress_v2", return lookUp<kThis>(words))
TUTTI_WORD_HOOK("cudaGetDriverEntryPoint", return lookUp<kThis>(words))
TUTTI_WORD_HOOK("cudaGetDriverEntryPoint_ptsz", return lookUp<kThis>(words))
TUTTI_WORD_HOOK("cudaGetDriverEntryPointByVersion", return lookUp<kThis>(words))
TUTTI_WORD_HOOK("cudaGetDriverEntryPointByVersion_ptsz", return lookUp<kThis>(words))

}  // namespace tutti::runtime
