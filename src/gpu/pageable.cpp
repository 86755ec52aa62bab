#include "gpu/pageable.h"

#include <algorithm>

namespace tutti::gpu {

std::byte* PageableBuffers::standIn(std::size_t bytes) {
  return standIns_.emplace_back(driver().allocateOnStream(station_.stream, bytes));
}

void PageableBuffers::substituteInput(const std::byte*& input, std::size_t bytes) {
  if (bytes == 0 || !driver().isPageable(input)) return;
  std::byte* device = standIn(bytes);
  driver().copy(station_.stream, device, input, bytes);
  input = device;
}

void PageableBuffers::substitute(std::span<Call> calls) {
  for (Call& call : calls) {
    const Call given = call;
    const Extent extent = extentOf(call.shape, station_.worldRank, station_.worldRanks);
    const std::size_t inputBytes = extent.inputBlocks * call.shape.bytes;
    const std::size_t outputBytes = extent.outputBlocks * call.shape.bytes;
    substituteInput(call.input, inputBytes);
    if (call.factor.address != nullptr) substituteInput(call.factor.address, elementBytes(call.shape.type));
    // In place, an input that needed no stand-in answers for the output too, and saves a call to the driver.
    if (outputBytes == 0 || (inputBytes != 0 && call.output == call.input) || !driver().isPageable(call.output))
      continue;
    call.output = standIn(outputBytes);
    for (const Spoilage::Part& part : spoilageOf(given, station_.worldRank, station_.worldRanks).parts) {
      if (part.bytes != 0) outputs_.push_back({{part.start, part.bytes}, call.output + (part.start - given.output)});
    }
  }
}

void PageableBuffers::copyOutputsBack() {
  for (const Output& output : outputs_)
    driver().copy(station_.stream, output.host.data(), output.device, output.host.size());
}

void PageableBuffers::spoilOutputs() const noexcept {
  for (const Output& output : outputs_) std::ranges::fill(output.host, kPoison);
}

void PageableBuffers::release() noexcept {
  for (std::byte* standIn : standIns_) driver().freeOnStream(station_.stream, standIn);
  standIns_.clear();
  outputs_.clear();
}

}  // namespace tutti::gpu
