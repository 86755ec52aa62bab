#include "transport/net_plugin.h"

#include <dlfcn.h>

#include <cstdarg>
#include <cstdio>
#include <map>
#include <mutex>
#include <utility>

#include "base/arithmetic.h"
#include "base/error.h"
#include "base/immortal.h"
#include "base/log.h"
#include "base/settings/network.h"

namespace tutti::cluster {
namespace {

namespace abi = plugin_abi;

// NCCL's, and then RCCL's.
constexpr std::array kLibraryPrefixes = {"libnccl-net", "librccl-net"};
constexpr std::string_view kDefaultCandidate = "libnccl-net.so";
// The limit of the versions that do not state one.
constexpr std::size_t kMostUnstatedBytes = 1024 * kMiB;

// A plug-in returns only a code, and gives the cause in a warning just before.
using PluginMessage = std::array<char, 1024>;
constinit thread_local PluginMessage firstWarning{};

[[gnu::format(printf, 5, 6)]] void logForPlugin(int level, unsigned long subsystems, const char* file, int line,
                                                const char* format, ...) noexcept try {
  const log::Topic topic = (subsystems & (abi::kLogInit | abi::kLogNet)) != 0 ? log::Topic::Init : log::Topic::Env;
  const bool isWanted = level == abi::kLogInfo && (subsystems & (abi::kLogInit | abi::kLogNet | abi::kLogEnv)) != 0;
  if (level != abi::kLogWarn && !(isWanted && log::enabled(topic))) return;
  PluginMessage message;
  va_list arguments;
  va_start(arguments, format);
  std::vsnprintf(message.data(), message.size(), format, arguments);
  va_end(arguments);
  if (level == abi::kLogInfo) return log::info(topic, message.data());
  if (firstWarning[0] == '\0') firstWarning = message;
  log::warn(message.data(), file != nullptr ? file : "", line);
} catch (const std::exception&) {  // Out of memory. Nothing may be thrown through the plug-in.
}

abi::Result ignoreProfilerEvent(void** /*event*/, int /*type*/, void* /*parent*/, std::int64_t /*plugin*/,
                                void* /*data*/) {
  return 0;
}

template <class Function, class... Arguments>
void callPlugin(const char* plugin, const char* action, Function function, Arguments... arguments) {
  firstWarning[0] = '\0';
  const abi::Result result = function != nullptr ? function(arguments...) : static_cast<int>(Status::InternalError);
  if (result == 0) return;
  fail(Status::SystemError, "the net plug-in {} cannot {}: {}", plugin, action,
       firstWarning[0] != '\0' ? std::string(trim(firstWarning.data())) : text("it returned error {}", result));
}

// NCCL loads, starts and finalizes plug-ins under one lock, so they may rely on that.
struct LoadedPlugins {
  std::mutex mutex;
  std::map<const void*, std::unique_ptr<NetPlugin>> byTable;
};

template <int Version>
class ContextOfVersion final : public PluginContext {
 public:
  using Table = abi::Table<Version>;

  ContextOfVersion(const Table& table, int device, std::uint64_t communicator, int trafficClass)
      : table_(table), device_(device), config_{trafficClass} {
    if constexpr (Version >= 11) {
      const std::lock_guard lock(immortal<LoadedPlugins>().mutex);
      call("start", table_.init, &context_, communicator, &config_, logForPlugin, ignoreProfilerEvent);
    }
  }
  ~ContextOfVersion() override {
    if constexpr (Version >= 11) {
      const std::lock_guard lock(immortal<LoadedPlugins>().mutex);
      if (table_.finalize != nullptr) table_.finalize(context_);
    }
  }

  void* listen(abi::Handle& handle) override {
    void* listener = nullptr;
    if constexpr (Version >= 11) {
      call("listen", table_.listen, context_, device_, &handle, &listener);
    } else {
      call("listen", table_.listen, device_, &handle, &listener);
    }
    return listener;
  }

  void* connect(abi::Handle& handle) override {
    void* comm = nullptr;
    void* offload = nullptr;
    if constexpr (Version >= 11) {
      call("connect", table_.connect, context_, device_, &handle, &comm, &offload);
    } else if constexpr (Version == 10) {
      call("connect", table_.connect, device_, &config_, &handle, &comm, &offload);
    } else if constexpr (Version >= 7) {
      call("connect", table_.connect, device_, &handle, &comm, &offload);
    } else {
      call("connect", table_.connect, device_, &handle, &comm);
    }
    return comm;
  }

