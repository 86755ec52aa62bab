#include "gpu/pageable.h"

namespace tutti::gpu {

template <class Byte>
void PageableBuffers::substitute(Byte*& buffer, std::size_t bytes) {
  if (bytes == 0 || !driver().isPageable(buffer)) return;
  StandIn& standIn = standIns_.emplace_back(StandIn{driver().allocateOnStream(station_.stream, bytes), nullptr, bytes});
  if constexpr (std::is_const_v<Byte>) {
    driver().copy(station_.stream, standIn.device, buffer, bytes);
  } else {
    standIn.output = buffer;
  }
  buffer = standIn.device;
}

void PageableBuffers::substitute(std::span<Call> calls) {
  for (Call& call : calls) {
    const Extent extent = extentOf(call.shape, station_.worldRank, station_.worldRanks);
    const std::size_t inputBytes = extent.inputBlocks * call.shape.bytes;
    substitute(call.input, inputBytes);
    // In place, an input that needed no stand-in answers for the output too, and saves a call to the driver.
    if (inputBytes == 0 || call.output != call.input) substitute(call.output, extent.outputBlocks * call.shape.bytes);
    if (call.factor.address != nullptr) substitute(call.factor.address, elementBytes(call.shape.type));
  }
}

void PageableBuffers::copyOutputsBack() {
  for (const StandIn& standIn : standIns_) {
    if (standIn.output != nullptr) driver().copy(station_.stream, standIn.output, standIn.device, standIn.bytes);
  }
}

void PageableBuffers::release() noexcept {
  for (const StandIn& standIn : standIns_) driver().freeOnStream(station_.stream, standIn.device);
  standIns_.clear();
}

}  // namespace tutti::gpu
