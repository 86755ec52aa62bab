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
  void spoilOutputs() const noexcept;
  void release() noexcept;

 private:
  // Bytes of the program's that a call writes.
  struct Output {
    std::span<std::byte> host;
    const std::byte* device;
  };

  std::byte* standIn(std::size_t bytes);
  void substituteInput(const std::byte*& input, std::size_t bytes);

  Station& station_;
  std::vector<std::byte*> standIns_;
  std::vector<Output> outputs_;
};

}  // namespace tutti::gpu
