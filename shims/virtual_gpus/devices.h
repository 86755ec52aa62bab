// Virtual device ordinals: how many there are, where each lives, and which the process uses.
//
// Device d lives on the driver's device d % count. That leaves every real ordinal as it is, so libraries with a private
// runtime, which know only real ordinals, can share the driver's hooks with the program.
#pragma once

#include <atomic>
#include <optional>

#include "runtime/gpu_identity.h"

namespace tutti::runtime {

// cuInit, showing the driver the real GPUs that lie behind this process's virtual GPUs.
int startDriver(unsigned flags);

// Says so if the program that is starting the driver is out of this library's reach.
void warnUnlessRedirected();

// Whether the program's own runtime calls come through this library. Does not start CUDA.
bool isRedirected();

// Starts the driver on the program's behalf. 0 if there are no virtual devices, and calls are to pass unchanged.
int deviceCount();

bool isDevice(int device);

// Whether the driver has been started with virtual devices.
bool hasVirtualDevices();

// For runtime calls: an ordinal that is not ours becomes one that the runtime rejects in its own way.
int runtimeOrdinal(int device);

// For driver calls: anything but a virtual ordinal is kept. Does not start CUDA.
int driverOrdinal(int device);

// Its number before this process's CUDA_VISIBLE_DEVICES is applied. -1 if it is not virtual. Does not start CUDA.
int indexInJob(int device);

// Nothing if the device is not virtual.
std::optional<GpuIdentity> identityOf(int device);
// The same, or if the attribute is not a part of the PCI address. The runtime and the driver number them alike.
std::optional<int> addressAttributeOf(int device, int attribute);
std::optional<int> deviceWithBusId(const char* text);

int currentDevice();
void setCurrentDevice(int device);

// Whether the calling thread has made a runtime call. Other threads belong to libraries, and have no virtual device.
bool isProgramThread();

// The virtual device that the calling thread most likely means by a real one.
int likelyDeviceOn(int realDevice);

// The thread's current device if it lives on that real one, and otherwise the likely one.
int currentDeviceOn(int realDevice);

// The same for the GPU of the thread's current context.
int deviceOfContext();

// A device is in use once it has memory, a stream, work or a communicator; merely being current does not count.
void markInUse(int device);

inline constexpr int kNoDevice = -1;
inline constexpr int kSeveralDevices = -2;
inline constinit std::atomic<int> deviceInUse{kNoDevice};

// Until this is so, the one device in use has the real context to itself and needs no emulation. It stays so.
inline bool severalInUse() { return deviceInUse.load(std::memory_order_acquire) == kSeveralDevices; }

}  // namespace tutti::runtime
