// An NCCL net plug-in: finding and starting its library, and calling it whatever version of the ABI it has.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "base/settings/settings.h"
#include "topo/nic.h"
#include "transport/net_plugin_abi.h"

namespace tutti::cluster {

struct PluginDevice {
  int number;
  topo::Nic nic;
  std::size_t mostMessageBytes;
  bool needsFlush = false;  // After a receive into GPU memory, whatever the GPU.
};

// One rank's use of one device. Each function is the ABI's, and fails with the plug-in's own words if that does. The
// pointers are the plug-in's objects, which PluginConnection owns.
class PluginContext {
 public:
  PluginContext() = default;
  PluginContext(const PluginContext&) = delete;
  PluginContext& operator=(const PluginContext&) = delete;
  virtual ~PluginContext() = default;

  virtual void* listen(plugin_abi::Handle& handle) = 0;
  virtual void* connect(plugin_abi::Handle& handle) = 0;
  virtual void* accept(void* listener) = 0;
  virtual void* registerMemory(void* comm, std::span<std::byte> memory, bool onGpu) = 0;
  virtual void* send(void* comm, std::span<std::byte> data, void* registration) = 0;
  virtual void* receive(void* comm, std::span<std::byte> data, void* registration) = 0;
  virtual void* flush(void* comm, std::span<std::byte> data, void* registration) = 0;
  // Gives the number of bytes once the request is done.
  virtual std::optional<std::size_t> test(void* request) = 0;

  // Nothing can be done about a failure of these, beyond the plug-in's own warning.
  virtual void deregister(void* comm, void* registration) noexcept = 0;
  virtual void closeListener(void* listener) noexcept = 0;
  virtual void close(void* comm, bool sends) noexcept = 0;
};

// It stays loaded and started for as long as the process lives, since few plug-ins can start twice.
class NetPlugin {
 public:
  // The libraries to try, in order. They are as the user wrote them, or else the default.
  static std::vector<std::string> candidates(const Settings& settings);
  // Null if that is the default and is not installed. Fails if it cannot be loaded.
  static NetPlugin* load(const std::string& candidate);

  NetPlugin() = default;
  NetPlugin(const NetPlugin&) = delete;
  NetPlugin& operator=(const NetPlugin&) = delete;
  virtual ~NetPlugin() = default;

  virtual std::string name() const = 0;
  // How many requests a connection may have at once.
  virtual std::size_t mostRequests() const = 0;
  // Starts it if need be, and gives the devices that Tutti can use. Fails if there are none.
  virtual const std::vector<PluginDevice>& start() = 0;
  virtual std::unique_ptr<PluginContext> open(int device, std::uint64_t communicator, int trafficClass) = 0;
};

}  // namespace tutti::cluster
