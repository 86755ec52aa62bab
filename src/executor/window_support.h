// What windows and the device API need of a back end.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

namespace tutti {

// Flags in host memory that a device communicator shares with the program's own kernels, at the kernels' addresses.
struct DevCommFlags {
  std::shared_ptr<void> owner;
  const void* failed = nullptr;  // Nonzero once the communicator has failed.
  void* awaited = nullptr;       // A kernel that waits long for a rank writes that rank, plus one, here.
};

// The window that a buffer lies in, as kernels see it: rank r's part starts at firstRanksStart + r * bytesApart.
struct WindowLocation {
  std::uint64_t number = 0;  // The same on all ranks; 0 for no window.
  std::size_t offset = 0;
  std::byte* firstRanksStart = nullptr;
  std::size_t bytesApart = 0;
};
using WindowFinder = std::function<WindowLocation(std::span<const std::byte> buffer)>;

// The defaults suit CPU ranks on one host, which map each other's windows and run no kernels.
class WindowSupport {
 public:
  virtual ~WindowSupport() = default;

  // Lets ranks that cannot map the window put into it over the network, for as long as the result lives.
  virtual std::shared_ptr<void> openToPuts(std::span<std::byte> /*window*/) { return nullptr; }
  // Lets collectives read buffers in peers' windows directly. All ranks call it between the same two collectives, once
  // they all map each other's windows.
  virtual void useWindows(const WindowFinder& /*find*/) {}
  virtual DevCommFlags devCommFlags() const { return {}; }
};

}  // namespace tutti
