#include "libraries.h"

#include <dlfcn.h>
#include <link.h>

#include <span>
#include <string>
#include <vector>

namespace tutti::runtime {
namespace {

constexpr const char* kDriverFile = "libcuda.so.1";
constexpr const char* kNvmlFile = "libnvidia-ml.so.1";

std::string_view fileName(std::string_view path) { return path.substr(path.rfind('/') + 1); }

// Python wheels that bundle the runtime put a hash into its name.
bool isRuntimeFile(std::string_view path) {
  const std::string_view name = fileName(path);
  return name.starts_with("libcudart.so") || name.starts_with("libcudart-");
}

template <typename Visit>
void forEachLoadedObject(Visit visit) {
  const auto callback = [](dl_phdr_info* object, size_t /*size*/, void* context) {
    (*static_cast<Visit*>(context))(*object);
    return 0;
  };
  dl_iterate_phdr(callback, &visit);
}

const ElfW(Dyn) * dynamicSection(const dl_phdr_info& object) {
  for (int index = 0; index < object.dlpi_phnum; ++index) {
    const ElfW(Phdr)& segment = object.dlpi_phdr[index];
    if (segment.p_type == PT_DYNAMIC) return reinterpret_cast<const ElfW(Dyn)*>(object.dlpi_addr + segment.p_vaddr);
  }
  return nullptr;
}

// Null if the object has no such table.
template <typename Entry>
const Entry* dynamicTable(const dl_phdr_info& object, ElfW(Sxword) tag) {
  for (const ElfW(Dyn)* entry = dynamicSection(object); entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != tag) continue;
    const ElfW(Addr) address = entry->d_un.d_ptr;  // The loader leaves a read-only section unrelocated.
    return reinterpret_cast<const Entry*>(address < object.dlpi_addr ? address + object.dlpi_addr : address);
  }
  return nullptr;
}

bool needsRuntime(const dl_phdr_info& object) {
  const char* strings = dynamicTable<char>(object, DT_STRTAB);
  for (const ElfW(Dyn)* entry = dynamicSection(object); entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == DT_NEEDED && isRuntimeFile(strings + entry->d_un.d_val)) return true;
  }
  return false;
}

// The second word of either kind of hash table bounds the undefined symbols. In GNU's it is the first hashed symbol,
// which they precede, and in the other it is the number of symbols.
void listImports(const dl_phdr_info& object, std::string_view prefix, std::vector<std::string>& names) {
  const auto* hashes = dynamicTable<ElfW(Word)>(object, DT_GNU_HASH);
  if (hashes == nullptr) hashes = dynamicTable<ElfW(Word)>(object, DT_HASH);
  const auto* symbols = dynamicTable<ElfW(Sym)>(object, DT_SYMTAB);
  const char* strings = dynamicTable<char>(object, DT_STRTAB);
  if (hashes == nullptr || symbols == nullptr || strings == nullptr) return;
  for (const ElfW(Sym) & symbol : std::span(symbols, hashes[1])) {
    const std::string_view name = strings + symbol.st_name;
    if (symbol.st_shndx == SHN_UNDEF && name.starts_with(prefix)) names.emplace_back(name);
  }
}

// By handle, because Python's extensions and their libraries are outside the scope that RTLD_NEXT searches.
void* openLoaded(const char* file) { return dlopen(file, RTLD_LAZY | RTLD_NOLOAD); }

void* openRuntime() {
  std::string path;
  forEachLoadedObject([&](const dl_phdr_info& object) {
    if (path.empty() && isRuntimeFile(object.dlpi_name)) path = object.dlpi_name;
  });
  return path.empty() ? nullptr : openLoaded(path.c_str());
}

void* openThisLibrary() {
  Dl_info self{};
  return dladdr(reinterpret_cast<void*>(&findHook), &self) != 0 ? openLoaded(self.dli_fname) : nullptr;
}

// Handles are never closed, so that addresses found through them stay valid. No lock is held while the loader's is
// taken: a constructor that the loader is running may call in here.
template <typename Open>
void* lookUp(std::atomic<void*>& handle, Open open, const char* name) {
  if (handle == nullptr) handle = open();
  void* address = handle != nullptr ? realDlsym()(handle, name) : nullptr;
  if (address == nullptr) dlerror();  // Our failures are not the program's to find.
  return address;
}

}  // namespace

Dlsym realDlsym() {
  static constinit std::atomic<void*> address{nullptr};
  // It moved into libc in 2.34; before that it had each architecture's first version.
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.17", "GLIBC_2.2.5"}) {
    if (address == nullptr) address = dlvsym(RTLD_NEXT, "dlsym", version);
  }
  return reinterpret_cast<Dlsym>(address.load());
}

bool loadDriver() { return dlopen(kDriverFile, RTLD_LAZY) != nullptr; }

bool loadNvml() { return dlopen(kNvmlFile, RTLD_LAZY) != nullptr; }

void* findReal(const char* name) {
  static constinit std::atomic<void*> runtime{nullptr};
  static constinit std::atomic<void*> driver{nullptr};
  static constinit std::atomic<void*> nvml{nullptr};
  const std::optional<Library> library = libraryOf(name);
  if (library == Library::kRuntime) return lookUp(runtime, openRuntime, name);
  const bool isNvml = library == Library::kNvml;
  const auto open = [&] { return openLoaded(isNvml ? kNvmlFile : kDriverFile); };
  return lookUp(isNvml ? nvml : driver, open, name);
}

void* findHook(const char* name) {
  static constinit std::atomic<void*> self{nullptr};
  return lookUp(self, openThisLibrary, name);
}

std::optional<LoadedObject> findObjectAt(const void* address) {
  std::optional<LoadedObject> found;
  forEachLoadedObject([&](const dl_phdr_info& object) {
    const char* start = nullptr;
    const char* end = nullptr;
    for (const ElfW(Phdr) & segment : std::span(object.dlpi_phdr, object.dlpi_phnum)) {
      if (segment.p_type != PT_LOAD) continue;  // These are in the order of their addresses.
      const auto* loaded = reinterpret_cast<const char*>(object.dlpi_addr + segment.p_vaddr);
      if (start == nullptr) start = loaded;
      end = loaded + segment.p_memsz;
    }
    if (address >= start && address < end) found = {fileName(object.dlpi_name), start, end};
  });
  return found;
}

// The hooks are looked up afterwards, since the loader's list is locked while it is walked.
bool importsUnhooked(std::string_view prefix) {
  std::vector<std::string> names;
  forEachLoadedObject([&](const dl_phdr_info& object) { listImports(object, prefix, names); });
  return std::ranges::any_of(names, [](const std::string& name) { return findHook(name.c_str()) == nullptr; });
}

RuntimeUsers findRuntimeUsers() {
  RuntimeUsers users;
  bool first = true;
  std::string_view firstRuntime;
  forEachLoadedObject([&](const dl_phdr_info& object) {
    const bool needs = needsRuntime(object);
    if (first) users.executable = needs;
    first = false;
    users.anyObject = users.anyObject || needs;
    if (!isRuntimeFile(object.dlpi_name)) return;
    if (firstRuntime.empty()) firstRuntime = fileName(object.dlpi_name);
    users.severalVersions = users.severalVersions || firstRuntime != fileName(object.dlpi_name);
  });
  return users;
}

}  // namespace tutti::runtime
