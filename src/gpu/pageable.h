// Stands device memory in for buffers that no kernel can reach, for the length of one group.
#pragma once

#include "gpu/station.h"

namespace tutti::gpu {

class PageableBuffers {
 public:
  explicit PageableBuffers(Station& station) : station_(station) {}

  // Points the calls at the stand-ins, and fills those of the inputs.
  void substitute(std::span<Call> calls);
  bool empty() const { return standIns_.empty(); }
  void copyOutputsBack();
  void release() noexcept;

 private:
  struct StandIn {
    std::byte* device;
    std::byte* output;  // Null for an input.
    std::size_t bytes;
  };

  template <class Byte>
  void substitute(Byte*& buffer, std::size_t bytes);

  Station& station_;
  std::vector<StandIn> standIns_;
};

}  // namespace tutti::gpu
