#include "launch/pmix.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <future>
#include <memory>

#include "base/error.h"
#include "base/immortal.h"
#include "base/log.h"
#include "base/os/system.h"

namespace tutti::launch {
namespace {

// The few layouts and numbers that are needed from the PMIx standard's ABI, so that building needs no PMIx.
struct PmixProcess {
  std::array<char, 256> job;
  std::uint32_t rank;
};

struct PmixValue {
  enum Type : std::uint16_t { kBool = 1, kBytes = 27 };

  Type type;
  union {
    bool flag;
    char* bytes;
  };
  std::size_t size;
  std::size_t unused;
};

struct PmixInfo {
  std::array<char, 512> key;
  std::uint32_t flags;
  PmixValue value;
};

constexpr std::uint8_t kPmixGlobalScope = 3;
constexpr int kPmixDoneAlready = -157;

class Pmix {
 public:
  Pmix() : library_(dlopen("libpmix.so.2", RTLD_NOW | RTLD_GLOBAL)) {  // Its plug-ins need its symbols.
    if (library_ == nullptr) {
      log::info(log::Topic::Init, text("not using PMIx: {}", dlerror()));
    } else if (const int status = call("PMIx_Init", &self_, nullptr, std::size_t{0})) {
      log::info(log::Topic::Init, text("not using PMIx: PMIx_Init gave {}", meaningOf(status)));
    } else {
      owner_ = processToken();
      // A launcher takes an exit without PMIx_Finalize for a failure. Finalizing sooner would break a later MPI_Init.
      on_exit([](int exitStatus, void* self) { static_cast<Pmix*>(self)->finalize(exitStatus); }, this);
    }
  }

  bool connected() const { return owner_ == processToken(); }

  void broadcast(const std::string& key, std::span<char> bytes, const Settings& settings) const {
    if (self_.rank == 0) {
      PmixValue value{.type = PmixValue::kBytes, .bytes = bytes.data(), .size = bytes.size(), .unused = 0};
      require("PMIx_Put", kPmixGlobalScope, key.c_str(), &value);
    }
    require("PMIx_Commit");
    fence(settings);
    if (self_.rank == 0) return;
    const PmixProcess first{self_.job, 0};
    PmixValue* found = nullptr;
    require("PMIx_Get", &first, key.c_str(), nullptr, std::size_t{0}, &found);
    const std::unique_ptr<PmixValue, void (*)(void*)> value(found, std::free);
    const std::unique_ptr<char, void (*)(void*)> data(value->type == PmixValue::kBytes ? value->bytes : nullptr,
                                                      std::free);
    if (!data || value->size != bytes.size()) fail(Status::SystemError, "PMIx holds something else under {}", key);
    std::memcpy(bytes.data(), data.get(), bytes.size());
  }

 private:
  template <class Result = int, class... Parameters>
  Result call(const char* function, Parameters... parameters) const {
    void* address = dlsym(library_, function);
    if (address == nullptr) fail(Status::SystemError, "libpmix.so.2 has no {}", function);
    return reinterpret_cast<Result (*)(Parameters...)>(address)(parameters...);
  }

  template <class... Parameters>
  void require(const char* function, Parameters... parameters) const {
    if (const int status = call(function, parameters...))
      fail(Status::SystemError, "{} failed: {}", function, meaningOf(status));
  }

  const char* meaningOf(int status) const { return call<const char*>("PMIx_Error_string", status); }

  // Launchers differ in whether they honour a timeout, so it is kept here.
  void fence(const Settings& settings) const {
    static constexpr PmixInfo kCollect{{"pmix.collect"}, 0, {PmixValue::kBool, {true}, 0, 0}};
    const std::chrono::milliseconds timeout = settings.duration("TUTTI_INIT_TIMEOUT");
    const std::chrono::milliseconds report = settings.duration("TUTTI_STALL_REPORT");
    using Promise = std::promise<int>;
    void (*const fulfil)(int, void*) = [](int status, void* promise) {
      std::unique_ptr<Promise>(static_cast<Promise*>(promise))->set_value(status);
    };
    auto promise = std::make_unique<Promise>();
    std::future<int> outcome = promise->get_future();
    void* handedOver = promise.release();
    const int started = call("PMIx_Fence_nb", nullptr, std::size_t{0}, &kCollect, std::size_t{1}, fulfil, handedOver);
    if (started != 0) fulfil(started == kPmixDoneAlready ? 0 : started, handedOver);
    const auto start = std::chrono::steady_clock::now();
    const bool mayReport = report.count() != 0 && (timeout.count() == 0 || report < timeout);
    if (mayReport && outcome.wait_for(report) == std::future_status::timeout) {
      log::alert(
          text("rank {} has waited {:.1f} s for the launcher's other ranks in Init; PMIx does not say who is late",
               self_.rank, std::chrono::duration<double>(report).count()));
    }
    if (timeout.count() != 0 && outcome.wait_until(start + timeout) == std::future_status::timeout) {
      fail(Status::RemoteError, "not all of the launcher's ranks came within {} s (TUTTI_INIT_TIMEOUT)",
           std::chrono::duration<double>(timeout).count());
    }
    if (const int status = outcome.get())
      fail(Status::RemoteError, "waiting for the launcher's other ranks failed: {}", meaningOf(status));
  }

  void finalize(int exitStatus) const {
    if (exitStatus == 0 && connected()) call("PMIx_Finalize", nullptr, std::size_t{0});
  }

  void* library_;  // Never closed: it has a thread.
  PmixProcess self_{};
  std::uint64_t owner_ = 0;
};

}  // namespace

bool broadcastByPmix(const std::string& key, std::span<char> bytes, const Settings& settings) {
  const Pmix& pmix = immortal<Pmix>();
  if (pmix.connected()) pmix.broadcast(key, bytes, settings);
  return pmix.connected();
}

}  // namespace tutti::launch
