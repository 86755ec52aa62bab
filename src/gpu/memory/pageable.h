// Kernels cannot reach pageable host memory, so such buffers are staged in device memory for the length of one group.
#pragma once

#include "gpu/stream/stream_writer.h"

namespace tutti::gpu {

class PageableBuffers {
 public:
  explicit PageableBuffers(StreamWriter& writer) : writer_(writer) {}

  // Points the calls at staging buffers, and copies the inputs there. Buffers that overlap share one, so that a call
  // sees what an earlier one wrote. Even if it fails, it then begins the writer's group with
  // calls that a kernel can poison.
  void substitute(std::span<Call> calls);
  bool empty() const { return stagingBuffers_.empty(); }
  void copyOutputsBack();
  void poisonOutputs() const noexcept;
  void release() noexcept;

 private:
  // An argument of a call. It is either read or written.
  struct Buffer {
    const std::byte* start;
    std::size_t bytes;
    const std::byte** input;
    Call* writer;
    PoisonRanges written = {};
  };
  // Bytes of the program's that a call writes.
  struct Output {
    std::span<std::byte> host;
    const std::byte* device;
  };

  void stageAll();
  void findPageable(std::span<Call> calls);
  void stage(std::span<const Buffer> buffers, const std::byte* end);

  StreamWriter& writer_;
  std::vector<Buffer> buffers_;
  std::vector<std::byte*> stagingBuffers_;
  std::vector<Output> outputs_;
};

}  // namespace tutti::gpu