  void* accept(void* listener) override {
    void* comm = nullptr;
    void* offload = nullptr;
    if constexpr (Version >= 7) {
      call("accept a connection", table_.accept, listener, &comm, &offload);
    } else {
      call("accept a connection", table_.accept, listener, &comm);
    }
    return comm;
  }

  void* registerMemory(void* comm, std::span<std::byte> memory, bool onGpu) override {
    using Size = typename Table::RegionSize;
    if (std::cmp_greater(memory.size(), std::numeric_limits<Size>::max()))
      fail(Status::SystemError, "the net plug-in {} cannot register 2 GiB or more at once", table_.name);
    void* registration = nullptr;
    call("register memory", table_.regMr, comm, memory.data(), static_cast<Size>(memory.size()),
         onGpu ? abi::kGpuMemory : abi::kHostMemory, &registration);
    return registration;
  }

  void* send(void* comm, std::span<std::byte> data, void* registration) override {
    void* request = nullptr;
    const auto bytes = static_cast<typename Table::Size>(data.size());
    if constexpr (Version >= 10) {
      call("send", table_.isend, comm, data.data(), bytes, 0, registration, nullptr, &request);
    } else {
      call("send", table_.isend, comm, data.data(), bytes, 0, registration, &request);
    }
    return request;
  }

  void* receive(void* comm, std::span<std::byte> data, void* registration) override {
    void* request = nullptr;
    void* address = data.data();
    auto bytes = static_cast<typename Table::Size>(data.size());
    int tag = 0;
    void* event = nullptr;
    if constexpr (Version >= 10) {
      call("receive", table_.irecv, comm, 1, &address, &bytes, &tag, &registration, &event, &request);
    } else {
      call("receive", table_.irecv, comm, 1, &address, &bytes, &tag, &registration, &request);
    }
    return request;
  }

  void* flush(void* comm, std::span<std::byte> data, void* registration) override {
    void* request = nullptr;
    void* address = data.data();
    int bytes = static_cast<int>(data.size());
    call("flush GPU memory", table_.iflush, comm, 1, &address, &bytes, &registration, &request);
    return request;
  }

  std::optional<std::size_t> test(void* request) override {
    int isDone = 0;
    int bytes = 0;
    call("complete a transfer", table_.test, request, &isDone, &bytes);
    return isDone != 0 ? std::optional<std::size_t>(bytes) : std::nullopt;
  }

  void deregister(void* comm, void* registration) noexcept override { table_.deregMr(comm, registration); }
  void closeListener(void* listener) noexcept override { table_.closeListen(listener); }
  void close(void* comm, bool sends) noexcept override { (sends ? table_.closeSend : table_.closeRecv)(comm); }

 private:
  template <class... Arguments>
  void call(const char* action, Arguments... arguments) const {
    callPlugin(table_.name, action, arguments...);
  }

  const Table& table_;
  int device_;
  abi::Config config_;
  void* context_ = nullptr;
};

template <int Version>
class PluginOfVersion final : public NetPlugin {
 public:
  using Table = abi::Table<Version>;

  explicit PluginOfVersion(const void* table) : table_(*static_cast<const Table*>(table)) {}

  std::string name() const override { return table_.name; }
  // From version 7 the ABI allows 32. Half of that already keeps 4 MiB in flight.
  std::size_t mostRequests() const override { return Version >= 7 ? 16 : 8; }

  // A second init after a failed one can report success without having started anything, so the failure is kept.
  const std::vector<PluginDevice>& start() override {
    const std::lock_guard lock(immortal<LoadedPlugins>().mutex);
    if (devices_.empty() && !failure_) {
      try {
        init();
        devices_ = usableDevices();
      } catch (...) {
        failure_ = currentError();
      }
    }
    if (failure_) throw Error(*failure_);
    return devices_;
  }

  std::unique_ptr<PluginContext> open(int device, std::uint64_t communicator, int trafficClass) override {
    return std::make_unique<ContextOfVersion<Version>>(table_, device, communicator, trafficClass);
  }

 private:
  // From version 11 a plug-in stops when its last context is finalized. This context keeps it going.
  void init() {
    if constexpr (Version >= 11) {
      callPlugin(table_.name, "start", table_.init, &context_, 0, &config_, logForPlugin, ignoreProfilerEvent);
    } else if constexpr (Version == 10) {
      callPlugin(table_.name, "start", table_.init, logForPlugin, ignoreProfilerEvent);
    } else {
      callPlugin(table_.name, "start", table_.init, logForPlugin);
    }
  }

