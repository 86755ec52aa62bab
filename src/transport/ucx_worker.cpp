#include "transport/ucx_worker.h"

#include <net/if.h>

#include <algorithm>
#include <list>
#include <mutex>

#include "base/error.h"
#include "base/immortal.h"
#include "base/log.h"
#include "base/os/shared_memory.h"
#include "base/os/system.h"
#include "base/timeouts.h"
#include "net/address_list.h"
#include "transport/ucx_remote_key.h"

namespace tutti::cluster {
namespace {

constexpr std::uint64_t kGpuMemoryTypes = UCS_BIT(UCS_MEMORY_TYPE_CUDA) | UCS_BIT(UCS_MEMORY_TYPE_ROCM);

struct Context {
  ucp_context_h handle = nullptr;
  std::optional<ucs_status_t> probe{};
};

// The ranks of a process share a context, and with it what has been registered.
struct WorkerPool {
  std::mutex mutex;
  std::map<std::uint64_t, Context> contexts;
  std::list<UcxWorker> workers;
};

// What UCX_TLS allows, less the transports for GPUs. With those UCX calls the driver, even for host memory, and that
// can wait for ever behind the stream that waits for the transfer. Those that map a peer's GPU memory are never wanted,
// since unmapping waits for the whole device. Nor is `self`, with which a worker would reach itself with no network.
// With GpuDirect::Auto, gdr_copy goes too, so that only a NIC gives GPU memory a remote key.
std::string transportsFor(const UcxChoice& choice) {
  const std::string_view unwanted = choice.gpuDirect == GpuDirect::Off  ? "self,cuda,rocm,gdr_copy"
                                    : choice.gpuDirect == GpuDirect::On ? "self,cuda_ipc,rocm_ipc"
                                                                        : "self,cuda_ipc,rocm_ipc,gdr_copy";
  const char* given = std::getenv("UCX_TLS");
  const std::string_view allowed = given != nullptr ? given : "";
  if (allowed.starts_with('^')) return text("{},{}", allowed, unwanted);
  std::string kept;
  for (const std::string_view name : split(allowed, ',')) {
    if (net::passesFilter(name, text("all,{}", unwanted))) continue;
    const bool namesAFamily = name == "cuda" || name == "rocm";
    kept += text("{}{}{}", kept.empty() ? "" : ",", name, namesAFamily ? "_copy" : "");
  }
  return kept.empty() ? text("^{}", unwanted) : kept;
}

bool usesTcp(const UcxChoice& choice, std::string_view transports) {
  const char* given = std::getenv("UCX_NET_DEVICES");
  const auto isInterface = [](std::string_view name) {
    return name == "all" || if_nametoindex(std::string(name).c_str()) != 0;
  };
  return net::passesFilter("tcp", transports) &&
         std::ranges::any_of(split(given != nullptr ? given : choice.devices.c_str(), ','), isInterface);
}

std::pair<unsigned, unsigned> ucxRelease() {
  std::pair<unsigned, unsigned> release;
  unsigned patch = 0;
  ucx().version(&release.first, &release.second, &patch);
  return release;
}

// A transport's settings can be changed from release 1.12. Before 1.17, those at the top of a table of settings are
// known without the table's prefix.
void changeTransportSetting(ucp_config_t* config, const UcxSetting& setting) {
  if (ucxRelease() < std::pair(1U, 12U)) return;
  const bool dropsPrefix =
      ucxRelease() < std::pair(1U, 17U) && (setting.name == "TCP_KEEPINTVL" || setting.name == "IB_GID_INDEX");
  const std::string name = setting.name.substr(dropsPrefix ? setting.name.find('_') + 1 : 0);
  ucx().check(ucx().modifyConfig(config, name.c_str(), setting.value.c_str()),
              text("set {} to {}", setting.name, setting.value));
}

// UCX's keep-alive would end an idle TCP connection after 28 s: 10 s, and then 9 probes that are 2 s apart.
void outlastOutages(ucp_config_t* config, net::LinkTimeout timeout) {
  if (std::getenv("UCX_TCP_KEEPINTVL") == nullptr)
    changeTransportSetting(config, {"TCP_KEEPINTVL", text("{}s", timeout.longestBackoff().count())});
}

void applyFabricSettings(ucp_config_t* config, const UcxChoice& choice) {
  for (const UcxSetting& setting : choice.fabricSettings) {
    if (ucxRelease() < std::pair(1U, 12U)) {
      log::alertOnce(
          text("UCX before 1.12 cannot be given NCCL's settings: set UCX_{}={}", setting.name, setting.value));
    } else {
      log::info(log::Topic::Init, text("NET/UCX: using UCX_{}={}", setting.name, setting.value));
    }
    changeTransportSetting(config, setting);
  }
}

// UCX copies GPU memory through the driver for a peer that it reaches by TCP, and wherever it expects that to be faster
// than the NIC's own reads. A trial would pass all the same, so both are ruled out beforehand.
void allowOnlyRdmaOnGpuMemory(ucp_config_t* config, bool mayUseTcp) {
  if (mayUseTcp) fail(Status::InvalidUsage, "UCX may use TCP, for which it copies through the GPU's driver");
  if (ucxRelease() < std::pair(1U, 19U)) fail(Status::SystemError, "UCX is older than 1.19");
  ucx().check(ucx().modifyConfig(config, "RNDV_SCHEME", "get_zcopy"), "keep to RDMA reads");
}

ucp_context_h makeContext(const UcxChoice& choice) {
  const std::string& devices = choice.devices;
  ucp_config_t* read = nullptr;
  ucx().check(ucx().readConfig(nullptr, nullptr, &read), "read its settings");
  const std::unique_ptr<ucp_config_t, void (*)(ucp_config_t*)> config(read, ucx().releaseConfig);
  if (!devices.empty()) ucx().check(ucx().modifyConfig(read, "NET_DEVICES", devices.c_str()), "use " + devices);
  const std::string transports = transportsFor(choice);
  ucx().check(ucx().modifyConfig(read, "TLS", transports.c_str()), "choose its transports");
  if (choice.gpuDirect != GpuDirect::Off) {
    // Otherwise its first connection tries allocating GPU memory and frees it, which waits for the whole device too.
    ucx().check(ucx().modifyConfig(read, "RNDV_FRAG_MEM_TYPE", "host"), "keep its buffers on the host");
    ucx().check(ucx().modifyConfig(read, "RNDV_THRESH", text("{}", kLeastZeroCopyBytes).c_str()), "avoid copies");
  }
  if (choice.gpuDirect == GpuDirect::Auto) allowOnlyRdmaOnGpuMemory(read, usesTcp(choice, transports));
  applyFabricSettings(read, choice);
  if (usesTcp(choice, transports))
    outlastOutages(read, choice.timeout);  // UCX complains of a setting that it does not use.
  // Otherwise UCX names those of Tutti's transports and devices that it lacks, on the program's standard output.
  if (transports.starts_with('^') || !devices.empty()) {
    ucx().check(ucx().modifyConfig(read, "WARN_INVALID_CONFIG", "n"), "be quiet");
  }
  ucp_params_t parameters{};
  parameters.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED;
  parameters.features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP;
  parameters.mt_workers_shared = 1;
  ucp_context_h context = nullptr;
  ucx().check(ucx().init(UCP_API_MAJOR, UCP_API_MINOR, &parameters, read, &context), "start");
  return context;
}

}  // namespace

UcxRequest::~UcxRequest() {
  if (UCS_PTR_IS_PTR(handle_)) ucx().release(handle_);
}

ucs_status_t UcxRequest::status() const {
  return UCS_PTR_IS_PTR(handle_) ? ucx().statusOf(handle_) : UCS_PTR_RAW_STATUS(handle_);
}

void UcxRequest::cancel(ucp_worker_h worker) const {
  if (status() == UCS_INPROGRESS) ucx().cancel(worker, handle_);
}

bool UcxRequest::endsWhile(const std::function<bool()>& keepWaiting, ucp_worker_h worker) const {
  while (status() == UCS_INPROGRESS && keepWaiting()) {
    if (ucx().progress(worker) == 0) yieldOrSleepBriefly();
  }
  return status() != UCS_INPROGRESS;
}

UcxWorker& UcxWorker::acquire(const UcxChoice& choice) {
  std::string described =
      text("{} {} {}", choice.devices, static_cast<int>(choice.gpuDirect), choice.timeout.limit.count());
  for (const UcxSetting& setting : choice.fabricSettings) described += text(" {}={}", setting.name, setting.value);
  const std::uint64_t kind = processToken() + hashText(described);
  auto& pool = immortal<WorkerPool>();
  const std::lock_guard lock(pool.mutex);
  for (UcxWorker& worker : pool.workers) {
    if (worker.kind_ == kind && !std::exchange(worker.inUse_, true)) return worker;
  }
  Context& context = pool.contexts[kind];
  if (context.handle == nullptr) context.handle = makeContext(choice);
  if (context.probe.value_or(UCS_OK) == UCS_OK) pool.workers.emplace_back(context.handle, kind);
  if (!context.probe) context.probe = pool.workers.back().sendToSelf();
  ucx().check(*context.probe,
              "send a message through " + (choice.devices.empty() ? "UCX_NET_DEVICES" : choice.devices));
  return pool.workers.back();
}

// UCX starts even if it can use none of its devices, or none with events, as on EFA. Only an endpoint shows that.
ucs_status_t UcxWorker::sendToSelf() {
  const UcpEndpoint& endpoint = endpointFor(address());
  if (endpoint.failed) return UCS_ERR_UNREACHABLE;
  const ucp_request_param_t plain{};
  const ucp_tag_t tag = randomWord();
  const UcxRequest receive(ucx().receive(handle_, nullptr, 0, tag, ~ucp_tag_t{0}, &plain));
  const UcxRequest send(ucx().send(endpoint.handle, nullptr, 0, tag, &plain));
  const Clock::time_point deadline = Clock::now() + timeouts::kRdmaSelfTest;
  if (!send.endsBy(deadline, handle_)) return UCS_ERR_TIMED_OUT;
  if (send.status() != UCS_OK) return send.status();
  return receive.endsBy(deadline, handle_) ? receive.status() : UCS_ERR_TIMED_OUT;
}

UcxWorker::UcxWorker(ucp_context_h context, std::uint64_t kind) : context_(context), kind_(kind) {
  ucp_worker_params_t parameters{};
  parameters.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE;
  parameters.thread_mode = UCS_THREAD_MODE_SERIALIZED;
  ucx().check(ucx().createWorker(context, &parameters, &handle_), "create a worker");
}

void UcxWorker::release() noexcept {
  for (auto entry = endpoints_.begin(); entry != endpoints_.end();) {
    const auto& [address, endpoint] = *entry++;
    if (endpoint.failed) close(address, {});
  }
  const std::lock_guard lock(immortal<WorkerPool>().mutex);
  inUse_ = false;
}

int UcxWorker::eventDescriptor() const {
  int descriptor = -1;
  ucx().check(ucx().eventDescriptor(handle_, &descriptor), "give its events");
  return descriptor;
}

std::string UcxWorker::address() const {
  ucp_address_t* packed = nullptr;
  std::size_t bytes = 0;
  ucx().check(ucx().address(handle_, &packed, &bytes), "give its address");
  const std::shared_ptr<ucp_address_t> owner(packed, [&](auto* owned) { ucx().releaseAddress(handle_, owned); });
  return {reinterpret_cast<const char*>(packed), bytes};
}

bool UcxWorker::isGpuAware() const {
  ucp_context_attr_t attributes{};
  attributes.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES;
  ucx().check(ucx().queryContext(context_, &attributes), "say what memory it knows");
  return (attributes.memory_types & kGpuMemoryTypes) != 0;
}

ucs_status_t UcxWorker::map(std::span<const std::byte> memory, bool isOfHost, UcxMapping& mapping) const {
  ucp_mem_map_params_t parameters{};
  parameters.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH;
  // Told nothing, UCX finds out. Its value for an unknown kind differs between releases.
  if (isOfHost) parameters.field_mask |= UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE;
  parameters.memory_type = UCS_MEMORY_TYPE_HOST;
  parameters.address = const_cast<std::byte*>(memory.data());
  parameters.length = memory.size();
  ucp_mem_h handle = nullptr;
  const ucs_status_t status = ucx().mapMemory(context_, &parameters, &handle);
  if (status == UCS_OK)
    mapping = {handle, [context = context_](ucp_mem_h mapped) { ucx().unmapMemory(context, mapped); }};
  return status;
}

std::shared_ptr<void> UcxWorker::registerMemory(std::span<std::byte> memory) const {
  UcxMapping mapping;
  ucx().check(map(memory, true, mapping), "register memory");
  return mapping;
}

// UCX takes whatever it does not recognise for host memory, and would crash on copying it. What it takes for managed
// memory, as it does a pool's, it copies through the driver.
UcxMapping UcxWorker::registerIfReachable(std::span<const std::byte> memory, bool orOfGpu) const {
  const bool hostReaches = isReadable(memory.data());
  UcxMapping mapping;
  if ((!hostReaches && !orOfGpu) || map(memory, false, mapping) != UCS_OK) return nullptr;
  ucp_mem_attr_t attributes{};
  attributes.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE;
  ucx().check(ucx().queryMemory(mapping.get(), &attributes), "say what kind of memory it has");
  if (attributes.mem_type == UCS_MEMORY_TYPE_HOST) return hostReaches ? mapping : nullptr;
  return orOfGpu && (UCS_BIT(attributes.mem_type) & kGpuMemoryTypes) != 0 ? mapping : nullptr;
}

// ucp_mem_map() succeeds even if it has passed over every NIC.
bool UcxWorker::isRegisteredWithNic(const UcxMapping& mapping) const {
  void* packed = nullptr;
  std::size_t bytes = 0;
  ucx().check(ucx().packKey(context_, mapping.get(), &packed, &bytes), "pack a remote key");
  const std::unique_ptr<void, void (*)(void*)> owner(packed, ucx().releaseKey);
  return hasKeyOfAnyDomain({static_cast<const std::byte*>(packed), bytes});
}

UcpEndpoint& UcxWorker::endpointFor(const std::string& address) {
  const auto [entry, isNew] = endpoints_.try_emplace(address);
  UcpEndpoint& endpoint = entry->second;
  if (!isNew) return endpoint;
  ucp_ep_params_t parameters{};
  parameters.field_mask =
      UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
  parameters.address = reinterpret_cast<const ucp_address_t*>(address.data());
  parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
  parameters.err_handler = {[](void* own, ucp_ep_h, ucs_status_t) { static_cast<UcpEndpoint*>(own)->failed = true; },
                            &endpoint};
  reserveStandardDescriptors();
  if (ucx().createEndpoint(handle_, &parameters, &endpoint.handle) != UCS_OK) endpoint = {.failed = true};
  return endpoint;
}

void UcxWorker::close(const std::string& address, Clock::time_point deadline) {
  const auto entry = endpoints_.extract(address);
  if (!entry || entry.mapped().handle == nullptr) return;
  ucp_request_param_t closing{};
  closing.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS;
  closing.flags = UCP_EP_CLOSE_FLAG_FORCE;
  UcxRequest(ucx().closeEndpoint(entry.mapped().handle, &closing)).endsBy(deadline, handle_);
}

bool UcxWorker::flush(const std::function<bool()>& keepWaiting) {
  const ucp_request_param_t plain{};
  bool flushedAll = true;
  for (auto& [address, endpoint] : endpoints_) {
    if (endpoint.failed || !endpoint.hasUnflushed) continue;
    endpoint.hasUnflushed = !UcxRequest(ucx().flush(endpoint.handle, &plain)).endsWhile(keepWaiting, handle_);
    flushedAll &= !endpoint.hasUnflushed;
  }
  return flushedAll;
}

}  // namespace tutti::cluster
