// The kernels, of one block each, that poison the outputs of failed groups.
#pragma once

#include "gpu/kernels/combine.h"

namespace tutti::gpu::device {

TUTTI_DEVICE void poisonOutputs(const PoisonWork& work) {
  if (syncBlockAll(work.gate == nullptr || threadIndex() != 0 || (loadRelaxed(work.gate) & work.failedBit) != 0)) {
    TUTTI_KEEP_ROLLED for (int index = 0; index < work.count; ++index) {
      poison(work.outputs[index].start, work.outputs[index].bytes, blockThreads());
    }
    syncBlock();
  }
  if (threadIndex() == 0 && work.stateAfter != 0)
    storeRelease(reinterpret_cast<std::uint8_t*>(work.gate), work.stateAfter);
}

// Gives false once there is no request and none is to be waited for.
TUTTI_DEVICE bool awaitRequest(const FillRequests& requests, PoisonRanges::Part& output) {
  for (; loadAcquire(&requests.asked) == loadRelaxed(&requests.done); relax()) {
    if (loadRelaxed(&requests.standsBy) == 0) return false;
  }
  const volatile PoisonRanges::Part& asked = requests.output;
  output = {asked.start, asked.bytes};
  return true;
}

TUTTI_DEVICE void fill(const FillWork& work) {
  TUTTI_BLOCK_SHARED PoisonRanges::Part output;
  FillRequests& requests = *work.requests;
  const bool leads = threadIndex() == 0;
  while (syncBlockAll(!leads || awaitRequest(requests, output))) {
    poison(output.start, output.bytes, blockThreads());
    syncBlock();
    if (leads) storeRelease(&requests.done, loadRelaxed(&requests.done) + 1);
  }
  if (leads) storeRelease(&requests.running, 0);
}

}  // namespace tutti::gpu::device