  std::vector<PluginDevice> usableDevices() const {
    int count = 0;
    callPlugin(table_.name, "count its devices", table_.devices, &count);
    std::vector<PluginDevice> usable;
    const char* whyNone = "it has no device";
    for (int number = 0; number < count; ++number) {
      typename Table::Properties given{};
      callPlugin(table_.name, "describe a device", table_.getProperties, number, &given);
      if (given.offload != 0 || (given.memoryKinds & abi::kHostMemory) == 0) {
        whyNone = given.offload != 0 ? "its devices need NCCL's own kernels" : "its devices take no host memory";
        continue;
      }
      const topo::Nic nic{given.name != nullptr ? given.name : "", given.port,
                          given.sysfsPath != nullptr ? given.sysfsPath : "", given.megabits,
                          (given.memoryKinds & abi::kGpuMemory) != 0};
      PluginDevice& device = usable.emplace_back(PluginDevice{number, nic, kMostUnstatedBytes});
      if constexpr (Version >= 9) {
        if (given.mostMessageBytes != 0) device.mostMessageBytes = given.mostMessageBytes;
        device.needsFlush = given.alwaysFlush != 0;
      }
    }
    if (usable.empty()) fail(Status::SystemError, "the net plug-in {} cannot be used: {}", table_.name, whyNone);
    return usable;
  }

  const Table& table_;
  abi::Config config_{Network::kNoTrafficClass};
  void* context_ = nullptr;
  std::vector<PluginDevice> devices_;
  std::optional<Error> failure_;
};

// Null if the library has no version from this one down.
template <int Version>
NetPlugin* newestPluginIn(void* library) {
  if constexpr (Version < abi::kOldestVersion) {
    return nullptr;
  } else {
    const void* table = dlsym(library, text("ncclNetPlugin_v{}", Version).c_str());
    if (table == nullptr || *static_cast<const char* const*>(table) == nullptr)
      return newestPluginIn<Version - 1>(library);
    std::unique_ptr<NetPlugin>& plugin = immortal<LoadedPlugins>().byTable[table];
    if (!plugin) {
      plugin = std::make_unique<PluginOfVersion<Version>>(table);
      log::info(log::Topic::Init, text("NET/Plugin: Loaded net plugin {} (v{})", plugin->name(), Version));
    }
    return plugin.get();
  }
}

std::vector<std::string> filesFor(const std::string& candidate) {
  std::vector<std::string> files;
  const bool isFile =
      candidate.find('/') != std::string::npos || (candidate.starts_with("lib") && candidate.ends_with(".so"));
  if (candidate != kDefaultCandidate) files.push_back(candidate);
  for (const char* prefix : kLibraryPrefixes) {
    if (candidate == kDefaultCandidate) files.push_back(text("{}.so", prefix));
    if (!isFile) files.push_back(text("{}-{}.so", prefix, candidate));
  }
  return files;
}

// Null if none of the files exists.
void* openPluginLibrary(const std::string& candidate) {
  if (equalIgnoringCase(candidate, "STATIC_PLUGIN")) return dlopen(nullptr, RTLD_NOW);  // It is part of the program.
  for (const std::string& file : filesFor(candidate)) {
    if (void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
    // The message starts with the file that could not be opened, which may be one that the plug-in needs.
    const std::string why = dlerror();
    if (!why.starts_with(file + ": ") || !why.ends_with(std::generic_category().message(ENOENT)))
      fail(Status::SystemError, "the net plug-in {} cannot be loaded: {}", file, why);
  }
  return nullptr;
}

}  // namespace

std::vector<std::string> NetPlugin::candidates(const Settings& settings) {
  const std::string given = settings.value("NCCL_NET_PLUGIN");
  if (given.empty()) return {std::string(kDefaultCandidate)};
  if (equalIgnoringCase(given, "none")) return {};
  const std::vector<std::string_view> names = split(given, ',');
  return {names.begin(), names.end()};
}

NetPlugin* NetPlugin::load(const std::string& candidate) {
  const std::lock_guard lock(immortal<LoadedPlugins>().mutex);
  void* library = openPluginLibrary(candidate);
  if (library == nullptr && candidate == kDefaultCandidate) return nullptr;
  if (library == nullptr)
    fail(Status::SystemError, "the net plug-in {} of NCCL_NET_PLUGIN is not on the library path", candidate);
  if (NetPlugin* plugin = newestPluginIn<abi::kNewestVersion>(library)) return plugin;
  fail(Status::SystemError, "the net plug-in {} has none of versions {} to {} of NCCL's interface", candidate,
       abi::kOldestVersion, abi::kNewestVersion);
}

}  // namespace tutti::cluster
