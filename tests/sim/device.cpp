#include "device.h"

#include <array>
#include <cstdlib>
#include <string>

#include "base/error.h"
#include "plan/layout.h"

namespace sim {
namespace {

constinit std::array<Device, tutti::kMaxGpuRanks> devices;

}  // namespace

int Device::count() {
  static const int kCount = [] {
    const char* asked = std::getenv("SIMULATE_GPUS");
    return asked != nullptr ? std::stoi(asked) : 1;
  }();
  return kCount;
}

Device& Device::numbered(int number) {
  if (number < 0 || number >= count()) tutti::fail(tutti::Status::DeviceError, "invalid device {}", number);
  return devices.at(number);
}

int Device::number() const { return static_cast<int>(this - devices.data()); }

}  // namespace sim
