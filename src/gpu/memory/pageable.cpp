#include "gpu/memory/pageable.h"

#include <algorithm>

namespace tutti::gpu {

void PageableBuffers::findPageable(std::span<Call> calls) {
  buffers_.clear();
  const auto isPageable = [](const std::byte* start, std::size_t bytes) {
    return bytes != 0 && driver().isPageable(start);
  };
  for (Call& call : calls) {
    const Extent extent = extentOf(call.shape, writer_.context.worldRank, writer_.context.worldRanks);
    const std::size_t inputBytes = extent.inputBlocks * call.shape.bytes;
    const std::size_t outputBytes = extent.outputBlocks * call.shape.bytes;
    const bool inputIsPageable = isPageable(call.input, inputBytes);
    if (inputIsPageable) buffers_.push_back({call.input, inputBytes, &call.input, nullptr});
    // In place, the output is pageable if the input is, which saves a driver call.
    const bool inPlace = inputBytes != 0 && outputBytes != 0 && call.output == call.input;
    if (inPlace ? inputIsPageable : isPageable(call.output, outputBytes)) {
      buffers_.push_back({call.output, outputBytes, nullptr, &call,
                          poisonRangesOf(call, writer_.context.worldRank, writer_.context.worldRanks)});
    }
    const std::size_t factorBytes = call.factor.address != nullptr ? elementBytes(call.shape.type) : 0;
    if (isPageable(call.factor.address, factorBytes))
      buffers_.push_back({call.factor.address, factorBytes, &call.factor.address, nullptr});
  }
}

void PageableBuffers::substitute(std::span<Call> calls) {
  findPageable(calls);
  writer_.beginGroup(calls);
  try {
    stageAll();
  } catch (...) {
    for (const Buffer& buffer : buffers_) {
      if (buffer.writer == nullptr) continue;
      for (const PoisonRanges::Part& part : buffer.written.parts) std::fill_n(part.start, part.bytes, kPoison);
      buffer.writer->shape.bytes = 0;
    }
    throw;
  }
}

void PageableBuffers::stageAll() {
  std::ranges::sort(buffers_, {}, &Buffer::start);
  for (auto first = buffers_.begin(), next = first; first != buffers_.end(); first = next) {
    const std::byte* end = first->start + first->bytes;
    for (; next != buffers_.end() && next->start < end; ++next) end = std::max(end, next->start + next->bytes);
    stage({first, next}, end);
  }
}

void PageableBuffers::stage(std::span<const Buffer> buffers, const std::byte* end) {
  // The buffers may be of different types, and each must stay aligned for its own.
  const std::byte* origin = buffers[0].start - reinterpret_cast<std::uintptr_t>(buffers[0].start) % sizeof(ScalarBits);
  std::byte* staging = stagingBuffers_.emplace_back(driver().allocateOnStream(writer_.stream(), end - origin));
  for (const Buffer& buffer : buffers) {
    std::byte* device = staging + (buffer.start - origin);
    if (buffer.input != nullptr) {
      driver().copy(writer_.stream(), device, std::exchange(*buffer.input, device), buffer.bytes);
      continue;
    }
    buffer.writer->output = device;
    for (const PoisonRanges::Part& part : buffer.written.parts) {
      if (part.bytes != 0) outputs_.push_back({{part.start, part.bytes}, staging + (part.start - origin)});
    }
  }
}

void PageableBuffers::copyOutputsBack() {
  for (const Output& output : outputs_)
    driver().copy(writer_.stream(), output.host.data(), output.device, output.host.size());
}

void PageableBuffers::poisonOutputs() const noexcept {
  for (const Output& output : outputs_) std::ranges::fill(output.host, kPoison);
}

void PageableBuffers::release() noexcept {
  for (std::byte* staging : stagingBuffers_) driver().freeOnStream(writer_.stream(), staging);
  stagingBuffers_.clear();
  outputs_.clear();
}

}  // namespace tutti::gpu
