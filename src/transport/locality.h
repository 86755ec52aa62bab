// What a transport needs to know of its rank's place on the machine. Higher layers know the topology and the GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>

#include "topo/nic.h"

namespace tutti::cluster {

struct Locality {
  std::uint64_t communicator = 0;  // The same on all its ranks.
  bool onGpu = false;
  int device = 0;
  // Whether a kernel sees a NIC's writes to its GPU once they have completed, and whether it does after a flush.
  bool seesNicWrites = false;
  bool seesFlushedNicWrites = false;
  // Gives the index of the rank's NIC in a list that is not empty.
  std::function<int(std::span<const topo::Nic>)> chooseNic = [](std::span<const topo::Nic>) { return 0; };
  // Makes the rank's GPU current on this thread for as long as the result lives.
  std::function<std::shared_ptr<void>()> enterDevice = [] { return nullptr; };
  // Whether a buffer lies within one allocation on a GPU, whose pages stay the same until it is freed.
  std::function<bool(std::span<const std::byte>)> isDeviceMemory = [](std::span<const std::byte>) { return false; };

  // The rest is for the trial of GPUDirect, and only a GPU rank has it. A null NIC is one whose place is unknown.
  std::function<bool(const topo::Nic*)> isNearGpu{};
  std::function<std::shared_ptr<std::byte>(std::size_t)> allocateOnGpu{};
  // Between the GPU and the host, in either direction. It returns once the bytes are there.
  std::function<void(std::byte*, std::span<const std::byte>)> copyByGpu{};
};

}  // namespace tutti::cluster
